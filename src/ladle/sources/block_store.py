"""The contract between a loader and whatever keeps a reader's decoded blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.sources.schema.ragged import Ragged

Columns = Sequence[NDArray[Any] | Ragged]


class BlockStore(ABC):
    """Keeps decoded blocks: the base of `WindowCache` and `RecordCache`.

    Several loaders may share one. In a worker process it decodes nothing as a rule, since each task
    comes with its rows, which the same store has read in the training process.

    Attributes:
        blocks: as the reader describes them, with its own `shuffle_window`.
        remote: whether some of them have to be fetched.
        lookahead: how many rows ahead it wants hints.
        supplied: the rows that came with the running task, if any.
    """

    lookahead = 0
    supplied: "SuppliedRows | None" = None

    def __init__(self, blocks: Blocks, *, remote: bool) -> None:
        self.blocks, self.remote = blocks, remote
        self._asked: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._window = blocks.window

    def make_room(self, loader: object, window: int) -> None:
        """Be ready for a loader that mixes `window` bytes of blocks at a time.

        Loaders share the reader's own window, unless one of them needs more by itself.
        """
        self._asked[loader] = window
        asked = list(self._asked.values())
        window = max(1, *asked, min(sum(asked), self.blocks.window))
        if window != self._window:
            self._resize(window)

    @abstractmethod
    def _resize(self, window: int) -> None:
        """Set `_window`: keep that many bytes of blocks from now on, and prefetch as many."""


class BlockRead(NamedTuple):
    """The part of a read that goes through one store."""

    store: BlockStore
    ids: Ids  # as the store numbers them
    read: Callable[[Ids], Columns]  # returns rows in the form that `SuppliedRows` takes


class SuppliedRows:
    """Rows that another process has read from its blocks, for one task."""

    def __init__(self, ids: Ids, columns: Columns) -> None:
        self._turn = ids.argsort()
        self._ids = ids[self._turn]
        self._columns = [
            own for one in columns for own in (one.arrays if isinstance(one, Ragged) else [one])
        ]

    def take(self, ids: Ids) -> list[NDArray[Any]] | None:
        """Return the columns of `ids` in new memory, or None if some are not here."""
        places = self._ids.searchsorted(ids)
        if (self._ids.take(places, mode="clip") != ids).any():
            return None
        return [column[self._turn[places]] for column in self._columns]


def budget(blocks: Blocks) -> int:
    """Return a cache's size in bytes: one window, and some slack for workers that lag behind."""
    return blocks.window + blocks.window // 4 + 2 * int(blocks.nbytes.max(initial=0))


def without_traceback(error: FormatError) -> FormatError:
    """Copy an error without its traceback, which would keep buffers alive and grow."""
    return type(error)(str(error), error.path, error.offset)
