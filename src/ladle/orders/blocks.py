"""A shuffle for samples that can only be decoded a block at a time."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids, derive
from ladle._native import kernel
from ladle.orders.permutation import permute, shuffled
from ladle.orders.protocol import PassInfo

# Tags that derive separate keys from a pass's key. They decide ids, so never change them.
_BLOCKS, _WINDOW, _LOOSE = 1, 2, 3
_MOST_CELLS = 2**17
# For fewer places than this, one call of a binary search is the quickest.
_MANY_PLACES = 512


class Blocks(NamedTuple):
    """The block layout of a source. It decides ids, so it must depend on the files alone.

    Attributes:
        starts: the first id of each block, and then the number of samples.
        nbytes: the size of each block once decoded. 0 marks *loose* samples, which can be read
            one by one at no extra cost.
        window: the shuffle window: how many bytes of blocks have their samples shuffled together.
    """

    starts: Ids
    nbytes: Ids
    window: int

    @property
    def windows(self) -> int:
        """The number of windows that a pass needs."""
        return -(-int(self.nbytes[np.diff(self.starts) > 0].sum()) // self.window)


class Stretches:
    """Runs of given lengths, laid end to end. It finds the run (part, file or block) of an id.

    A *place* is an offset from the start of the first run.

    Attributes:
        starts, ends: the bounds of each run. A run may be empty.
        total: the sum of the lengths.
    """

    def __init__(self, lengths: Ids | Sequence[int]) -> None:
        self._lengths = np.asarray(lengths, np.int64)
        self.ends = np.cumsum(self._lengths)
        self.starts = self.ends - self._lengths
        self.total = int(self._lengths.sum())
        self._bits = int(self._lengths.min(initial=self.total)).bit_length() - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Stretches, (self._lengths,)

    @cached_property
    def _cells(self) -> Ids | None:
        # A lookup table, because a binary search for shuffled places mispredicts every branch. No
        # cell is longer than the shortest run. So a place is in the run where its cell starts, or
        # else in the next run.
        if self._bits < 0 or self.total >> self._bits >= _MOST_CELLS:
            return None
        starts = np.arange(0, self.total, 1 << self._bits)
        return self.ends.searchsorted(starts, "right").astype(np.int64)

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *self.ends.tolist()]

    def locate(self, place: int) -> tuple[int, int]:
        """Return the number of the run that holds a place, and the place's offset in that run."""
        number = bisect_right(self._bounds, place) - 1
        return number, place - self._bounds[number]

    def find(self, places: Ids) -> Ids:
        """Return the number of the run that each place is in."""
        if places.size < _MANY_PLACES or self._cells is None:
            return self.ends.searchsorted(places, "right")
        numbers = self._cells.take(places >> self._bits)
        numbers += places >= self.ends.take(numbers)
        return numbers

    def divide(self, places: Ids) -> list[tuple[int, Ids, Ids]]:
        """Group `places` by run. Return each run's number, indices into `places`, and offsets."""
        if not len(places):
            return []
        numbers = self.find(places)
        # NumPy sorts numbers of 16 bits in linear time.
        rows = (numbers.astype(np.uint16) if len(self.ends) <= 2**16 else numbers).argsort(
            kind="stable"
        )
        numbers = numbers.take(rows)
        own = places.take(rows) - self.starts.take(numbers)
        cuts = [0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist(), len(places)]
        return [(int(numbers[low]), rows[low:high], own[low:high]) for low, high in pairwise(cuts)]

    def shifted(self, places: Ids, shifts: Ids) -> Ids:
        """Return each place plus the shift of its run."""
        if kernel is None or self._cells is None:
            return places + shifts.take(self.find(places))
        moved = places.astype(np.int64, order="C")
        kernel.shift(moved, self._cells, self._bits, self.ends, shifts)
        return moved


class Numbering:
    """Maps places to ids, where each run of places has consecutive ids from its own first id."""

    def __init__(self, firsts: Ids, lengths: Ids) -> None:
        self._runs = Stretches(lengths[lengths > 0])
        self._shifts = firsts[lengths > 0] - self._runs.starts

    def at(self, places: Ids) -> Ids:
        return self._runs.shifted(places, self._shifts)


class BlockShuffle:
    """Shuffles the blocks, cuts them into windows, and shuffles the samples of each window.

    A window exceeds its bytes by less than one block. Loose samples are spread over all windows.
    """

    def __init__(self, blocks: Blocks) -> None:
        firsts, lengths = blocks.starts[:-1], np.diff(blocks.starts)
        held, loose = (lengths > 0) & (blocks.nbytes > 0), blocks.nbytes == 0
        self._firsts, self._lengths, self._nbytes = firsts[held], lengths[held], blocks.nbytes[held]
        self._loose = Numbering(firsts[loose], lengths[loose])
        self._loose_count = int(lengths[loose].sum())
        # Equal windows, so that the last is not a poorly mixed remnant.
        self._window = -(-int(self._nbytes.sum()) // blocks.windows)
        self._arranged: tuple[int, Numbering, list[int]] | None = None

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        key, samples, arranged = this_pass.key, this_pass.samples, self._arranged
        if arranged is None or arranged[0] != key:
            arranged = self._arranged = (key, *self._arrange(key, samples))
        _, runs, bounds = arranged
        places = np.empty(len(positions), np.int64)
        first, last = (bisect_right(bounds, end) - 1 for end in (positions.min(), positions.max()))
        for window in range(first, last + 1):
            start, stop = bounds[window : window + 2]
            rows = np.s_[:] if first == last else (positions >= start) & (positions < stop)
            if len(own := positions[rows] - start):
                places[rows] = permute(own, stop - start, derive(key, _WINDOW, window)) + start
        ids = runs.at(places)
        if self._loose_count:
            rows = ids >= samples
            mixed = permute(ids[rows] - samples, self._loose_count, derive(key, _LOOSE))
            ids[rows] = self._loose.at(mixed)
        return ids

    def _arrange(self, key: int, samples: int) -> tuple[Numbering, list[int]]:
        """Return the samples of a pass before they are mixed, and the bounds of its windows.

        Each window ends in its share of the loose samples, numbered from `samples` on.
        """
        count = len(self._firsts)
        turn = shuffled(count, derive(key, _BLOCKS))
        firsts, lengths, nbytes = self._firsts[turn], self._lengths[turn], self._nbytes[turn]
        windows = (np.cumsum(nbytes) - nbytes) // self._window
        cuts = np.append(np.flatnonzero(np.diff(windows)) + 1, count)
        held = [0, *np.cumsum(lengths)[cuts - 1].tolist()]
        loose = np.array([self._loose_count * rows // held[-1] for rows in held], np.int64)
        runs = Numbering(
            np.insert(firsts, cuts, samples + loose[:-1]), np.insert(lengths, cuts, np.diff(loose))
        )
        return runs, (loose + held).tolist()

    def __repr__(self) -> str:
        return f"BlockShuffle({len(self._firsts)} blocks)"
