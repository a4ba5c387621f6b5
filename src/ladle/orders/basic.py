"""`Sequential` and `Shuffle`, the plain orders that give each sample once a pass."""

from ladle._keys import Ids
from ladle.orders.permutation import permute
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import BuiltinOrder


class Sequential:
    """Gives the samples in the order in which the source has them. It is the default order."""

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at some positions of a pass. A loader calls this for you.

        - `positions`: an int64 array of positions in the pass.
        - `this_pass`: the `PassInfo` of that pass.
        """
        return positions

    def __repr__(self) -> str:
        return "Sequential()"


class Shuffle(BuiltinOrder):
    """Gives each sample once a pass, in a new random permutation each time.

    The permutation is computed on demand, in constant memory, for up to `2**62` samples. It is the
    order of `shuffle=True`, except on files that are read in blocks: there `shuffle=True` shuffles
    a window of blocks at a time, and `Shuffle()` ignores the blocks.

    - `reshuffle`: with `False`, every pass repeats the first.
    """

    def __init__(self, *, reshuffle: bool = True) -> None:
        super().__init__(reshuffle)

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at some positions of a pass. A loader calls this for you.

        - `positions`: an int64 array of positions in the pass.
        - `this_pass`: the `PassInfo` of that pass.
        """
        return permute(positions, this_pass.samples, self._key(this_pass))
