"""Ladle for Hugging Face's Transformers and Accelerate."""

from importlib.util import find_spec as _find_spec

if _find_spec("transformers") is None or _find_spec("accelerate") is None:
    raise ModuleNotFoundError(
        "ladle.transformers needs transformers and accelerate. Run: pip install "
        "'transformers[torch]'"
    )

from ladle.transformers._accelerate import prepare
from ladle.transformers._trainer import Trainer

__all__ = ["Trainer", "prepare"]
