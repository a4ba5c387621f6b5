"""The drop-in `DataLoader`: torch's arguments, plus resizing, a state, `echo` and `to`."""

import copy
import warnings
import weakref
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

from torch.utils import data

from ladle import _arguments as arguments
from ladle._checks import whole
from ladle.plan.echo import Echo
from ladle.torch.dataloader import state
from ladle.torch.dataloader.echoing import EchoedEpoch
from ladle.torch.dataloader.epoch import Epoch
from ladle.torch.dataloader.internals import Internals
from ladle.torch.dataloader.keys import own_batch_sampler
from ladle.torch.dataloader.progress import Progress
from ladle.torch.dataloader.transfer import as_device

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(data.DataLoader[_T_co]):  # type: ignore[misc]
    """A replacement for `torch.utils.data.DataLoader`, with the same batches and errors.

    Its workers hand batches over through reused shared memory. You can set `batch_size` between
    any two batches, and resume in mid-epoch with `state_dict` and `load_state_dict`.

    - `dataset`, `*args`, `**kwargs`: as for torch's `DataLoader`.
    - `echo`: an `Echo`, to use each loaded sample several times. Give its buffer in samples.
    - `to`: a torch device for the batches. With workers, the next batch is copied to a CUDA device
      during the step.

    Attributes:

    - `echo`: the `Echo` that was given, or None.
    - `to`: the `torch.device` that was given, or None.
    """

    to: Any = None

    def __init__(
        self, dataset: Any, *args: Any, echo: Echo | None = None, to: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.echo = arguments.optional("echo", echo, Echo)
        if to is not None:  # Otherwise a subclass keeps any method that it has of this name.
            self.to = as_device(to)
        self._rebuilt = False  # by Accelerate, whose loader is used in the place of this one
        is_pipe = isinstance(dataset, (data.IterDataPipe, data.MapDataPipe))
        self._internals = Internals(is_pipe, DataLoader.__len__)
        self._progress = Progress()
        self._latest: Any = None
        if is_pipe and (echo is not None or to is not None):
            raise ValueError("A DataPipe is left to torch's own workers. Leave out echo and to.")
        if echo is not None:
            self._need_own_batches("echo")
            arguments.refuse_for_stream(False, None, echo, None)
            EchoedEpoch.check(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_iterator" and value is None and "_internals" in vars(self):
            # This is how Lightning and other programs end torch's persistent workers.
            self._internals.group = None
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
        loop: Iterator[Any] = (
            super().__iter__() if self._internals.is_pipe else self._get_iterator()
        )
        return loop

    def _get_iterator(self) -> Any:
        if self._internals.is_pipe:
            return super()._get_iterator()
        epoch = (Epoch if self.echo is None else EchoedEpoch)(self, self._progress)
        # Lightning records each attribute that is set in its hooks, and sets it on its copies.
        self.__dict__.update(_progress=epoch.progress, _latest=weakref.ref(epoch), _rebuilt=False)
        return epoch

    def __len__(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        under_way = self._progress.loaded or self._running() is not None
        batches = own_batch_sampler(self)
        uneven = self._progress.loaded or (under_way and self._progress.uneven)
        if batches is None or not (uneven or self.echo):
            return int(super().__len__())
        if isinstance(self.dataset, data.IterableDataset):
            rows = self._IterableDataset_len_called = len(self.dataset)
        else:
            rows = len(batches.sampler)
        rows = rows if self.echo is None else EchoedEpoch.uses(self.echo, rows)
        steps, taken = self._progress.counts if under_way else (0, 0)
        size = int(batches.batch_size)
        return steps + max(0, rows - taken + (0 if batches.drop_last else size - 1)) // size

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop got, for a checkpoint.

        The state is plain JSON values, apart from the states of a dataset or sampler that has its
        own `state_dict`. Each rank saves its own.
        """
        self._warn_if_rebuilt()
        return state.save(self, self._progress)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next loop continue from a saved position, at the saved batch size.

        - `state_dict`: what `state_dict()` returned, on a loader that was built in the same way.
        """
        self._warn_if_rebuilt()
        self._progress.idle = None, None
        progress, size = state.load(self, state_dict)
        if self._internals.is_pipe:
            warnings.warn(
                "A DataPipe is left to torch's own workers, so its state holds no place, and the "
                "next loop starts at its first sample. To resume, use an IterableDataset.",
                stacklevel=2,
            )
            return
        self._progress, self._latest = progress, None
        if size is not None:
            self.batch_size = size

    def __getstate__(self) -> dict[str, Any]:
        progress, now = Progress(), self._progress
        if now.loaded:
            vars(progress).update(vars(now), echo=now.saved_echo(), after_echo=None)
            progress.idle = None, None
        elif not now.place.in_epoch:
            progress.place, progress.persistent_seed = now.place, now.persistent_seed
        internals = copy.copy(self._internals)
        return vars(self) | {"_internals": internals, "_latest": None, "_progress": progress}

    @cached_property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` reads this just before it builds a loader of torch's instead."""
        self._rebuilt = True
        lost = [name for name in ("echo", "to") if vars(self).get(name) is not None]
        if lost:
            warnings.warn(
                "Accelerate's prepare replaces this loader with one of torch's, which cannot keep "
                f"{' and '.join(f'{name}={vars(self)[name]!r}' for name in lost)}. Leave this "
                "loader out of prepare and give it to=accelerator.device (and a DistributedSampler "
                "under several ranks), or use ladle.transformers.prepare with a ladle.Loader.",
                stacklevel=3,
            )
        return False

    def _warn_if_rebuilt(self) -> None:
        if self._rebuilt:
            warnings.warn(
                "Accelerate's prepare has replaced this loader with one of torch's, so this state "
                "has no bearing on that loader's place. Leave this loader out of prepare, or use "
                "ladle.transformers.prepare with a ladle.Loader.",
                stacklevel=3,
            )

    def _running(self) -> Any:
        epoch = None if self._latest is None else self._latest()
        return epoch if epoch is not None and epoch.progress.place.in_epoch else None

    def _need_own_batches(self, purpose: str) -> None:
        if own_batch_sampler(self) is None or self._internals.is_pipe:
            raise ValueError(
                f"{purpose} needs a loader that cuts its own batches. Build it with a batch_size, "
                "and with neither a batch_sampler nor a DataPipe."
            )
