"""Defines the hint by which an engine tells a reader which ids it is going to ask for."""

from enum import IntEnum
from typing import NamedTuple

from ladle._keys import Ids


class Upcoming(NamedTuple):
    """A hint: the next batches that this rank expects to read, in order. It may be wrong.

    `fetch/engines/hints.py` passes it to `Reader.expect`, on the training thread.

    Attributes:
        ids: the ids of all the batches, concatenated. Treat the array as read-only.
        ends: where in `ids` each batch ends.
        anew: whether this hint replaces all earlier hints. Otherwise it continues them.
        sender: identifies the loader. Several loaders may read one source, and each sends hints.
    """

    ids: Ids
    ends: Ids
    anew: bool
    sender: object


class Reply(IntEnum):
    """A reader's answer to a hint. A wrapper gives the highest reply of its children."""

    ENOUGH = 0  # send no more hints, since the reader has nothing to gain
    MORE = 1
    AGAIN = 2  # start again with `anew`, since another loader's hints have replaced these
