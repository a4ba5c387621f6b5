"""The drop-in itself: torch's arguments, and what Ladle adds to them."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

from ladle import _arguments as arguments
from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.echo import Echo
from ladle.torch._data import state
from ladle.torch._data.echoing import EchoedEpoch
from ladle.torch._data.epoch import Epoch
from ladle.torch._data.transfer import as_device
from ladle.torch._data.workers import Crew


class DataLoader(data.DataLoader):  # type: ignore[misc]
    """`torch.utils.data.DataLoader`, with the same arguments, batches and errors.

    Its workers hand batches over through reused shared memory. It also has a `batch_size` that
    can be set between any two batches, `state_dict` and `load_state_dict`, and two more arguments.

    Args:
        echo: an `Echo`, to use each loaded sample several times.
        to: a device for the batches. For CUDA they are copied one batch ahead, on a side stream.
    """

    def __init__(
        self, dataset: Any, *args: Any, echo: Echo | None = None, to: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.echo, self.to = arguments.optional("echo", echo, Echo), as_device(to)
        self._is_pipe = isinstance(dataset, (data.IterDataPipe, data.MapDataPipe))
        self._crew: Crew | None = None
        self._row_bytes: dict[object, Any] = {}  # outlives each epoch's workers
        self._progress = state.Progress()
        self._latest: Any = None
        if self._is_pipe and (echo is not None or to is not None):
            raise ValueError("A DataPipe is left to torch's own workers. Leave out echo and to.")
        if echo is not None:
            self._need_own_batches("echo")
            arguments.refuse_for_stream(False, None, echo, None)
            EchoedEpoch.check(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "batch_size" or "_progress" not in vars(self):
            super().__setattr__(name, value)
            return
        self._need_own_batches("Setting batch_size")
        size = whole("batch_size", value)
        if (running := self._running()) is not None:
            running.resize(size)
        self.batch_sampler.batch_size = size
        object.__setattr__(self, "batch_size", size)

    def __iter__(self) -> Iterator[Any]:
        if self._is_pipe:
            pipe: Iterator[Any] = super().__iter__()
            return pipe
        resumed = self._progress if self._progress.loaded else None
        epoch = (Epoch if self.echo is None else EchoedEpoch)(self, resumed)
        self._progress, self._latest = epoch.progress, weakref.ref(epoch)
        return epoch

    def __len__(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        steps: int = super().__len__()
        under_way = self._progress.loaded or self._running() is not None
        if self.batch_size is None or not (under_way or self.echo):
            return steps
        iterable = isinstance(self.dataset, data.IterableDataset)
        rows = len(self.dataset if iterable else self.sampler)
        rows = rows if self.echo is None else EchoedEpoch.uses(self.echo, rows)
        steps, taken = self._progress.counts if under_way else (0, 0)
        size = int(self.batch_size)
        return steps + max(0, rows - taken + (0 if self.drop_last else size - 1)) // size

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed over, as plain JSON values."""
        if self._is_pipe:
            raise StateError("A DataPipe is left to torch's own workers, and has no state.")
        return state.save(self, self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop go on from a saved place, at the saved batch size."""
        progress, size = state.load(self, state_dict)
        self._progress, self._latest = progress, None
        if size is not None:
            self.batch_size = size

    def __getstate__(self) -> dict[str, Any]:
        progress = state.Progress()
        if self._progress.loaded:
            vars(progress).update(vars(self._progress), echo=self._progress.saved_echo())
        return vars(self) | {"_crew": None, "_latest": None, "_progress": progress}

    def _running(self) -> Any:
        epoch = self._latest and self._latest()
        return epoch if epoch is not None and epoch.progress.origin is not None else None

    def _need_own_batches(self, purpose: str) -> None:
        if self.batch_size is None or self._is_pipe:
            raise ValueError(
                f"{purpose} needs a loader that cuts its own batches. Build it with a batch_size, "
                "and with neither a batch_sampler nor a DataPipe."
            )
