"""Reads chosen samples of a source, for `subset` and `split`."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.orders.per_sample import as_array, checksum
from ladle.orders.permutation import permute
from ladle.sources.adapt import as_reader
from ladle.sources.block_store import BlockRead
from ladle.sources.combine import attributes
from ladle.sources.memory.named_columns import TableSource
from ladle.sources.memory.native_gather import picker
from ladle.sources.parts import Part, combined
from ladle.sources.reader import (
    Gather,
    Location,
    Reader,
    Source,
    Wrapper,
    as_parts,
    checked_ids,
    locate,
    spread_ids,
)
from ladle.sources.schema.forms import Forms
from ladle.sources.schema.whole_column import ColumnRequest
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming


def subset(source: Any, ids_or_mask: Any) -> "Subset":
    """Return a source that holds chosen samples of another source. No sample is copied.

    For example, `adults = ladle.subset(people, people.column("age") >= 18)`.

    - `source`: any source except a `Stream` or a `Mix`.
    - `ids_or_mask`: a boolean for each sample, or a list or array of ids. Sample `i` of the result
      is `source[ids[i]]`. Ids may repeat and come in any order. Negative ids count from the end.
    """
    whole, given = as_reader(source), as_array("ids_or_mask", ids_or_mask)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise TypeError(
            f"ids_or_mask is {given.dtype}{list(given.shape)}. Give a list or an array of whole "
            "numbers, or of True and False with none missing."
        )
    if given.dtype != bool:
        ids = checked_ids(given, len(whole))
    elif len(given) == len(whole):
        ids = np.flatnonzero(given)
    else:
        raise ValueError(
            f"The mask has {len(given)} entries, and the source has {len(whole)} samples. Give "
            "True or False for each sample."
        )
    return Subset(SubsetReader(whole, ids, as_given=True), source)


class PermutedRange:
    """A slice of a permutation, computed on demand. `split` uses it for too many ids to store."""

    def __init__(self, positions: range, samples: int, key: int) -> None:
        self._positions, self._samples, self._key = positions, samples, key

    def __len__(self) -> int:
        return len(self._positions)

    def take(self, indices: Ids) -> Ids:
        return permute(indices + self._positions.start, self._samples, self._key)


class Subset(TableSource["SubsetReader"]):
    """Some samples of another source: the result of `subset`, and each part of a `split`.

    If the original source has `labels`, `targets`, `lengths`, `rates` or `path(index)`, the subset
    has them too, for its own ids. It also has the original's `classes`, `class_to_idx` and `rate`.
    """

    _whole: Any = None

    def __init__(self, reader: "SubsetReader", whole: Any = None) -> None:
        """`whole` is the source as the user gave it."""
        super().__init__(reader)
        self._whole = attributes.owner(whole, reader.whole)

    @property
    def ids(self) -> Ids:
        """The id that each sample has in the original source, as a new array."""
        return self._reader.ids

    def locate(self, ids: Any, **options: Any) -> Any:
        """Return where some samples are stored, as the original source's `locate` would.

        The result is `(files, rows)` for a reader of files, and `(series, time, row)` for
        `Windows`.

        - `ids`: one id of this subset, or an array of them, such as `batch.ids`.
        - `options`: passed on to the original source's `locate`, such as `point` for `Windows`.
        """
        if isinstance(self._whole, Source) and hasattr(self._whole, "locate"):
            return self._whole.locate(self._in_whole(ids), **options)
        if options:
            raise TypeError(f"locate got {min(options)}=, which only a subset of Windows takes.")
        return locate(self._reader, ids)

    def __getattr__(self, name: str) -> Any:
        if name in attributes.NAMES and self._whole is not None:
            return attributes.kept(self._whole, name, self._in_whole, len(self))
        return object.__getattribute__(self, name)  # raises the usual AttributeError

    def _in_whole(self, ids: Any) -> Ids:
        own = checked_ids(ids, len(self))
        return self._reader.whole_ids(own.ravel()).reshape(own.shape)


class SubsetReader(Wrapper):
    """The reader behind `Subset`. It maps its own ids to those of the whole source."""

    _as_given = False  # for a part of a split that an earlier release pickled

    def __init__(self, whole: Reader, ids: Ids | PermutedRange, *, as_given: bool = False) -> None:
        """`as_given` is set for a user's own ids. They keep their order, and states check them all.

        Otherwise the ids are sorted if the whole has blocks. Without that, even an unshuffled pass
        would jump from block to block.
        """
        self.children, self._ids, self._as_given = [whole], ids, as_given
        blocks = whole.traits.blocks
        if blocks and not as_given:
            places, order = np.sort(self._places()), whole.stored_order()
            self._ids = places if order is None else order[places]
        self.traits = Traits.around([whole.traits], whole.traits.layout, self._own(blocks))

    @property
    def whole(self) -> Reader:
        return self.children[0]

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def ids(self) -> Ids:
        """The id in the whole source of each sample of this part, as a new array."""
        return self._ids.take(np.arange(len(self), dtype=np.int64))

    def read(self, index: int) -> Any:
        return self.whole.read(self.in_whole([index])[0])

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return self.whole.read_many(self.in_whole(ids))

    def gatherer(self) -> Gather:
        gather, in_whole = self.whole.gatherer(), self._translator()
        return lambda ids: gather(in_whole(ids))

    def expect(self, upcoming: Upcoming) -> Reply:
        return self.whole.expect(upcoming._replace(ids=self._translator()(upcoming.ids)))

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return self.whole.block_reads(self._ids.take(ids))

    def _translator(self) -> Gather:
        """Return a function from this part's ids to those of the whole."""
        # Shuffled lookups miss the processor's cache, and the kernel prefetches them.
        stored = isinstance(self._ids, np.ndarray) and picker(self._ids, ())
        return stored or self._ids.take

    def stored_blocks(self) -> Blocks | None:
        # A part of a split reports only blocks that must be decoded whole. This decides ids.
        return self._own(self.whole.stored_blocks()) if self._as_given else self.traits.blocks

    def stored_order(self) -> Ids | None:
        if not self._as_given or self.whole.stored_blocks() is None:
            return None
        places = self._places()
        return None if (places[1:] >= places[:-1]).all() else places.argsort(kind="stable")

    def _places(self) -> Ids:
        """Return the place of each sample in the stored order of the whole."""
        if (order := self.whole.stored_order()) is None:
            return self.ids
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return places[self.ids]

    def _own(self, blocks: Blocks | None) -> Blocks | None:
        """Return the blocks of the whole, each with only the chosen samples."""
        if blocks is None:
            return None
        places = np.sort(self._places(), kind="stable")
        return blocks._replace(starts=places.searchsorted(blocks.starts).astype(np.int64))

    def segments(self) -> Ids:
        """Keep the whole's boundaries between series, if the user's ids are in rising order."""
        if not self._as_given or not len(ids := self.ids) or (ids[1:] < ids[:-1]).any():
            return super().segments()
        return np.unique(ids.searchsorted(self.whole.segments()))

    def locate(self, ids: Ids) -> Location | None:
        return self.whole.locate(self._ids.take(ids))

    def shown_columns(self) -> dict[Any, str] | None:
        return self.whole.shown_columns()

    def column(self, request: ColumnRequest, ids: Ids) -> NDArray[Any]:
        return self.whole.column(request, self._ids.take(ids))

    def forms(self) -> Forms:
        return self.whole.forms()

    def cache_identity(self) -> list[Any]:
        return [self.whole, self._ids]

    def probe(self, index: int) -> bytes:
        return self.whole.probe(self.in_whole([index])[0])

    def listed_parts(self) -> list[Part]:
        if self._as_given:
            return [*as_parts(self.whole), Part("the subset's ids", self._choice, is_file=False)]
        of_whole = self.whole.listed_parts()
        choice = combined([len(self), *self.in_whole(spread_ids(len(self)))])
        return of_whole and [*of_whole, Part("the samples that split chose", choice, is_file=False)]

    @cached_property
    def _choice(self) -> int:
        return checksum(self.ids)

    def checksum(self) -> int:
        return combined([self.whole.checksum(), *self.in_whole(spread_ids(len(self)))])

    def whole_ids(self, ids: Ids) -> Ids:
        return self._ids.take(ids)

    def in_whole(self, ids: list[int]) -> list[int]:
        found: list[int] = self._ids.take(np.array(ids, np.int64)).tolist()
        return found

    def __repr__(self) -> str:
        return f"<{len(self)} samples of {self.whole!r}>"
