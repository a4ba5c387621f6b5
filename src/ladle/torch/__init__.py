"""Ladle for PyTorch."""

from ladle import backends as _backends

_backends.require("torch")

from ladle.torch._accumulate import accumulate  # noqa: E402

__all__ = ["accumulate"]
