"""Carries out a `DataLoader`'s `pin_memory` and `to`, with the transfer that `Loader` uses."""

import warnings
from concurrent.futures import Future
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from ladle.backends._transfer import Transfer
from ladle.torch.dataloader.internals import internals_of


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


def pinning_device() -> int | None:
    """Return the index of the current accelerator, or None if none can use pinned memory."""
    accelerator = torch.accelerator
    if not accelerator.is_available() or accelerator.current_accelerator().type == "mps":
        return None
    return int(accelerator.current_device_index())


def pinned(data: Any, index: int | None) -> Any:
    """Pin a batch as torch does, after making `index` this thread's device if it is given."""
    # A new thread stands on device 0, and pinning there would take some of that device's memory.
    if index is not None:
        torch.get_device_module().set_device(index)
    return pin_memory(data)


class Delivery:
    """Pins or moves the batches of one loop.

    Attributes:
        runs_ahead: whether it pays to `stage` a batch before the loop asks for it.
    """

    def __init__(self, transfer: Transfer, device: Any, pin_on: int | None) -> None:
        self._transfer, self._pin_on = transfer, pin_on
        self._device = None if device is None else transfer.resolve(device)
        self.runs_ahead = pin_on is not None or transfer.overlaps(device)

    @classmethod
    def of(cls, loader: Any) -> "Delivery | None":
        """Return a loader's delivery, or None if its batches stay as they are."""
        device, pin_on = vars(loader).get("to"), None
        # A batch for a GPU goes through the transfer's own pinned buffers.
        if loader.pin_memory and (device is None or not Transfer.overlaps(device)):
            pin_on = pinning_device()
            if pin_on is None:
                warnings.warn(
                    "'pin_memory' argument is set as true but no accelerator that can use pinned "
                    "memory is found, so none is pinned.",
                    stacklevel=4,
                )
        if device is None and pin_on is None:
            return None
        delivery = cls(internals_of(loader).destinations.transfer, device, pin_on)
        delivery.rest()  # A `break` leaves the thread running, and workers may be forked next.
        return delivery

    def stage(self, data: Any) -> Future[Any]:
        """Start on a batch in the background."""
        return self._transfer.in_background(lambda: self._start(data, in_background=True))

    def deliver(self, data: Any, staged: Future[Any] | None = None) -> Any:
        """Return a batch as the loop is to get it. `staged` is what `stage` gave for it, if any."""
        # A copy that failed during the step may succeed now that the step's memory is free.
        if staged is None or (self._pin_on is None and staged.exception() is not None):
            started = self._start(data, in_background=False)
        else:
            started = staged.result()
        return started if self._device is None else started.finish()

    def rest(self) -> None:
        """End the thread until the next batch is staged. The buffers and the stream stay."""
        self._transfer.stop_thread()

    def _start(self, data: Any, in_background: bool) -> Any:
        if self._pin_on is not None:
            data = pinned(data, self._pin_on if in_background else None)
        return (
            data if self._device is None else self._transfer.start(data, self._device, own_to=True)
        )
