"""The one interface behind which every kind of source is read."""

import operator
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ladle._keys import Ids
from ladle.orders.basic import Shuffle
from ladle.orders.blocks import Blocks, BlockShuffle, Foresee
from ladle.orders.protocol import Order
from ladle.sources.parts import Part, combined
from ladle.sources.upcoming import Upcoming

Gather = Callable[[Ids], Any]

_PROBES = 16
# Reading, copying and pickling a source all recurse through its parts.
_MOST_LEVELS, _MOST_SOURCES = 100, 10_000_000


class Source(ABC):
    """Samples by id. A user's dataset needs no such parent: `as_source` wraps it.

    Users hold some sources, such as `Concat`. What only Ladle may call has an underscore.
    """

    # Set where `_gatherer` works. Sources with equal layouts gather batches that can be joined.
    _layout: object = None
    # Whether `_samples` is quicker than one `_sample` after another.
    _bulk = False
    # The threads that `workers=None` stands for, as long as none of a user's code would run.
    _threads = 0
    # Set where samples can only be decoded a block at a time.
    _blocks: Blocks | None = None
    # Set where it helps to know which of them a shuffle will ask for.
    _foresee: Foresee | None = None

    # How many rows ahead `_expect` should be told of. With 0 it is not called.
    _lookahead = 0
    # The levels of sources within this one, and how many they are in all.
    _nesting = (0, 1)

    @abstractmethod
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"Index {position} is outside a source of {len(self)} samples.")
        return self._sample(position % len(self))

    @abstractmethod
    def _sample(self, index: int) -> Any:
        """Return one sample. It may share memory with the source."""

    def _reader(self) -> Callable[[int], Any]:
        """Return the quickest equivalent of `_sample`."""
        return self._sample

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        return [self._sample(index) for index in ids]

    def _gatherer(self) -> Gather:
        """Return a function from ids to a batch in new memory, with no Python work per sample."""
        raise NotImplementedError

    def _slicer(self) -> Callable[[range], Any] | None:
        """Return a quicker gather for a range of consecutive ids, if there is one."""
        return None

    def _expect(self, upcoming: Upcoming) -> None:  # noqa: B027
        """Take a hint of the reads to come, on the training thread. It never changes a result."""

    def _shuffle(self) -> Order:
        """Return the order that `shuffle=True` stands for."""
        blocks = self._blocks
        return BlockShuffle(blocks, self._foresee) if blocks and blocks.windows > 1 else Shuffle()

    @property
    def _in_memory(self) -> bool:
        """Whether reading a sample twice costs less than finding out that it has been read."""
        parts = [part for part in self._made_of() if isinstance(part, Source)]
        return bool(parts) and all(part._in_memory for part in parts)

    def _segments(self) -> Ids:
        """Return the first id of each unbroken series, and then the number of samples."""
        return np.array([0, len(self)], np.int64)

    def _opened(self, worker: int, closing: ExitStack) -> "Source":
        """Return what one worker is to read from, and put its clean-up on `closing`."""
        return self

    @abstractmethod
    def _made_of(self) -> list[Any]:
        """Return the values that decide the samples. They name disk caches, in every release."""

    @abstractmethod
    def _probe(self, index: int) -> bytes:
        """Return a few bytes that identify a sample, without running a user's code.

        They go into saved states, so they must stay the same in every release. A source of files
        may read them here: only the loading of a state calls this on such a source.
        """

    def _listed_parts(self) -> list[Part]:
        """Return the files or the joined sources of this one, or none if it is a single piece.

        It must read no file, since a state is saved even when the files are gone.
        """
        return []

    def _checksum(self) -> int:
        """Identify a source that lists no parts, where it is itself a part of another."""
        return fingerprint(self)


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def shared_threads(parts: Sequence[Source]) -> int:
    """Return the `_threads` of a source made of `parts`: none if any might run a user's code."""
    ours = all(part._threads or part._layout is not None for part in parts)
    return max((part._threads for part in parts), default=0) if ours else 0


def nesting(parts: Sequence[Source]) -> tuple[int, int]:
    """Return the `_nesting` of a source made of `parts`, unless that is past the limits."""
    depth = 1 + max((part._nesting[0] for part in parts), default=0)
    count = sum(part._nesting[1] for part in parts)
    if depth > _MOST_LEVELS:
        raise ValueError(
            f"Sources are nested more than {_MOST_LEVELS} levels deep, which is the limit. "
            "Collect them in a list, and join them once: Concat([first, second, third])."
        )
    if count > _MOST_SOURCES:
        raise ValueError(
            f"{count:,} sources are joined, and the limit is {_MOST_SOURCES:,}. Put the samples "
            "in fewer sources, or repeat them with epoch_length=Passes(n)."
        )
    return depth, count


def spread_ids(samples: int) -> list[int]:
    """Return the evenly spread ids by which a source of that length is recognised."""
    return [(samples - 1) * turn // (_PROBES - 1) for turn in range(_PROBES)]


def fingerprint(source: Source) -> int:
    """Identify a source's contents by some evenly spread samples."""
    return zlib.crc32(b"".join(map(source._probe, spread_ids(len(source)))))


def as_parts(source: Source) -> list[Part]:
    """Return what stands for a source among the parts of another."""
    return source._listed_parts() or [
        Part(repr(source), combined([len(source), source._checksum()]), is_file=False)
    ]
