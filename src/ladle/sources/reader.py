"""Defines `Reader`, the interface through which every source except a stream is read."""

import copy
import operator
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from ladle._keys import Ids
from ladle.orders.basic import Shuffle
from ladle.orders.blocks import Blocks, BlockShuffle
from ladle.orders.protocol import Order, PassInfo
from ladle.sources.parts import Part, combined
from ladle.sources.schema.forms import Forms
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ladle.sources.block_store import BlockRead, BlockStore
    from ladle.sources.schema.whole_column import ColumnRequest

Gather = Callable[[Ids], Any]

_PROBES = 16


class Location(NamedTuple):
    """The result of `locate`: a named tuple that says where samples are stored.

    Each field is a single value for one id, and an array for an array of ids.

    Attributes:

    - `files`: the path or URL of each sample's file.
    - `rows`: each sample's row in its file, counted from 0.
    """

    files: Any
    rows: Any


class Reader(ABC):
    """Reads samples by id, for the engines and their workers.

    Users never hold one: `as_reader` makes it from what they pass. A subclass needs `__len__`,
    `read`, `cache_identity` and `probe`. The other methods have defaults, and most are for speed.
    Several threads may use one reader at the same time, unless `open` gives each its own.

    Attributes:
        traits: which fast paths it has, and how its samples are stored.
        stored_name: its name in the key of a disk cache, if that is not its class's.
    """

    traits = Traits()
    stored_name: str | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Any:
        """Return one sample. It may share memory with the source."""

    def read_function(self) -> Callable[[int], Any]:
        """Return the quickest equivalent of `read`."""
        return self.read

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return [self.read(index) for index in ids]

    def gatherer(self) -> Gather:
        """Return a gather: a function from ids to a batch, with no Python work per sample.

        The batch is in new memory. Call this only if `traits.layout` is set.
        """
        raise NotImplementedError

    def range_gatherer(self) -> Callable[[range], Any] | None:
        """Return a quicker gather for a range of consecutive ids, if there is one."""
        return None

    def expect(self, upcoming: Upcoming) -> Reply:
        """Take a hint of the ids that will be read next, so that they can be prefetched.

        It is called on the training thread, and must never change what a read returns.
        """
        return Reply.ENOUGH

    def merged(self, parts: Sequence["Reader"]) -> "Reader | None":
        """Return one reader that reads all of `parts`, or None. This reader is `parts[0]`.

        With a merged reader, `Concat` need not divide each batch among its parts. It still uses
        the separate parts for cache keys and saved states.
        """
        return None

    def open(self, worker: int, closing: ExitStack) -> "Reader":
        """Return the reader that one worker is to use, and put its clean-up on `closing`."""
        return self

    def shuffle_order(self) -> Order:
        """Return the order that `shuffle=True` stands for."""
        blocks = self.traits.blocks
        if not blocks or blocks.windows <= 1:
            return Shuffle()
        order = self.stored_order()
        return BlockShuffle(blocks) if order is None else SubsetShuffle(blocks, order)

    def stored_blocks(self) -> Blocks | None:
        """Return the blocks that `Stripes` divides, even if the files are read sample by sample.

        Local files report blocks too, so that a local copy of remote files gives the same ids.
        """
        return self.traits.blocks

    def stored_order(self) -> Ids | None:
        """Return the ids in the order in which they are stored, or None if that is 0, 1, 2, ...

        Only a `subset` of unsorted ids has another order. Block starts are then indices into this
        array, so an order that goes block by block must map its results through the array.
        """
        return None

    def mixed_parts(self) -> Sequence["Reader"]:
        """Return the sources of a mix, each of which has its own order. By default, `[self]`."""
        return [self]

    def block_stores(self) -> Iterable["BlockStore"]:
        """Return this reader's caches of decoded blocks, in an order that survives pickling."""
        return ()

    def block_reads(self, ids: Ids) -> Iterable["BlockRead"]:
        """Return the rows that a read of `ids` would take from each of `block_stores()`."""
        return ()

    def segments(self) -> Ids:
        """Return the first id of each unbroken series, and then the number of samples."""
        return np.array([0, len(self)], np.int64)

    def leaves(self) -> Iterator["Reader"]:
        """Yield the innermost readers. One that wraps nothing yields itself."""
        yield self

    def locate(self, ids: Ids) -> Location | None:
        """Return the file and the row of each id, or None if the samples are not all in files."""
        return None

    def shown_columns(self) -> dict[Any, str] | None:
        """Return the type of each named column of the samples, as text. None if not a table."""
        return None

    def column(self, request: "ColumnRequest", ids: Ids) -> "NDArray[Any]":
        """Return a named column for some ids, or raise `MissingColumn`. Callers use `column_of`."""
        from ladle.sources.schema.whole_column import MissingColumn

        raise MissingColumn(
            f"{self!r:.200} has no named columns, so {request.name!r} names none. Use an array "
            "with a value for each sample instead."
        )

    def forms(self) -> Forms:
        """Return the form (array, list, ...) of each column in a batch. None if not a table."""
        return None

    def pads_by_column(self) -> bool:
        """Tell whether `Pad` can pad gathered columns directly, without going row by row."""
        return False

    def keeping_offsets(self) -> "Reader":
        """Return a reader that gathers each ragged column as a `Ragged`, for `Pad`."""
        return self

    def undecoded(self) -> "Reader":
        """Return a reader that gives each whole image as an `EncodedImage`, for `RandomCrop`."""
        return self

    @abstractmethod
    def cache_identity(self) -> list[Any]:
        """Return the values that determine the samples. Disk caches are named after them.

        They must stay the same in every release.
        """

    @abstractmethod
    def probe(self, index: int) -> bytes:
        """Return a few bytes that identify a sample, without running a user's code.

        They go into saved states, so they must stay the same in every release. A reader of files
        may read its files here, because it is probed only when a state is loaded.
        """

    def listed_parts(self) -> list[Part]:
        """Return the files or joined sources that make up this reader, or [] if it has neither.

        This must read no file, because a state can be saved even when the files are gone.
        """
        return []

    def checksum(self) -> int:
        """Return this reader's checksum as a part of another, if it lists no parts itself."""
        return fingerprint(self)


class SubsetShuffle(BlockShuffle):
    """Shuffles the blocks of a reader that has a `stored_order`. States store this class name."""

    def __init__(self, blocks: Blocks, stored_order: Ids) -> None:
        super().__init__(blocks)
        self._stored_order = stored_order

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        return self._stored_order.take(super().ids(positions, this_pass))


class Wrapper(Reader):
    """The base of readers that wrap others: `Columns`, `ConcatReader` and `SubsetReader`."""

    children: list[Reader]

    def open(self, worker: int, closing: ExitStack) -> Self:
        return self._around([child.open(worker, closing) for child in self.children])

    def leaves(self) -> Iterator[Reader]:
        for child in self.children:
            yield from child.leaves()

    def block_stores(self) -> Iterable["BlockStore"]:
        return [store for child in self.children for store in child.block_stores()]

    def pads_by_column(self) -> bool:
        return all(child.pads_by_column() for child in self.children)

    def keeping_offsets(self) -> Self:
        return self._around([child.keeping_offsets() for child in self.children])

    def undecoded(self) -> Self:
        return self._around([child.undecoded() for child in self.children])

    def _around(self, children: list[Reader]) -> Self:
        wrapper = copy.copy(self)
        wrapper.children = children
        return wrapper


R = TypeVar("R", bound=Reader, covariant=True)


class Source(Generic[R]):
    """The base of the public sources, such as `Parquet` and `Concat`.

    It hides its `Reader` from users. Ladle's own code gets the reader with `reader_of`.
    """

    def __init__(self, reader: R) -> None:
        self._reader, reader.stored_name = reader, type(self).__name__

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> Any:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"Index {position} is outside a source of {len(self)} samples.")
        return self._reader.read(position % len(self))

    def __repr__(self) -> str:
        return repr(self._reader)


def reader_of(source: Source[R]) -> R:
    return source._reader  # noqa: SLF001


def checked_ids(ids: Any, samples: int) -> Ids:
    """Return a user's ids as a new array of their shape. A negative one counts from the end."""
    wanted = np.asarray(ids)
    if wanted.dtype.kind not in "iu" and wanted.size:
        raise TypeError(f"ids holds {wanted.dtype}. Give an int, or an array such as batch.ids.")
    if (outside := wanted[(wanted < -samples) | (wanted >= samples)]).size:
        raise IndexError(f"Index {outside[0]} is outside a source of {samples} samples.")
    own = wanted.astype(np.int64, order="C")
    own[own < 0] += samples
    return own


def locate(reader: Reader, ids: Any) -> Location:
    """Implement the `locate` method of public sources. The result has the shape of `ids`."""
    wanted = checked_ids(ids, len(reader))
    if (found := reader.locate(wanted.ravel())) is None:
        raise TypeError(
            f"The samples of {reader!r:.200} are not all read from files by Ladle, so they have "
            "no file and row. Use locate on a source such as ladle.Parquet."
        )
    if wanted.ndim == 0:
        return Location(found.files[0], int(found.rows[0]))
    return Location(*(own.reshape(wanted.shape) for own in found))


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def spread_ids(samples: int) -> list[int]:
    """Return the evenly spread ids by which a source of that length is recognised."""
    return [(samples - 1) * turn // (_PROBES - 1) for turn in range(_PROBES)]


def fingerprint(source: Reader) -> int:
    """Identify a source's contents by some evenly spread samples."""
    return zlib.crc32(b"".join(map(source.probe, spread_ids(len(source)))))


def as_parts(source: Reader) -> list[Part]:
    """Return the parts that a source lists, or else one part for the whole of it."""
    return source.listed_parts() or [
        Part(repr(source), combined([len(source), source.checksum()]), is_file=False)
    ]
