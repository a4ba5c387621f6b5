"""The hint by which an engine tells a reader which ids it is going to ask for."""

from enum import IntEnum
from typing import NamedTuple

from ladle._keys import Ids


class Upcoming(NamedTuple):
    """Some batches that this rank will read, in their order. It is a guess, and may be wrong.

    Attributes:
        ids: those of all the batches, end to end. Nobody may write to them.
        ends: where in `ids` each batch ends.
        anew: whether these replace all that were announced before. Otherwise they follow them.
        sender: stands for the loader. Several may read one source, each with its own hints.
    """

    ids: Ids
    ends: Ids
    anew: bool
    sender: object


class Reply(IntEnum):
    """What a reader wants after a hint. A wrapper gives the highest reply of its children."""

    ENOUGH = 0  # no more hints, since it has nothing to gain
    MORE = 1
    AGAIN = 2  # that they begin anew, since another loader's have replaced them
