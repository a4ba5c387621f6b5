"""The hint by which an engine tells a reader which ids it is going to ask for."""

from typing import NamedTuple

from ladle._keys import Ids


class Upcoming(NamedTuple):
    """Some batches that this rank will read, in their order. It is a guess, and may be wrong.

    Attributes:
        ids: those of all the batches, end to end. Nobody may write to them.
        ends: where in `ids` each batch ends.
        anew: whether these replace all that were announced before. Otherwise they follow them.
    """

    ids: Ids
    ends: Ids
    anew: bool
