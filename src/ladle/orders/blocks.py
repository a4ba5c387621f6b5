"""A shuffle for samples that can only be decoded a block at a time."""

from typing import NamedTuple

import numpy as np

from ladle._keys import Ids, derive
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo

# What a key of a pass is for. Saved states rely on these.
_BLOCKS, _WINDOW, _LOOSE = 1, 2, 3


class Blocks(NamedTuple):
    """How a source's samples are stored. It decides ids, so it must depend on the files alone.

    Attributes:
        starts: the first id of each block, and then the number of samples.
        nbytes: the size of each block once decoded. 0 marks *loose* samples, which can be read
            one by one at no extra cost.
        window: the bytes of blocks whose samples are mixed together.
    """

    starts: Ids
    nbytes: Ids
    window: int

    @property
    def windows(self) -> int:
        """The number of windows that a pass needs."""
        return -(-int(self.nbytes[np.diff(self.starts) > 0].sum()) // self.window)


class _Runs(NamedTuple):
    """Runs of consecutive numbers, laid end to end."""

    ends: Ids
    shifts: Ids

    @classmethod
    def of(cls, firsts: Ids, lengths: Ids) -> "_Runs":
        ends = np.cumsum(lengths)
        return cls(ends, firsts - (ends - lengths))

    def at(self, places: Ids) -> Ids:
        return places + self.shifts.take(self.ends.searchsorted(places, "right"))


class BlockShuffle:
    """Shuffles the blocks, cuts them into windows, and shuffles the samples of each window.

    A window exceeds its bytes by less than one block. Loose samples are spread over all windows.
    """

    def __init__(self, blocks: Blocks) -> None:
        firsts, lengths = blocks.starts[:-1], np.diff(blocks.starts)
        held, loose = (lengths > 0) & (blocks.nbytes > 0), blocks.nbytes == 0
        self._firsts, self._lengths, self._nbytes = firsts[held], lengths[held], blocks.nbytes[held]
        self._loose = _Runs.of(firsts[loose], lengths[loose])
        self._loose_count = int(lengths[loose].sum())
        # Equal windows, so that the last is not a poorly mixed remnant.
        self._window = -(-int(self._nbytes.sum()) // blocks.windows)
        self._arranged: tuple[int, _Runs, list[int]] | None = None

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        key, samples, arranged = this_pass.key, this_pass.samples, self._arranged
        if arranged is None or arranged[0] != key:
            arranged = self._arranged = (key, *self._arrange(key, samples))
        _, runs, bounds = arranged
        windows = np.searchsorted(bounds, positions, "right") - 1
        places = np.empty(len(positions), np.int64)
        for window in np.flatnonzero(np.bincount(windows)).tolist():
            rows, (start, stop) = windows == window, bounds[window : window + 2]
            mixed = permute(positions[rows] - start, stop - start, derive(key, _WINDOW, window))
            places[rows] = mixed + start
        ids = runs.at(places)
        if self._loose_count:
            rows = ids >= samples
            mixed = permute(ids[rows] - samples, self._loose_count, derive(key, _LOOSE))
            ids[rows] = self._loose.at(mixed)
        return ids

    def _arrange(self, key: int, samples: int) -> tuple[_Runs, list[int]]:
        """Return the samples of a pass before they are mixed, and the bounds of its windows.

        Each window ends in its share of the loose samples, numbered from `samples` on.
        """
        count = len(self._firsts)
        turn = permute(np.arange(count, dtype=np.int64), count, derive(key, _BLOCKS))
        firsts, lengths, nbytes = self._firsts[turn], self._lengths[turn], self._nbytes[turn]
        windows = (np.cumsum(nbytes) - nbytes) // self._window
        cuts = np.append(np.flatnonzero(np.diff(windows)) + 1, count)
        held = [0, *np.cumsum(lengths)[cuts - 1].tolist()]
        loose = np.array([self._loose_count * rows // held[-1] for rows in held], np.int64)
        runs = _Runs.of(
            np.insert(firsts, cuts, samples + loose[:-1]), np.insert(lengths, cuts, np.diff(loose))
        )
        return runs, (loose + held).tolist()

    def __repr__(self) -> str:
        return f"BlockShuffle({len(self._firsts)} blocks)"
