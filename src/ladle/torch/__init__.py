"""Ladle for PyTorch."""

from ladle import backends as _backends

_backends.require("torch")

from ladle.torch._accumulate import accumulate  # noqa: E402
from ladle.torch._data.loader import DataLoader  # noqa: E402
from ladle.torch._timer import ComputeTimer  # noqa: E402

__all__ = ["ComputeTimer", "DataLoader", "accumulate"]
