"""Feeds a Lightning `Trainer` from loaders."""

from ladle._extras import require as _require

_require("lightning", None, "ladle.lightning")

from ladle.lightning._data_module import DataModule  # noqa: E402

__all__ = ["DataModule"]
