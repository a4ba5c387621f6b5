"""Feeds Hugging Face's `Trainer`, or a loop of your own under Accelerate, from loaders."""

from ladle._extras import require as _require

_require("transformers", None, "ladle.transformers", pip="'transformers[torch]'")
_require("accelerate", None, "ladle.transformers", pip="'transformers[torch]'")

from ladle.transformers._accelerate import prepare  # noqa: E402
from ladle.transformers._trainer import Trainer  # noqa: E402

__all__ = ["Trainer", "prepare"]
