"""Ladle for PyTorch: the drop-in `DataLoader`, gradient accumulation and a timer for ranks."""

from ladle._extras import require as _require

_require("torch", None, "ladle.torch")

from ladle.torch._accumulate import accumulate  # noqa: E402
from ladle.torch._timer import ComputeTimer  # noqa: E402
from ladle.torch.dataloader.loader import DataLoader  # noqa: E402

__all__ = ["ComputeTimer", "DataLoader", "accumulate"]
