"""`Loader`, which joins a source, a plan and a fetcher.

Modules that only some loaders need are imported at first use, to keep `import ladle` quick.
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
# The arguments that are not stored for `copy`, which takes their current values from the cursor.
_NOT_KEPT = ("self", "batch_size", "global_batch_size", "shard")


class Loader(LoaderBase):
    """Turns a source of samples into batches, whose size can change between any two of them.

    ```python
    loader = ladle.Loader((images, labels), batch_size=32, shuffle=True)
    for x, y in loader:  # one epoch; the next loop is the next epoch
        loader.batch_size = 64  # the very next batch has 64 rows
    ```

    A loop over the loader yields each batch's data, and `batches()` also gives its ids, mask and
    loss weights. `len(loader)` is the number of steps in the current epoch. Printing a loader shows
    its source, order, sizes, rank and progress. A `with` block closes it at the end. Use a loader
    from one thread at a time.

    A wrong argument raises `ValueError` or `TypeError` at once, with the value and the remedy. So
    does a callback that cannot take its arguments, such as an `augment` without `rng`.

    - `source`: the samples. Give an array or tensor, a tuple or dict of columns, any object with
      `__len__` and `__getitem__`, or one of Ladle's sources, such as `Parquet`, `Windows`, `Mix`
      or `Stream`.
    - `batch_size`, `global_batch_size`: the rows of a batch on each rank, or on all ranks together.
      Give exactly one. It is an int, a schedule such as `Ramp`, a function from the samples
      delivered so far to a size, or `Tokens(n)` if the order is `Buckets`.
    - `shuffle`: whether to shuffle each pass. Files that are read in blocks are shuffled a window
      of blocks at a time.
    - `order`: which samples come when, such as `Stripes()`, `Buckets(lengths)` or an order of your
      own. Give it in place of `shuffle=True`. With neither, samples come in the source's order.
    - `seed`: an int from 0 to `2**64 - 1`. It decides the order, and the `rng` that callbacks get.
    - `epoch_length`: how long one loop over the loader is: `Passes(n)` or `Steps(n)`.
    - `last`: what to do with an epoch's short last batch. `"keep"` delivers it, `"drop"` leaves it
      out, and `"pad"` fills it up with padding rows, whose mask is false.
    - `on_break`: where a new loop begins after an unfinished one. `"restart"` begins the next epoch
      at the start of the next pass, and `"continue"` takes the rest of the same epoch. The default
      is `"restart"` under `Passes(1)`, and otherwise `"continue"`.
    - `prepare`: a function `f(sample)` for work without randomness, such as decoding. It runs each
      time that a sample is read. A cache or echo reuses its result.
    - `augment`: a function `f(sample, rng)` for random changes. It runs after `prepare`, each time
      that a sample is used. `rng` is a seeded NumPy `Generator`.
    - `collate`: a function `f(samples)` that makes a batch from a list, in place of default
      collation. It may run ahead of the loop, or twice for one batch.
    - `batch_transform`: a function `f(data, rng)` that changes each collated batch. It too may run
      ahead of the loop, or twice.
    - `workers`: where samples are read: `Threads(n)`, `Processes(n)`, or an int for that many
      processes. 0 reads on the training thread. So does `None`, except that Ladle may use threads
      for its own decoding. `"auto"` times the first samples, and then chooses.
    - `shard`: which part of each step this process takes. `"auto"` takes the rank from the
      framework's process group, or else from `RANK` and `WORLD_SIZE`. You can also give a `Shard`,
      the data-parallel ranks as a torch process group or one-dimensional `DeviceMesh`, or `None`
      for all the data.
    - `to`: converts each batch for `"torch"`, `"jax"` or `"tensorflow"`, or moves it to a torch or
      JAX device. `None` gives NumPy arrays.
    - `on_error`: what to do with a sample that fails. `"raise"` ends the loop at that sample's
      batch, `"skip"` leaves the sample out, and `"replace"` puts a random other sample in its row.
    - `max_errors`: how many different samples may be skipped or replaced on this rank before the
      loader raises. The default is 100, or 1% of the source if that is more.
    - `retries`: how many more times to try a sample that raises `OSError`, after growing pauses.
    - `echo`: an `Echo`, to use each loaded sample several times.
    - `cache`: a `Cache`, to keep prepared samples for later passes.
    - `draws`: a `Draws`, or a dict of them by name, to add extra samples such as negatives to each
      row. A loop over the loader then yields `(data, draws)`.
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
        # For `copy`. Store the reader in place of the source if possible, or a pickle holds both.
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
        """Iterate over one epoch as `Batch` objects, which add ids, a mask and loss weights."""
        return BatchIterator(self._core)

    def peek(self) -> Any:
        """Return the data of the next batch, without advancing the loader."""
        return self._core.peek()

    @property
    def batch_size(self) -> Any:
        """The rows that each rank gets in the next full batch. You can set it at any step.

        Assign an int, a schedule or `Tokens(n)`, on every rank. The new size holds for the very
        next batch, except that most grouped orders can be resized only between passes. If the
        ranks' batches differ in size, this is their mean, rounded up. Under a budget of tokens it
        is a `Tokens`.
        """
        return self._cursor.size(per_rank=True)

    @batch_size.setter
    def batch_size(self, size: int | Schedule | Tokens) -> None:
        self._resize(Sizing(size, per_rank=True))

    @property
    def global_batch_size(self) -> Any:
        """The rows that all ranks together get in the next full batch.

        You can set it as you set `batch_size`. The one that you set last decides the other.
        """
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
        """The rows that each rank gets in the next full batch, as a tuple by rank.

        To give faster ranks more rows, assign a relative share for each rank, such as `[3, 1]`.
        Assign `None` for equal shares. Do so on every rank at the same step. Echo, grouped orders
        and streams in parts refuse unequal shares.
        """
        return tuple(self._cursor.sharded().rows_by_rank().tolist())

    @shares.setter
    def shares(self, shares: Sequence[float] | None) -> None:
        self._cursor.share(None if shares is None else Shares.checked(shares))

    @property
    def echo_factor(self) -> float:
        """How many times each newly loaded sample is used. It is 1 without echo.

        If the loader has an `Echo`, you can assign a number or `"auto"` at any step. The new factor
        holds for the samples that have not entered the echo buffer yet.
        """
        return self._cursor.echo_factor

    @echo_factor.setter
    def echo_factor(self, factor: float | Literal["auto"]) -> None:
        auto = isinstance(factor, str) and factor == "auto"
        self._cursor.set_echo(None if auto else scaled("echo_factor", factor), auto=auto)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0. It goes up as an epoch's last batch is delivered."""
        return self._cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, as if any skipped epochs had run at the current size.

        You never need this to reshuffle. Just after `load_state_dict`, setting the saved epoch does
        nothing, so a loop that calls this before each epoch still resumes in mid-epoch.

        - `epoch`: the number of the epoch, from 0.
        """
        if self._cursor.set_epoch(arguments.epoch_number("epoch", epoch)):
            self._fetcher.forget()

    def ids_at(self, step: int) -> Ids:
        """Return the ids of any step's samples, over all ranks and without padding.

        It reads no sample, does not move the loader, and needs no other rank. An earlier step has
        the ids that it had. A later one has those that it will have if no setting changes.

        - `step`: the number of the step, counted as `batch.step` is: from 0, through all epochs.
        """
        from ladle.steering import jumps

        return jumps.ids_at(self._core, whole("step", step, 0, _MOST_STEPS))

    def seek(self, step: int) -> None:
        """Go to just before an earlier or later step. Call it on every rank.

        After going back, the loader repeats the run's changes of size, weights and other settings,
        each at its own step. That replay ends if you change a setting yourself.

        - `step`: the number of the step, counted as `batch.step` is: from 0, through all epochs.
        """
        from ladle.steering import jumps

        jumps.seek(self._core, whole("step", step, 0, _MOST_STEPS), self._first_sizing)

    def skip(self, steps: int) -> None:
        """Move past some steps without delivering them. Call it on every rank.

        The steps count as taken: the step number, a schedule and the epoch all move on. No sample
        is read, except that a stream must be read to get past its items.

        - `steps`: how many steps to skip.
        """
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
        """Count the steps in the run's first epochs, as a learning-rate schedule needs.

        The count includes the steps already taken, and assumes the current size or schedule for the
        rest. It raises `TypeError` if an epoch is endless, or is a stream's pass.

        - `epochs`: how many epochs to count, from the start of the run.
        """
        return self._cursor.next_plan().steps_before(arguments.epoch_number("epochs", epochs))

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place after the last delivered batch, as plain JSON values.

        Prefetched batches do not count. The state is the same on every rank, except with a stream
        in parts, whose states you join with `merge_states`. It is safe to call in a signal handler.
        """
        return self._view().save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a state. The next loop finishes the saved epoch.

        The numbers of ranks and workers may differ from the saved run's. The saved batch size and
        weights replace this loader's, with a warning if they differ. A state that is damaged, or is
        from other data or another order, seed or epoch length, raises `StateError`.

        - `state_dict`: what `state_dict()` or `merge_states` returned.
        """
        view, given = self._view(), self._cursor.plan.sizing
        view.load(state_dict)
        view.warn_of_overrides(given)

    @property
    def stats(self) -> Stats:
        """A `Stats` with this loader's counts so far, and the time spent in each stage."""
        return self._fetcher.stats(self._cursor.plan)

    def copy(self, **changes: Any) -> Self:
        """Return a loader at the same place, with its own workers. Using it leaves this one alone.

        ```python
        validation = loader.copy(source=held_out, shuffle=False, augment=None)
        ```

        - `changes`: new values for any of the loader's arguments. The copy keeps the current batch
          size unless you give one. If you give `source`, `shuffle`, `order`, `seed`,
          `epoch_length`, `last` or `echo`, the copy begins at its first step.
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
        """Give a shallow copy its own cursor and fetcher, so that it cannot move its original."""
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
