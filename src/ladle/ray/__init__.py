"""Ladle for Ray: actors as workers, and a loader's state in Ray Train's checkpoints."""

from ladle._extras import require as _require

_require("ray", "ray", "ladle.ray")

from ladle.ray._actors import Actors  # noqa: E402
from ladle.ray._train import checkpoint, restore  # noqa: E402

__all__ = ["Actors", "checkpoint", "restore"]
