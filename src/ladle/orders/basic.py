"""The orders that give each sample once a pass."""

from ladle._keys import Ids
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder


class Sequential:
    """The source's own order."""

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        return positions

    def __repr__(self) -> str:
        return "Sequential()"


class Shuffle(BuiltinOrder):
    """A new random permutation each pass, computed on demand in constant memory.

    With `reshuffle=False` every pass repeats the first.
    """

    def __init__(self, *, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        return permute(positions, this_pass.samples, self._key(this_pass))
