"""The interface of a plain order, which a user's own order implements."""

from typing import Protocol

from ladle._keys import ORDER, Ids, derive


class PassInfo:
    """The facts about a pass that a loader gives to an order's `ids` and `length` methods.

    An order must depend only on these and on its own arguments.

    Attributes:

    - `samples`: the length of the source.
    - `seed`: the loader's seed.
    - `index`: the number of the pass, from 0.
    - `key`: a 64-bit hash of `seed` and `index`. Use it to seed this pass's randomness.
    """

    # Facts arrive in one object, so that one can be added without breaking any order.
    __slots__ = ("index", "key", "samples", "seed")

    def __init__(self, samples: int, seed: int, index: int) -> None:
        self.samples = samples
        self.seed = seed
        self.index = index
        self.key = derive(seed, ORDER, index)

    def __repr__(self) -> str:
        return f"PassInfo(samples={self.samples}, seed={self.seed}, index={self.index})"


class Order(Protocol):
    """A pure function from the positions of a pass to sample ids.

    A pass has one position for each sample, unless the order also defines
    `length(this_pass) -> int`. The length may differ from pass to pass, and ids may repeat.
    """

    def ids(self, positions: Ids, this_pass: PassInfo, /) -> Ids: ...
