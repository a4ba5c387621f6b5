"""Defines `TokenFiles`, the source for documents that another program has tokenised."""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._checks import whole
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.blocks.extents import BLOCK
from ladle.sources.formats.file_reader import FileSource
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import Tabular
from ladle.sources.formats.tokens import indexing
from ladle.sources.formats.tokens.finding import find_pairs
from ladle.sources.formats.tokens.stored import StoredArray
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.parts import combined
from ladle.sources.reader import Gather
from ladle.sources.schema.arrow_forms import form_of_type
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.schema.forms import Forms
from ladle.sources.schema.ragged import Ragged

_COLUMN = "tokens"


class UnknownTokens(ValueError):
    """A file has no header and no .idx file, and the user gave no `dtype`."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.file = file

    def __str__(self) -> str:
        return (
            f"{self.file.path} has no header and no .idx file, so the type of its tokens is "
            "unknown. Give it, as in dtype='uint16'."
        )


class TokenFiles(FileSource["TokenFilesReader"]):
    """A source of documents stored as tokens: a .bin or .npy file, or Megatron's .bin and .idx.

    A sample is the array of one document's tokens. Pass the source to `Pack` to get rows of one
    length. Megatron's .idx file lists the documents. In an .npy file with two axes, each row is a
    document. In a flat file, each document ends with `eos`.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `dtype`: the type of the tokens, such as `"uint16"`, for files with no header or .idx file.
    - `eos`: the token that ends each document in a flat file. Without it, a file is one document.
    - `shuffle_window`: how many bytes of tokens `shuffle=True` mixes at a time.
    - `storage_options`: options for fsspec, such as credentials.
    - `index_dir`: a folder or URL in which to look for indexes first, and to store new ones.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        dtype: Any = None,
        eos: int | None = None,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(TokenFilesReader(paths, dtype, eos, shuffle_window, storage))

    @property
    def lengths(self) -> Ids:
        """The number of tokens in each document, as a new array."""
        return self._reader.lengths


class TokenFilesReader(Tabular):
    """The reader behind `TokenFiles`: a table of one column, whose samples are arrays, not dicts.

    Attributes:
        arrays: the tokens of each file.
        bounds: the token offset of each document across all files, followed by the total.
    """

    def __init__(
        self, paths: Paths, dtype: Any, eos: int | None, window: int | str, storage: Storage
    ) -> None:
        given = None if dtype is None else _checked(dtype)
        self._eos = None if eos is None else whole("eos", eos, 0)
        self._storage = storage
        pairs = find_pairs(storage, paths)
        files, listings = [file for file, _ in pairs], [own for _, own in pairs if own]
        headers = storage.indexes(files, indexing.HEADER, indexing.header, scans=False)
        found = listings and storage.indexes(
            listings, indexing.MEGATRON, indexing.megatron, scans=False
        )
        by_listing: dict[File | None, Index] = dict(zip(listings, found or (), strict=True))
        self.arrays: list[StoredArray] = []
        ends: list[Ids | None] = []
        for (file, listing), head in zip(pairs, headers, strict=True):
            self.arrays.append(_array(file, head.facts, by_listing.get(listing), given))
            ends.append(_listed_ends(self.arrays[-1], head.facts["width"], by_listing.get(listing)))
        self._lay_out(self._with_flat_files(ends))
        self._file_checksums = [
            combined(
                [head.facts["checksum"], zlib.crc32(self.lengths_in(number).astype("<i8").data)]
            )
            for number, head in enumerate(headers)
        ]
        self._dtype = np.result_type(*{array.dtype for array in self.arrays})
        cuts = np.union1d(self._firsts, self._stretch_starts())
        nbytes = (np.diff(self.bounds[cuts]) * self._dtype.itemsize).clip(1)
        widths = {head.facts["width"] for head in headers}
        column = ColumnType(
            self._dtype, tuple(widths) if len(widths) == 1 and 0 not in widths else "ragged"
        )
        self._owners = self._firsts.searchsorted(cuts[:-1], "right") - 1
        blocks = blocks_of(np.diff(cuts), nbytes, window)
        super().__init__(files, {_COLUMN: column}, blocks, self._owners)
        self.traits = self.traits._replace(layout=column)

    def _with_flat_files(self, ends: list[Ids | None]) -> list[Ids]:
        """Fill in the ends of the documents in the files that list none."""
        flat = [array for array, own in zip(self.arrays, ends, strict=True) if own is None]
        found = {} if self._eos is None else self._after_each(self._eos, flat)
        if found and not any(map(len, found.values())) and any(array.size for array in flat):
            warn(
                f"The token {self._eos} is nowhere in {flat[0].file.path}, so each file is one "
                "document. Check `eos` and `dtype`."
            )
        filled = []
        for array, own in zip(self.arrays, ends, strict=True):
            if own is None:
                own = found.get(array.file, np.empty(0, np.int64))
                own = own if own[-1:].sum() == array.size else np.append(own, array.size)
            filled.append(own)
        return filled

    def _lay_out(self, ends: list[Ids]) -> None:
        self._firsts = np.cumsum([0, *map(len, ends)])
        self._offsets = np.cumsum([0, *(array.size for array in self.arrays)])
        self.bounds: Ids = np.zeros(self._firsts[-1] + 1, np.int64)
        for number, (first, last) in enumerate(pairwise(self._firsts.tolist())):
            np.add(ends[number], self._offsets[number], out=self.bounds[first + 1 : last + 1])

    def _stretch_starts(self) -> Ids:
        """Return the documents at which to start blocks, so that each has about `BLOCK` bytes."""
        places = np.arange(0, self.bounds[-1], BLOCK // self._dtype.itemsize)
        return self.bounds.searchsorted(places)

    def _after_each(self, eos: int, arrays: Sequence[StoredArray]) -> dict[File, Ids]:
        """Return the offset after each `eos` in some files. Each scan is stored as an index."""
        found: dict[File, Ids] = {}
        for dtype in dict.fromkeys(array.dtype for array in arrays):
            own = {array.file: array for array in arrays if array.dtype == dtype}
            if eos > np.iinfo(dtype).max:
                raise ValueError(
                    f"eos is {eos}, and the tokens of {next(iter(own)).path} are {dtype}, which "
                    "cannot hold it. Check `eos` and `dtype`."
                )
            build = partial(indexing.ends, own, eos)
            indexes = self._storage.indexes(list(own), indexing.ENDS, build, [dtype.str, eos])
            found |= {file: index.arrays["ends"] for file, index in zip(own, indexes, strict=True)}
        return found

    @property
    def lengths(self) -> Ids:
        return np.diff(self.bounds)

    def lengths_in(self, number: int) -> Ids:
        """Return the lengths of the documents of one file."""
        return np.diff(self.bounds[self._firsts[number] : self._firsts[number + 1] + 1])

    def ending_in(self, eos: int) -> list[NDArray[np.bool_]]:
        """Tell, for each document of each file, whether `eos` is its last token."""
        can_hold = [array for array in self.arrays if eos <= np.iinfo(array.dtype).max]
        found, flags = self._after_each(eos, can_hold), []
        for number, array in enumerate(self.arrays):
            lengths, places = self.lengths_in(number), found.get(array.file, ())
            ends = np.cumsum(lengths)
            nearest = np.append(places, -1)[np.searchsorted(places, ends)]
            flags.append((nearest == ends) & (lengths > 0))
        return flags

    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        first, last = self.blocks.starts[number : number + 2].tolist()
        owner = int(self._owners[number])
        bounds = self.bounds[first : last + 1] - self._offsets[owner]
        values = self.arrays[owner].read(int(bounds[0]), int(bounds[-1]))
        if self.column_types[_COLUMN].is_fixed:
            return [values.reshape(last - first, -1)]
        missing = np.zeros(last - first, bool)
        return [Ragged.of(values.astype(self._dtype, copy=False), np.diff(bounds), missing)]

    def _mark(self, number: int) -> bytes:
        return b"%d" % self.bounds[self.blocks.starts[number + 1]]

    def can_merge(self) -> bool:
        return False

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return list(self.gatherer()(np.array(ids, np.int64)))

    def gatherer(self) -> Gather:
        return lambda ids: self._gather(ids)[_COLUMN]

    def forms(self) -> Forms:
        return form_of_type(self.column_types[_COLUMN])

    def named(self, sample: Any) -> dict[str, Any]:
        return {_COLUMN: sample}

    def cache_identity(self) -> list[Any]:
        return [*super().cache_identity(), self._file_checksums]

    def __repr__(self) -> str:
        return f"TokenFiles({len(self):,} documents, {int(self.bounds[-1]):,} tokens)"


def _checked(dtype: Any) -> np.dtype[Any]:
    checked: np.dtype[Any] = np.dtype(dtype)
    if checked.kind not in "iu" or not checked.isnative:
        raise ValueError(f"dtype is {dtype!r}. Use a type of whole number, such as 'uint16'.")
    return checked


def _array(
    file: File, facts: Mapping[str, Any], listing: Index | None, given: np.dtype[Any] | None
) -> StoredArray:
    said = facts["dtype"] if listing is None else listing.facts["dtype"]
    if said is None and given is None:
        raise UnknownTokens(file)
    dtype: np.dtype[Any] = np.dtype(said or given)
    if given is not None and given != dtype:
        raise ValueError(f"dtype is {given}, and {file.path} holds {dtype}. Leave `dtype` out.")
    offset = facts["offset"] if listing is None else 0
    size, rest = divmod(file.size - offset, dtype.itemsize)
    if rest:
        raise file.damage(
            file.size - rest,
            f"the file ends within a token of type {dtype}. Check `dtype`, or copy the file again.",
        )
    # NumPy would join uint64 and any signed type into floats.
    return StoredArray(file, offset, np.dtype(np.int64) if dtype == np.uint64 else dtype, size)


def _listed_ends(array: StoredArray, width: int, listing: Index | None) -> Ids | None:
    """Return where a file's documents end, or None if it is flat."""
    if listing is None:
        return np.arange(width, array.size + 1, width) if width else None
    ends = listing.arrays["ends"]
    if (promised := int(ends[-1:].sum())) != array.size:
        raise array.file.damage(
            array.file.size,
            f"the .idx file lists {promised:,} tokens, and there are {array.size:,}. Copy both "
            "files again.",
        )
    return ends
