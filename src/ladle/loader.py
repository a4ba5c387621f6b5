"""The loader: joins a source, a plan and a fetcher.

What only some loaders need is imported at first use, to keep `import ladle` quick.
"""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from ladle import _arguments as arguments
from ladle._checks import seed_number, whole
from ladle.backends import Destination
from ladle.batch import Batch
from ladle.fetch.cache.options import Cache
from ladle.fetch.engines.inline import largest_sample
from ladle.fetch.fetcher import Fetcher
from ladle.fetch.iterators import BatchIterator, DataIterator, LoaderCore
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.workers.kinds import Workers, as_workers, is_auto
from ladle.orders.protocol import Order
from ladle.orders.spec import BuiltinOrder
from ladle.plan.cursor import Cursor
from ladle.plan.echo import Echo, echo_spec, scaled
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Schedule, Sizing, Tokens
from ladle.plan.shard import Shard
from ladle.plan.shares import Shares
from ladle.sources.combine.mix import Mix, streams_in
from ladle.sources.stream import Stream
from ladle.steering.loader_view import LoaderBase, LoaderView

if TYPE_CHECKING:
    from ladle._keys import Ids
    from ladle.fetch.draws.draws import Draws
    from ladle.fetch.samples.stats_snapshot import Stats

_ONE_PASS = Passes(1)
_MOST_STEPS = 2**40
# The arguments that `copy` takes from the cursor instead.
_NOT_KEPT = ("self", "batch_size", "global_batch_size", "shard")


class Loader(LoaderBase):
    """Batches from a source, with a size that can change between any two of them.

        loader = ladle.Loader((images, labels), batch_size=32, shuffle=True)
        for x, y in loader:          # one epoch; the next loop is the next epoch
            loader.batch_size = 64   # the very next batch has 64 rows

    Args:
        source: an array or tensor, a tuple or dict of columns, a Ladle source, or any object
            with `__len__` and `__getitem__`.
        batch_size: rows for each rank, a schedule of them, or `Tokens(n)` under `Buckets`.
        global_batch_size: the same over all ranks. Give just one of the two sizes.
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
            "auto" times the first samples, and chooses.
        shard: "auto", a `Shard`, None for all the data, or the data-parallel ranks as a torch
            `DeviceMesh` of one dimension or a process group.
        to: "torch", "jax", "tensorflow" or a device. None gives NumPy arrays.
        on_error: whether a sample that fails raises, is left out, or gives way to a random one.
        max_errors: how many different samples may fail. By default 100, or 1% if that is more.
        retries: how often a sample that raises an `OSError` is tried again, after growing pauses.
        echo: an `Echo`, to use each loaded sample several times.
        cache: a `Cache`, to keep prepared samples for later passes.
        draws: `Draws(k)`, or a dict of them by name. Plain iteration then yields `(data, draws)`.
    """

    _foreign_names = (
        *("bs", "size", "dataset", "sampler", "batch_sampler", "drop_last", "collate_fn"),
        *("num_workers", "prefetch_factor", "pin_memory", "transform", "steps_per_epoch"),
    )

    def __init__(
        self,
        source: Any,
        batch_size: int | Schedule | Tokens | None = None,
        *,
        global_batch_size: int | Schedule | Tokens | None = None,
        shuffle: bool = False,
        order: Order | BuiltinOrder | None = None,
        seed: int = 0,
        epoch_length: Passes | Steps = _ONE_PASS,
        last: Literal["keep", "drop", "pad"] = "keep",
        on_break: Literal["restart", "continue"] | None = None,
        prepare: Callable[[Any], Any] | None = None,
        augment: Callable[[Any, np.random.Generator], Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        batch_transform: Callable[[Any, np.random.Generator], Any] | None = None,
        workers: Workers | int | Literal["auto"] | None = None,
        shard: Shard | Literal["auto"] | Any | None = "auto",
        to: Any = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int | None = None,
        retries: int = 3,
        echo: Echo | None = None,
        cache: Cache | None = None,
        draws: Draws | Mapping[str, Draws] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in _NOT_KEPT}
        stream_state = None
        if streams_in(source):
            from ladle.fetch.streams.states import state_for

            stream_state = state_for(source)
        spec = PipelineSpec(
            arguments.reader(source),
            seed_number(seed),
            arguments.callback("prepare", prepare),
            arguments.callback("augment", augment),
            arguments.callback("collate", collate),
            arguments.callback("batch_transform", batch_transform),
            echoes=arguments.optional("echo", echo, Echo) is not None,
            streams=stream_state is not None,
            retries=whole("retries", retries, 0),
        )
        spec = arguments.on_error(on_error, max_errors, spec, order, last)
        spec, drawn = arguments.draws(draws, spec, source)
        cache = arguments.optional("cache", cache, Cache)
        choose = None
        if is_auto(workers):
            from ladle.steering.auto_workers import chooser

            choose = chooser(spec)
            workers = 0 if choose else None
        pool, contents = as_workers(workers, spec), arguments.contents(source)
        self._fetcher = Fetcher(spec, pool, cache, stream_state, drawn, choose, contents)
        self._first_sizing = arguments.sizing(batch_size, global_batch_size)
        if stream_state is not None and isinstance(source, Stream):
            arguments.refuse_for_stream(shuffle, order, echo, cache)
            timeline = arguments.stream_timeline(source, spec.seed, stream_state.lengths)
        else:
            if stream_state is not None:
                # A mix with streams takes an order, for its other sources.
                arguments.refuse_for_stream(False, None, echo, cache)
            timeline = arguments.timeline(source, spec.source, shuffle, order, spec.seed)
        if echo is not None:
            arguments.refuse_for_echo(order)
            buffer = echo_spec(echo).buffer(lambda: largest_sample(spec, self._fetcher.collector))
            from ladle.plan.timelines.echo import echoed

            timeline = echoed(timeline, buffer, echo_spec(echo).factor)
        plan = arguments.plan(timeline, self._first_sizing, epoch_length, last)
        plan.auto_echo = echo is not None and echo_spec(echo).auto
        own_shard, group = arguments.shard(shard)
        self._echo, self._cursor = echo, Cursor(plan, own_shard, on_break, group)
        # For `copy`. A reader stands for its source where it can, so that no pickle holds both.
        is_plain = draws is None and not isinstance(source, (Mix, Stream))
        self._given = given | {"source": spec.source if is_plain else source}
        self._wire(None if to is None else Destination(to))
        self._view().join_ledgers()

    def _wire(self, destination: Destination | None) -> None:
        fetcher = self._fetcher
        steer = None
        if self._echo is not None:
            from ladle.steering.auto_echo import AutoEcho

            steer = AutoEcho(echo_spec(self._echo).max_factor, fetcher)
        self._core = LoaderCore(self._cursor, fetcher, destination, steer)

    def _view(self) -> LoaderView:
        # Made at each call. A stored view would be a cycle, and keep a dropped loader's workers.
        return LoaderView(self, self._core, self._first_sizing)

    def __iter__(self) -> Iterator[Any]:
        """Iterate over the data of one epoch."""
        return DataIterator(self._core)

    def batches(self) -> Iterator[Batch]:
        """Iterate over one epoch, with the ids, mask and weights of each batch."""
        return BatchIterator(self._core)

    def peek(self) -> Any:
        """Return the data of the next batch, and move nothing."""
        return self._core.peek()

    @property
    def batch_size(self) -> Any:
        """The rows for each rank in the next full batch, or their mean, rounded up."""
        return self._cursor.size(per_rank=True)

    @batch_size.setter
    def batch_size(self, size: int | Schedule | Tokens) -> None:
        self._resize(Sizing(size, per_rank=True))

    @property
    def global_batch_size(self) -> Any:
        """The rows over all ranks in the next full batch."""
        return self._cursor.size(per_rank=False)

    @global_batch_size.setter
    def global_batch_size(self, size: int | Schedule | Tokens) -> None:
        self._resize(Sizing(size, per_rank=False))

    def _resize(self, sizing: Sizing) -> None:
        if self._cursor.plan.sizing.tokens and not sizing.tokens:
            warnings.warn(
                f"The {sizing.name} was in Tokens, and {sizing.size!r} counts rows. For a budget "
                f"of tokens, set Tokens(n), or multiply it: loader.{sizing.name} *= 2.",
                stacklevel=3,
            )
        self._cursor.resize(sizing)

    @property
    def shares(self) -> tuple[int, ...]:
        """Each rank's rows of the next full batch. Set relative shares, or None for equal ones."""
        return tuple(self._cursor.sharded().rows_by_rank().tolist())

    @shares.setter
    def shares(self, shares: Sequence[float] | None) -> None:
        self._cursor.share(None if shares is None else Shares.checked(shares))

    @property
    def echo_factor(self) -> float:
        """How often each new load is used. Set a number, or "auto", at any step."""
        return self._cursor.echo_factor

    @echo_factor.setter
    def echo_factor(self, factor: float | Literal["auto"]) -> None:
        auto = isinstance(factor, str) and factor == "auto"
        self._cursor.set_echo(None if auto else scaled("echo_factor", factor), auto=auto)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. Just after loading a state, its own epoch moves nothing."""
        if self._cursor.set_epoch(arguments.epoch_number("epoch", epoch)):
            self._fetcher.forget()

    def ids_at(self, step: int) -> Ids:
        """Return the ids of any step, over all ranks and without padding. Nothing is read or moved.

        An earlier step is as it was steered, and a later one as it will be if nobody steers.
        """
        from ladle.steering import jumps

        return jumps.ids_at(self._core, whole("step", step, 0, _MOST_STEPS))

    def seek(self, step: int) -> None:
        """Go to just before a step. The run's steering is replayed from there, until you steer."""
        from ladle.steering import jumps

        jumps.seek(self._core, whole("step", step, 0, _MOST_STEPS), self._first_sizing)

    def skip(self, steps: int) -> None:
        """Move past some steps, which count as taken. Only a stream is read for that."""
        from ladle.steering import jumps

        if steps := whole("steps", steps, 0, _MOST_STEPS):
            jumps.skip(self._core, steps)

    def __len__(self) -> int:
        """Count the steps of this epoch: those taken, and the rest at the present size."""
        return self._cursor.next_plan().steps_in_epoch()

    def __bool__(self) -> bool:
        # Otherwise `if loader:` would call `len`, which an endless epoch refuses.
        return True

    def total_steps(self, epochs: int) -> int:
        """Count the steps in the first `epochs` epochs, those already taken included."""
        return self._cursor.next_plan().steps_before(arguments.epoch_number("epochs", epochs))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed over, as plain JSON values."""
        return self._view().save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved place, size and weights, under any number of ranks and workers."""
        view, given = self._view(), self._cursor.plan.sizing
        view.load(state_dict)
        view.warn_of_overrides(given)

    @property
    def stats(self) -> Stats:
        """What this loader has done so far, and where the time went."""
        return self._fetcher.stats(self._cursor.plan)

    def copy(self, **changes: Any) -> Self:
        """Return a loader at the same place, which can do nothing that changes this one.

            validation = loader.copy(source=held_out, shuffle=False, augment=None)

        `changes` are any of a loader's arguments. With a new source, order, seed, epoch_length,
        last or echo, the copy begins at its first step.
        """
        other: Self = copy.copy(self)
        if changes:
            from ladle.steering import changed_copy

            view, cursor = other._view(), other._cursor
            Loader.__init__(other, **changed_copy.arguments(self._given, cursor, changes))
            other._set_apart()
            changed_copy.take_ranks(other._cursor, cursor, changes)
            if changed_copy.keeps_the_place(changes):
                changed_copy.take_place(other._view(), other._cursor, view, cursor, changes)
                # A state leaves out how a stream began, which a rewind needs.
                other._fetcher.stream_state = self._fetcher.stream_state
                other._set_apart()
        return other

    def __copy__(self) -> Self:
        other: Self = object.__new__(type(self))
        vars(other).update(vars(self))
        other._set_apart()
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_given" not in state:
            from ladle.steering.old_pickles import renew

            self._given = {}
            renew(self._core)

    def _set_apart(self) -> None:
        """Replace all that a shallow copy shares with its original, and that a loop would move."""
        self._cursor, self._fetcher = copy.copy(self._cursor), self._fetcher.apart()
        stream_state = self._fetcher.stream_state
        self._cursor.plan.detach({} if stream_state is None else stream_state.lengths)
        self._first_sizing = self._first_sizing.for_copy()
        self._wire(self._core.destination)

    def close(self) -> None:
        """Stop the workers. Batches stay valid, and a later loop starts new workers."""
        self._fetcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stream_state, workers = self._fetcher.stream_state, self._fetcher.describe_workers()
        source = self._fetcher.spec.source if stream_state is None else stream_state.stream
        return f"Loader({source!r}, {self._cursor.describe()}, workers={workers})"
