"""Pins batches and moves them to a device, ahead of the loop."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ladle import _trees


def as_device(to: Any) -> Any:
    if to is None:
        return None
    try:
        device = torch.device(to)
    except (RuntimeError, TypeError):
        raise ValueError(f"to is {to!r}. Use a torch device such as 'cuda:0', or None.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"to is {to!r}, and torch finds no CUDA device. Use 'cpu', or None.")
    return device


class Transfer:
    def __init__(self, device: Any, pins: bool) -> None:
        self._device, self._pins, self._stream = device, pins, None
        # A thread starts on device 0, and pinning there would claim that device's memory.
        self._index = torch.accelerator.current_device_index() if pins else None
        if device is not None and device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._device = self._stream.device
            self._index = self._device.index
        self.runs_ahead = pins or device.type != "cpu"
        self._thread = ThreadPoolExecutor(1, "ladle-transfer")

    @classmethod
    def of(cls, loader: Any) -> "Transfer | None":
        device, accelerator = vars(loader).get("to"), torch.accelerator
        pins = loader.pin_memory or (device is not None and device.type == "cuda")
        if pins and (
            not accelerator.is_available() or accelerator.current_accelerator().type == "mps"
        ):
            warnings.warn(
                "'pin_memory' argument is set as true but no accelerator that can use pinned "
                "memory is found, so none is pinned.",
                stacklevel=4,
            )
            pins = False
        return cls(device, pins) if pins or device is not None else None

    def start(self, data: Any) -> Future[tuple[Any, Any]]:
        return self._thread.submit(self._move, data)

    def finish(self, started: Future[tuple[Any, Any]]) -> Any:
        data, copied = started.result()
        if copied is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)
            # Or the allocator would reuse their memory as soon as the side stream is done with it.
            _each_tensor(lambda tensor: tensor.record_stream(stream), data)
        return data

    def _move(self, data: Any) -> tuple[Any, Any]:
        if self._pins:
            torch.accelerator.set_device_index(self._index)
            data = pin_memory(data)
        if self._device is None:
            return data, None
        if self._stream is None:
            return _each_tensor(lambda tensor: tensor.to(self._device), data), None
        with torch.cuda.stream(self._stream):
            data = _each_tensor(lambda tensor: tensor.to(self._device, non_blocking=True), data)
        return data, self._stream.record_event()


def _each_tensor(function: Callable[[Any], Any], data: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, list):
            return [_trees.map_leaves(visit, item) for item in leaf]
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return _trees.map_leaves(visit, data)
