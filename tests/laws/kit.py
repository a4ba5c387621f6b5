"""What the laws are tried on. A new order, source or kind of worker joins by an entry here,
or in one of the tables that this imports.
"""

import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from importlib.util import find_spec

import numpy as np
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from support import BulkCalls, Calls, Counting
from support.effort import QUICK

import ladle
from laws import (
    audio_sources,
    image_sources,
    record_sources,
    table_sources,
    token_sources,
    window_sources,
)
from laws.arrangements import ARRANGED, BY_ROW, reweigh
from laws.rows import arrays, augment, collate, folder, sample, transform


class Backwards:
    """A user's order."""

    def ids(self, positions, this_pass):
        return this_pass.samples - 1 - positions


ORDERS = {
    "sequential": ladle.Sequential(),
    "shuffle": ladle.Shuffle(),
    "shuffle once": ladle.Shuffle(reshuffle=False),
    "own": Backwards(),
    "the source's own shuffle": None,
    "stripes": ladle.Stripes(4),
    "stripes that keep their blocks": ladle.Stripes(6, reshuffle="within"),
    "stripes in stored order": ladle.Stripes(2, shuffle=False),
}


def memory_map(n):
    path = folder() / f"{n}.npy"
    if not path.exists():
        np.save(path, arrays(n)["x"])
    return {"id": np.arange(n), "x": np.load(path, mmap_mode="r")}


def tensors(n):
    import torch

    return {name: torch.from_numpy(column) for name, column in arrays(n).items()}


def sparse_matrix(n):
    from scipy import sparse

    return arrays(n) | {"sparse": sparse.eye_array(n, 3, format="coo")}


def part_of_split(n):
    whole = arrays(n + 3)
    part, _ = ladle.split(whole, [n, 3], seed=5)
    for name, column in arrays(n).items():
        whole[name][part.ids] = column
    return part


def filtered_stream(n):
    def items():
        return (item for index in range(n) for item in (None, sample(index)))

    return ladle.Stream(items, shuffle_buffer=7, keep=bool)


# These are slower to build, and differ from the rest only in how they read.
READERS = window_sources.SOURCES | record_sources.SOURCES | table_sources.SOURCES
READERS |= audio_sources.SOURCES | image_sources.SOURCES | token_sources.SOURCES
INDEXED = {
    "arrays": arrays,
    "memory map": memory_map,
    **({"tensors": tensors} if find_spec("torch") else {}),
    **({"sparse matrix": sparse_matrix} if find_spec("scipy") else {}),
    "list": lambda n: [sample(index) for index in range(n)],
    "dataset": lambda n: Calls(n, sample),
    "bulk dataset": lambda n: BulkCalls(n, sample),
    "mixed columns": lambda n: {"id": range(n), "x": arrays(n)["x"]},
    "concat": lambda n: ladle.Concat([arrays(n // 2), arrays(n - n // 2, n // 2)]),
    "mixed concat": lambda n: ladle.Concat([BulkCalls(n // 2, sample), arrays(n - n // 2, n // 2)]),
    "split": part_of_split,
    "cached dataset": lambda n: Calls(n, sample),
    "cached bulk dataset": lambda n: BulkCalls(n, sample),
    **READERS,
}
STREAMS = {
    "stream": lambda n: ladle.Stream(lambda: map(sample, range(n))),
    "shuffled, filtered stream": filtered_stream,
    "stream with state": lambda n: ladle.Stream(lambda: Counting(n, sample), shuffle_buffer=3),
}
ECHOED = {
    "echoed arrays": arrays,
    "echoed, cached bulk dataset": lambda n: BulkCalls(n, sample),
    "echoed stream with state": STREAMS["stream with state"],
}
SOURCES = INDEXED | STREAMS | ECHOED
# A law is tried on each source under the plain orders, and on each arrangement over these sources.
SUBJECTS = (*SOURCES, *ARRANGED)
ARRANGED_SOURCES = ["arrays", "dataset", "bulk dataset"]

# Each kind of worker, with the examples that it gets for each source. A process is slow to start.
WORKERS = {
    "inline": (0, 24),
    "threads": (ladle.Threads(3), 15),
    "threads with little room": (ladle.Threads(2, prefetch="100kB"), 6),
    "processes": (ladle.Processes(2), 2),
}


CALLBACKS = {
    "none": {},
    "augment": {"prepare": dict, "augment": augment},
    "collate": {"collate": collate},
    "batch_transform": {"batch_transform": transform},
    "all": {"augment": augment, "collate": collate, "batch_transform": transform},
}


@dataclass(frozen=True)
class Run:
    """A job, and the global batch sizes, echo factors and shares that it is steered through."""

    source: str
    workers: object
    samples: int
    order: str
    seed: int
    ranks: int
    sizes: tuple[int | None, ...]  # before each step, in a cycle. None leaves the size alone
    first_size: int
    epoch_length: object
    last: str
    callbacks: str
    buffer: int | None = None  # of an echo
    factors: tuple[float | None, ...] = (None,)  # the first, and then as for `sizes`
    shares: tuple[tuple[float, ...] | None, ...] = (None,)  # as for `sizes`. Empty means equal

    @property
    def streams(self):
        return "stream" in self.source or (self.order in ARRANGED and ARRANGED[self.order].streams)

    @property
    def grouped(self):
        return self.order in ARRANGED and self.order not in BY_ROW

    @property
    def covers(self):
        return self.order not in ARRANGED or ARRANGED[self.order].covers

    def but(self, **changes):
        return replace(self, **changes)

    def loader(self, rank=0, **options):
        defaults = {
            "global_batch_size": self.size(self.first_size),
            **self.ordering(),
            "cache": ladle.Cache("300kB") if "cached" in self.source else None,
            "echo": self.buffer and ladle.Echo(self.factors[0], buffer=self.buffer),
            "seed": self.seed,
            "epoch_length": self.epoch_length,
            "last": self.last,
            "workers": self.workers,
            "shard": ladle.Shard(rank, self.ranks),
            **CALLBACKS[self.callbacks],
        }
        source = options.pop("source") if "source" in options else self.make_source()
        loader = ladle.Loader(source, **defaults | options)
        loader.mix = source if "mix" in self.order else None
        loader.weighted = (defaults | options)["order"] if self.order == "reweighted" else None
        return loader

    def size(self, size):
        """Return the global size. That of a grouped order is drawn for one rank."""
        if not self.grouped:
            return size
        size *= ARRANGED[self.order].unit * (1 if self.order == "lanes" else self.ranks)
        return ladle.Tokens(size) if ARRANGED[self.order].tokens else size

    def ordering(self):
        if self.order in ARRANGED:
            return ARRANGED[self.order].options(self.samples)
        order = ORDERS[self.order]
        return {} if self.streams else {"order": order, "shuffle": order is None}

    def make_source(self):
        if self.order in ARRANGED and (wrap := ARRANGED[self.order].source):
            return wrap(SOURCES[self.source], self.samples)
        return SOURCES[self.source](self.samples)

    @contextmanager
    def loaders(self):
        with ExitStack() as stack:
            yield [stack.enter_context(self.loader(rank)) for rank in range(self.ranks)]

    def steer(self, loader, step):
        size = self.sizes[step % len(self.sizes)]
        if size is not None and self.can_resize(loader):
            loader.global_batch_size = self.size(size)
        if size is not None and loader.mix:
            reweigh(loader.mix, size % 3)
        if size is not None and loader.weighted:
            loader.weighted.weights = (np.arange(self.samples) + step) % (size + 1)
        if (factor := self.factors[step % len(self.factors)]) is not None:
            loader.echo_factor = factor
        if (shares := self.shares[step % len(self.shares)]) is not None:
            loader.shares = shares[: self.ranks] or None

    def can_resize(self, loader):
        at_once = not self.grouped or ARRANGED[self.order].resizes
        return at_once or loader.state_dict()["place"]["position"] == 0

    def batches(self, loader, epochs):
        """Yield one rank's batches until `epochs` are over, steering after each."""
        while loader.epoch < epochs:
            for batch in loader.batches():
                self.steer(loader, batch.step)
                yield batch

    def steps(self, epochs):
        """Return, for each step, the batches of all ranks."""
        with self.loaders() as loaders:
            return list(zip(*(self.batches(loader, epochs) for loader in loaders), strict=True))

    def stream(self, passes):
        """The ids of some passes end to end, as one plain inline batch gives them."""
        plain = ladle.Loader(
            self.make_source(),
            self.samples * passes,
            **self.ordering(),
            seed=self.seed,
            epoch_length=ladle.Passes(passes),
        )
        return next(plain.batches()).ids.tolist()


def real_ids(step):
    return [index for batch in step for index in batch.ids[batch.mask].tolist()]


def start_quickly(workers):
    return workers == 0 or isinstance(workers, ladle.Threads)


def shares(ranks):
    """In about half of the runs, the ranks' shares are set, and now and then made equal again."""
    unequal = st.tuples(*[st.sampled_from([3, 1, 0.4, 20])] * ranks)
    later = st.lists(st.none() | unequal | st.just(()), max_size=4)
    return st.just((None,)) | st.builds(lambda first, rest: (first, *rest), unequal, later)


@st.composite
def runs(draw, source, workers, lasts):
    ranks = draw(st.integers(1, 4 if start_quickly(workers) else 2))
    most = 90 if "stream" in source else 45
    samples = draw(st.integers(1, most).map(lambda n: (n + 22) % most + 1))
    if source in ECHOED:
        samples = draw(st.integers(60, 100))
    epochs = [ladle.Passes(1), ladle.Passes(2), ladle.Steps(3)]
    if samples >= 3 and "stream" not in source:
        epochs += [ladle.Passes(Fraction(1, 3)), ladle.Passes(1.5)]
    last = draw(st.sampled_from(lasts if samples >= 3 * ranks else ["keep", "pad"]))
    size = st.integers(ranks, samples // 3 if last == "drop" else ranks + 9)
    if source not in ECHOED:
        steering = {"first_size": draw(size), "shares": draw(shares(ranks))}
    else:
        # The first size lays the buffer out, in the same way for any ranks that divide it.
        size, factor = st.integers(4, 12), st.sampled_from([2, 1, 1.5, 3.3])
        steering = {
            "first_size": 12,
            "buffer": draw(st.integers(60, 130) if "stream" in source else st.integers(24, 70)),
            "factors": (draw(factor), *draw(st.lists(st.none() | factor, max_size=6))),
        }
        epochs[2] = ladle.Steps(11)
    return Run(
        source=source,
        workers=workers,
        samples=samples,
        order=draw(st.sampled_from(sorted(ORDERS))),
        seed=draw(st.integers(0, 2**64 - 1)),
        ranks=ranks,
        sizes=(None, draw(size), *draw(st.lists(st.none() | size, max_size=5))),
        epoch_length=draw(st.sampled_from(epochs)),
        last=last,
        callbacks=draw(st.sampled_from(sorted(CALLBACKS))),
        **steering,
    )


@st.composite
def arranged_runs(draw, name, workers, lasts):
    ranks = draw(st.integers(1, 3 if start_quickly(workers) else 2))
    epochs = [ladle.Passes(1), ladle.Passes(2)]
    if not ARRANGED[name].whole_passes:
        epochs += [ladle.Steps(3), ladle.Steps(11), ladle.Passes(0.5), ladle.Passes(1.5)]
    if ARRANGED[name].streams:
        epochs = [ladle.Steps(3), ladle.Steps(11)]
    last = draw(
        st.sampled_from([one for one in lasts if one != "pad" or not ARRANGED[name].tokens])
    )
    size = st.integers(ranks, 8)
    if name not in BY_ROW and name != "lanes":
        size = st.integers(1, 2 if last == "drop" else 5)
    elif name == "lanes" and last == "drop":
        size = st.integers(ranks, 3)
    return Run(
        source=draw(st.sampled_from(ARRANGED_SOURCES)),
        workers=workers,
        samples=draw(st.integers(25, 40)),
        order=name,
        seed=draw(st.integers(0, 2**64 - 1)),
        ranks=ranks,
        sizes=(None, draw(size), *draw(st.lists(st.none() | size, max_size=5))),
        first_size=draw(size),
        shares=(None,) if name not in BY_ROW or ARRANGED[name].in_parts else draw(shares(ranks)),
        epoch_length=draw(st.sampled_from(epochs)),
        last=last,
        callbacks=draw(st.sampled_from(sorted(CALLBACKS))),
    )


@dataclass(frozen=True)
class Law:
    """A check, and what it applies to. Tests of other kinds of worker call `try_on` themselves."""

    check: Callable
    subjects: Collection[str]
    lasts: tuple[str, ...]
    of_workers: bool

    def try_on(self, workers, examples, subjects=None, *, name="", simplest=True):
        """Check seeded runs. Hypothesis begins with the simplest, which may be left out."""
        simplest = simplest and not QUICK
        own = [one for one in subjects or self.subjects if one in self.subjects]
        each = [
            (arranged_runs if one in ARRANGED else runs)(one, workers, self.lasts) for one in own
        ]

        # A seed of its own for each test, or all would try the same few runs.
        @seed(f"{self.check.__name__} {own[0]} {name}")
        @settings(max_examples=examples if simplest else max(1, examples - 1))
        @given(st.one_of(each), st.data())
        def holds(run, data):
            assume(simplest or run.seed)
            with warnings.catch_warnings():
                # The laws hold on any number of ranks, also where that is costly.
                warnings.filterwarnings("ignore", ".* times its share")
                self.check(run, data)

        holds()
