"""Ladle for JAX."""

from ladle import backends as _backends

_backends.require("jax")

from ladle.jax._accumulate import accumulate  # noqa: E402
from ladle.jax._batches import batches  # noqa: E402

__all__ = ["accumulate", "batches"]
