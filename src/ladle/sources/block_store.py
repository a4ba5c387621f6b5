"""Defines `BlockStore`, the interface between a loader and a reader's cache of decoded blocks."""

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
    """A cache of decoded blocks: the base of `WindowCache` and `RecordCache`.

    Several loaders may share one store. Its copy in a worker process normally decodes nothing: the
    training process reads each task's rows, and sends them with the task.

    Attributes:
        blocks: the reader's blocks, with the reader's own `shuffle_window`.
        remote: whether any block has to be fetched from remote storage.
        lookahead: how many rows ahead the store wants hints.
        supplied: the rows that came with the running task, if any.
    """

    lookahead = 0
    supplied: "SuppliedRows | None" = None

    def __init__(self, blocks: Blocks, *, remote: bool) -> None:
        self.blocks, self.remote = blocks, remote
        self._asked: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._window = blocks.window

    def make_room(self, loader: object, window: int) -> None:
        """Resize the store for a loader that mixes `window` bytes of blocks at a time.

        The requests of all loaders are added up, and capped at the reader's own window. The store
        grows beyond that only if a single loader asks for more.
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
    """The rows of one task, which the training process has read for a worker process."""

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
