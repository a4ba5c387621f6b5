"""The orders that give each sample once a pass."""

from ladle._checks import flag
from ladle._keys import Ids
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo


class Sequential:
    """The source's own order."""

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        return positions

    def __repr__(self) -> str:
        return "Sequential()"


class Shuffle:
    """A new random permutation each pass, computed on demand in constant memory.

    With `reshuffle=False` every pass repeats the first.
    """

    def __init__(self, *, reshuffle: bool = True) -> None:
        self._reshuffle = flag("reshuffle", reshuffle)

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        if not self._reshuffle:
            this_pass = PassInfo(this_pass.samples, this_pass.seed, 0)
        return permute(positions, this_pass.samples, this_pass.key)

    def __repr__(self) -> str:
        return "Shuffle()" if self._reshuffle else "Shuffle(reshuffle=False)"
