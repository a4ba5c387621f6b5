"""Ladle for Lightning."""

from importlib.util import find_spec as _find_spec

if _find_spec("lightning") is None:
    raise ModuleNotFoundError("ladle.lightning needs lightning. Run: pip install lightning")

from ladle.lightning._data_module import DataModule

__all__ = ["DataModule"]
