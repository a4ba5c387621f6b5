"""Batches as JAX arrays on a device or a mesh, and gradient accumulation for JAX."""

from ladle._extras import require as _require

_require("jax", None, "ladle.jax")

from ladle.jax._accumulate import accumulate  # noqa: E402
from ladle.jax._batches import batches  # noqa: E402

__all__ = ["accumulate", "batches"]
