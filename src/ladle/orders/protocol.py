"""What the plan asks of an order."""

from typing import Protocol

from ladle._assignments import Settings
from ladle._checks import flag
from ladle._keys import ORDER, Ids, derive


class PassInfo:
    """All that an order may depend on, beside its own arguments.

    Attributes:
        samples: the length of the source.
        seed: the loader's seed.
        index: the number of the pass, from 0.
        key: a 64-bit hash of `seed` and `index`, to seed this pass with.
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


class Shuffling(Settings):
    """What Ladle's own shuffling orders share."""

    def __init__(self, reshuffle: bool) -> None:
        self._reshuffle = flag("reshuffle", reshuffle)

    def _key(self, this_pass: PassInfo) -> int:
        return this_pass.key if self._reshuffle else derive(this_pass.seed, ORDER, 0)

    def _check(self, samples: int) -> None:
        """Refuse a source that the order's arguments do not fit."""

    def _options(self) -> list[str]:
        """Spell the arguments. Those of a grouped order go into its fingerprint."""
        return []

    def __repr__(self) -> str:
        options = [*self._options(), *["reshuffle=False"] * (not self._reshuffle)]
        return f"{type(self).__name__}({', '.join(options)})"


class Order(Protocol):
    """A pure function from the positions of a pass to sample ids.

    A pass has one position for each sample, unless the order also defines
    `length(this_pass) -> int`. The length may differ from pass to pass, and ids may repeat.
    """

    def ids(self, positions: Ids, this_pass: PassInfo, /) -> Ids: ...
