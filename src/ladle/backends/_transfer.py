"""Moves batches to a torch device. `Loader`, `Batch.to`, the drop-in and the adapters all use it.

A move has two halves. `Transfer.start` writes each tensor into pinned buffers, and queues the
copies from there on a side stream. Any thread may call it. `Moving.finish` runs on the thread that
will use the batch, and makes that thread's stream wait for the copies.
"""

import functools
import gc
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from ladle import _trees
from ladle.backends._cuda import CudaLink
from ladle.backends._torch import LINKS

T = TypeVar("T")

# A loader pins at most 256 MiB. The size is a power of two, to which torch would round it up.
BUFFER_BYTES, MOST_BUFFERS = 4 * 2**20, 64

_PLAIN_VALUES = {int, float, bool, str, bytes}


class Moving(NamedTuple):
    """A batch whose copies have been queued. Nothing may read `data` before `finish`."""

    data: Any
    device: Any
    own_to: bool
    link: CudaLink | None
    event: Any
    targets: list[Any]
    has_rest: bool  # some values cannot go through the buffers, and `finish` moves those

    def finish(self) -> Any:
        """Return the batch, ready for work on the calling thread's current stream."""
        if self.link is not None and self.targets:
            self.link.hand_over(self.event, self.targets)
        return _each_movable(self._moved, self.data, self.own_to) if self.has_rest else self.data

    def _moved(self, value: Any) -> Any:
        moved = value.to(self.device)
        return value if moved is None else moved  # An object's own `to` may work in place.


class Transfer:
    """One loader's pinned buffers, side stream and copying thread, each made at first use.

    Every batch gets new memory on the device, so a batch that was handed over is never overwritten.
    """

    def __init__(self) -> None:
        self._links: dict[Any, CudaLink] = {}
        # Each buffer with the event that follows the last copy from it, the oldest first.
        self._buffers: deque[tuple[Any, Any]] = deque()
        self._lock = threading.Lock()
        self._thread: ThreadPoolExecutor | None = None
        self._pid = os.getpid()

    @staticmethod
    def resolve(device: Any) -> Any:
        """Return the device that a name such as "cuda" means on the calling thread."""
        device = torch.device(device)
        return LINKS[device.type].resolve(device) if device.type in LINKS else device

    @staticmethod
    def overlaps(device: Any) -> bool:
        """Tell whether copies to a device can run during a step, so that starting early helps."""
        return torch.device(device).type in LINKS

    def start(self, data: Any, device: Any, *, own_to: bool = False) -> Moving:
        """Queue the copies of a batch. On return, they no longer depend on the memory of `data`.

        With `own_to`, any object that has a `to` method is moved by that method, in `finish`.
        """
        device = self.resolve(device)
        if device.type not in LINKS:
            return Moving(data, device, own_to, None, None, [], True)
        link = self._links.get(device) or self._link_to(device)
        targets: list[Any] = []
        rest: list[Any] = []
        events: list[Any] = []
        writer, writing = _Writer(link, self._buffers), ExitStack()

        def send(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and link.holds(value):
                return value
            if not _is_plain(value):
                rest.append(value)
                return value
            if not targets:
                # Only now: a batch that is on the device must not wait for the next one's copy.
                writing.enter_context(self._lock)
                # A buffer that was made under `inference_mode` could not be written to outside it.
                writing.enter_context(torch.inference_mode(False))
                writing.callback(lambda: events.append(writer.end_buffer()))
            targets.append(writer.send(value))
            return targets[-1]

        with writing:
            data = _each_movable(send, data, own_to)
        event = events[0] if events else None
        return Moving(data, device, own_to, link, event, targets, bool(rest))

    def _link_to(self, device: Any) -> CudaLink:
        _freeze_garbage_in_forks()
        with self._lock:
            if device not in self._links:
                self._links[device] = LINKS[device.type](device)
            return self._links[device]

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` on the copying thread, after whatever that has been given before."""
        if self._thread is None or self._pid != os.getpid():
            # Torch sets up each thread's count at first use, from the last that any thread set.
            torch.get_num_threads()
            # As in torch's own pinning thread: otherwise each large copy would take every core.
            self._thread = ThreadPoolExecutor(1, "ladle-transfer", torch.set_num_threads, (1,))
            self._pid = os.getpid()
        return self._thread.submit(work)

    def stop_thread(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None and self._pid == os.getpid():
            thread.shutdown()

    def close(self) -> None:
        """End the thread and free the buffers. The stream stays: torch caches memory for it."""
        if self._pid != os.getpid():
            return  # A forked child must not touch its parent's GPU.
        self.stop_thread()
        with self._lock:
            while self._buffers:
                self._buffers[0][1].synchronize()
                self._buffers.popleft()


class _Writer:
    """Packs the tensors of one batch into pinned buffers, and queues a copy for each piece."""

    def __init__(self, link: CudaLink, buffers: deque[tuple[Any, Any]]) -> None:
        self._link, self._buffers = link, buffers
        self._buffer: Any = None
        self._used = 0

    def send(self, tensor: Any) -> Any:
        """Return a tensor on the device that will hold these values, in the same memory format."""
        target = self._link.empty_like(tensor)
        if tensor.stride() != target.stride():
            tensor = tensor.new_empty_strided(target.shape, target.stride()).copy_(tensor)
        source, into, done = _bytes_of(tensor), _bytes_of(target), 0
        while done < len(source):
            if self._buffer is None:
                self._buffer, self._used = self._free_buffer(), 0
            size = min(len(source) - done, len(self._buffer) - self._used)
            piece = self._buffer[self._used : self._used + size]
            piece.copy_(source[done : done + size])
            self._link.copy(into[done : done + size], piece)
            done, self._used = done + size, self._used + size
            if self._used == len(self._buffer):
                self.end_buffer()
        return target

    def end_buffer(self) -> Any:
        """Give back the buffer being filled, and return an event that follows all copies so far."""
        event = self._link.record()
        if self._buffer is not None:
            self._buffers.append((self._buffer, event))
            self._buffer = None
        return event

    def _free_buffer(self) -> Any:
        """Reuse the oldest buffer if its copies are done, else pin another, else wait for it."""
        buffers = self._buffers
        if len(buffers) < MOST_BUFFERS and not (buffers and buffers[0][1].query()):
            return self._link.pinned(BUFFER_BYTES)
        buffers[0][1].synchronize()
        return buffers.popleft()[0]


@functools.cache
def _freeze_garbage_in_forks() -> None:
    """Stop a forked worker from collecting its parent's dropped batches and pinned buffers.

    Freeing those makes a CUDA call, which aborts a forked process.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=gc.freeze)


def _is_plain(value: Any) -> bool:
    """Tell whether a value is a tensor on the host that its bytes and strides fully describe."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.requires_grad)
        and not (value.is_conj() or value.is_neg())
    )


def _bytes_of(dense: Any) -> Any:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _each_movable(function: Callable[[Any], Any], node: Any, own_to: bool) -> Any:
    """Apply `function` to each tensor in a batch, and to each object that moves itself."""
    # A `PackedSequence` is a tuple whose `batch_sizes` must stay on the host.
    if isinstance(node, (torch.Tensor, PackedSequence)):
        return function(node)
    if own_to and callable(getattr(type(node), "to", None)):
        return function(node)
    if isinstance(node, list):
        if set(map(type, node)) <= _PLAIN_VALUES:
            return node
        return [_each_movable(function, item, own_to) for item in node]
    if (names := _trees.labels(node)) is None:
        return node
    moved = [_each_movable(function, child, own_to) for child in _trees.children(node, names)]
    return _trees.rebuild(node, names, moved)
