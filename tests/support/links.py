"""Links to a device whose copies complete late, and which count what they are asked to do.

A pinned buffer that is reused too early, or a batch that is read without a wait, has wrong values.
"""

import threading
import weakref
from collections import deque

import torch

from ladle.backends import _torch, _transfer
from ladle.backends._cuda import CudaLink


class Tally:
    """What all the links of a test have done."""

    def __init__(self):
        self.links, self.buffers = [], []
        self.tensors = 0  # allocated on the device
        self.threads = set()  # that have copied
        self.failures = deque()  # for each coming allocation, an error to raise or None

    def allocating(self):
        if self.failures and (error := self.failures.popleft()):
            raise error
        self.tensors += 1
        self.threads.add((threading.current_thread().name, torch.get_num_threads()))


class _Event:
    def __init__(self, link):
        self.link, self.copies = link, link.queued

    def query(self):
        return self.link.done >= self.copies

    def synchronize(self):
        with self.link.lock:
            while not self.query():
                target, pinned = self.link.pending.popleft()
                target.copy_(pinned)
                self.link.done += 1


class LateLink:
    """Plays a GPU on the CPU. A copy happens only once something waits for it."""

    def __init__(self, device):
        self.pending, self.lock = deque(), threading.Lock()
        self.queued = self.done = 0

    @staticmethod
    def resolve(device):
        return device

    def holds(self, tensor):
        return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_device")

    def pinned(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def empty_like(self, tensor):
        target = torch.empty_like(tensor)
        target.untyped_storage().fill_(0xAB).on_device = True
        return target

    def copy(self, target, pinned):
        self.pending.append((target, pinned))
        self.queued += 1

    def record(self):
        return _Event(self)

    def hand_over(self, event, targets):
        event.synchronize()


class SlowCudaLink(CudaLink):
    """The real link, whose stream idles for about a millisecond before each copy."""

    def copy(self, target, pinned):
        with torch.cuda.stream(self._stream):
            torch.cuda._sleep(2_000_000)
        super().copy(target, pinned)


def install(monkeypatch, device, buffer_bytes=4096, most_buffers=4):
    """Send batches for "cpu" or "cuda" through a late link with small buffers. Return a `Tally`."""
    tally = Tally()

    class Counted(SlowCudaLink if device == "cuda" else LateLink):
        def __init__(self, device):
            super().__init__(device)
            tally.links.append(self)

        def pinned(self, nbytes):
            buffer = super().pinned(nbytes)
            tally.buffers.append(weakref.ref(buffer))
            return buffer

        def empty_like(self, tensor):
            tally.allocating()
            return super().empty_like(tensor)

    monkeypatch.setitem(_torch.LINKS, device, Counted)
    monkeypatch.setattr(_transfer, "BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(_transfer, "MOST_BUFFERS", most_buffers)
    return tally


def settle(loader):
    """Wait until a loader's copying thread has done all that it was given."""
    owner = getattr(loader, "_fetcher", None) or loader._internals
    owner.destinations.transfer.in_background(int).result()
