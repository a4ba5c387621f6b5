"""The loader: checks its arguments and wires the rooms together."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from ladle._checks import flag, one_of, seed_number, whole
from ladle.backends import Destination
from ladle.batch import Batch
from ladle.fetch.delivery import BatchEpoch, DataEpoch, Delivery
from ladle.fetch.fetcher import Fetcher
from ladle.fetch.pipeline import Recipe
from ladle.fetch.stats import Stats
from ladle.fetch.workers import Processes, Threads, as_workers
from ladle.orders.basic import Sequential, Shuffle
from ladle.orders.protocol import Order
from ladle.plan import state
from ladle.plan.cursor import Cursor
from ladle.plan.epochs import Passes, Steps
from ladle.plan.plan import Plan
from ladle.plan.schedules import Schedule, Sizing
from ladle.plan.shard import Shard
from ladle.plan.timeline import Timeline
from ladle.sources.adapt import as_whole_source
from ladle.sources.base import fingerprint

_ONE_PASS = Passes(1)


class Loader:
    """Batches from a source, with a size that can change between any two of them.

        loader = ladle.Loader((images, labels), batch_size=32, shuffle=True)
        for x, y in loader:          # one epoch; the next loop is the next epoch
            loader.batch_size = 64   # the very next batch has 64 rows

    Args:
        source: an array or tensor, a tuple or dict of columns, a Ladle source, or any object
            with `__len__` and `__getitem__`.
        batch_size: rows for each rank, or a schedule of them.
        global_batch_size: rows over all ranks, or a schedule. Give just one of the two sizes.
        shuffle: short for `order=Shuffle()`.
        order: which sample stands at each position of a pass.
        seed: decides the order and every `rng`.
        epoch_length: `Passes(n)` or `Steps(n)`.
        last: what becomes of an epoch's short last batch.
        on_break: whether a loop after an unfinished one begins the next pass or goes on.
            By default it restarts under `Passes(1)` and continues otherwise.
        prepare: `f(sample)`, run on each sample after it is read.
        augment: `f(sample, rng)`, run after `prepare`.
        collate: `f(samples)`, in place of default collation. It may run early or twice.
        batch_transform: `f(data, rng)`, run on each batch. It may run early or twice.
        workers: `Threads(n)`, `Processes(n)` or just `n`. None and 0 read inline.
        shard: "auto", a `Shard`, or None for all the data.
        to: "torch", "jax", "tensorflow" or a device. None gives NumPy arrays.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | Schedule | None = None,
        *,
        global_batch_size: int | Schedule | None = None,
        shuffle: bool = False,
        order: Order | None = None,
        seed: int = 0,
        epoch_length: Passes | Steps = _ONE_PASS,
        last: Literal["keep", "drop", "pad"] = "keep",
        on_break: Literal["restart", "continue"] | None = None,
        prepare: Callable[[Any], Any] | None = None,
        augment: Callable[[Any, np.random.Generator], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any, np.random.Generator], Any] | None = None,
        workers: Threads | Processes | int | None = None,
        shard: Shard | Literal["auto"] | None = "auto",
        to: Any = None,
    ) -> None:
        recipe = Recipe(
            as_whole_source(source),
            seed_number(seed),
            _callback("prepare", prepare),
            _callback("augment", augment),
            _callback("collate", collate),
            _callback("batch_transform", batch_transform),
        )
        self._first_sizing = _sizing(batch_size, global_batch_size)
        timeline = Timeline(_order(shuffle, order), len(recipe.source), recipe.seed)
        one_of("last", last, ("keep", "drop", "pad"))
        plan = Plan(timeline, self._first_sizing, _epoch_length(epoch_length), last)
        self._cursor = Cursor(plan, _shard(shard), on_break)
        self._fetcher = Fetcher(recipe, as_workers(workers))
        destination = None if to is None else Destination(to)
        self._delivery = Delivery(self._cursor, self._fetcher, destination)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the data of one epoch."""
        return DataEpoch(self._delivery)

    def batches(self) -> Iterator[Batch]:
        """Iterate over one epoch, with the ids, mask and weights of each batch."""
        return BatchEpoch(self._delivery)

    def peek(self) -> Any:
        """Return the data of the next batch, and move nothing."""
        return self._delivery.peek()

    @property
    def batch_size(self) -> int:
        """The rows for each rank in the next full batch, rounded up if ranks get unequal parts."""
        return self._cursor.size(per_rank=True)

    @batch_size.setter
    def batch_size(self, size: int | Schedule) -> None:
        self._cursor.resize(Sizing(size, per_rank=True))

    @property
    def global_batch_size(self) -> int:
        """The rows over all ranks in the next full batch."""
        return self._cursor.size(per_rank=False)

    @global_batch_size.setter
    def global_batch_size(self, size: int | Schedule) -> None:
        self._cursor.resize(Sizing(size, per_rank=False))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Just after loading a state, its own epoch moves nothing."""
        if self._cursor.set_epoch(whole("epoch", epoch, 0)):
            self._fetcher.forget()

    def __len__(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        return self._cursor.coming().steps_in_epoch()

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would call `len`, which an endless epoch refuses.
        return True

    def total_steps(self, epochs: int) -> int:
        """Count the steps in the first `epochs` epochs, those already taken included."""
        return self._cursor.coming().steps_before(whole("epochs", epochs, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed over, as plain JSON values."""
        return state.save(self._cursor.plan, self._fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place and size, under any number of ranks and workers."""
        plan = self._cursor.plan
        known = (plan.sizing, self._first_sizing)
        self._cursor.resume(state.load(plan, self._fingerprint, state_dict, known))
        self._fetcher.forget()

    @property
    def stats(self) -> Stats:
        """What this loader has done so far, and where the time went."""
        return self._fetcher.meter.snapshot()

    def copy(self) -> Self:
        """Return a loader at the same place, with its own cursor and workers."""
        return copy.copy(self)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._cursor, twin._fetcher = copy.copy(self._cursor), copy.copy(self._fetcher)
        twin._delivery = Delivery(twin._cursor, twin._fetcher, self._delivery.destination)
        return twin

    def close(self) -> None:
        """Stop the workers. Batches stay valid, and a later loop starts new workers."""
        self._fetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        source, workers = self._fetcher.recipe.source, self._fetcher.workers
        return f"Loader({source!r}, {self._cursor.describe()}, workers={workers or 0})"

    @cached_property
    def _fingerprint(self) -> int:
        return fingerprint(self._fetcher.recipe.source)


def _sizing(batch_size: Any, global_batch_size: Any) -> Sizing:
    if (batch_size is None) == (global_batch_size is None):
        raise ValueError(
            f"batch_size is {batch_size!r} and global_batch_size is {global_batch_size!r}. Give "
            "exactly one: the rows for each rank, or the rows over all ranks."
        )
    per_rank = batch_size is not None
    return Sizing(batch_size if per_rank else global_batch_size, per_rank=per_rank)


def _order(shuffle: bool, order: Order | None) -> Order:
    shuffle = flag("shuffle", shuffle)
    if order is None:
        return Shuffle() if shuffle else Sequential()
    if shuffle:
        raise ValueError(f"shuffle=True and order={order!r} both choose the order. Keep one.")
    if isinstance(order, type) or not callable(getattr(order, "ids", None)):
        raise TypeError(
            f"order is {order!r}. Pass Sequential(), Shuffle(), or an object with a method "
            "ids(positions, this_pass)."
        )
    return order


def _epoch_length(length: Any) -> Passes | Steps:
    if not isinstance(length, (Passes, Steps)):
        raise TypeError(f"epoch_length is {length!r}. Say which unit: Passes(n) or Steps(n).")
    return length


def _shard(shard: Any) -> Shard | None:
    """Return the shard, or None where it is to be looked up."""
    if shard is None or isinstance(shard, Shard):
        return shard or Shard(0, 1)
    if shard != "auto":
        raise ValueError(f"shard is {shard!r}. Use 'auto', Shard(rank, world_size) or None.")
    return None


def _callback(name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"{name} is {function!r}, which cannot be called. Pass a function.")
    return function
