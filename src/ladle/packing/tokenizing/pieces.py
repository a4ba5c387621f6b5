"""Divides a source of documents into pieces, each of which becomes one token file."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.formats.columnar.reader import ColumnarReader
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.io.files import File, identities
from ladle.sources.reader import Reader

# A file is cut into about `_PIECES` pieces, with a target size between these two limits. Changing
# these numbers would rename the token files, so stored ones would not be found.
_PIECES, _FEWEST_BYTES, _MOST_BYTES = 16, 2**20, 2**26
# The number of documents in a piece, for a source that has no files.
_DOCUMENTS = 2**12


class Piece(NamedTuple):
    """Consecutive documents of one reader, and of one file if it has files."""

    reader: Reader
    ids: range
    field: Any = None  # of its texts or tokens, if that is known
    file: File | None = None
    first_row: int = 0  # in the file
    nbytes: int = 0  # its share of the file
    settings: str = ""  # all else that decides what the reader makes of the file
    is_wrapped: bool = False  # whether a split or a join gives the documents other ids

    def name_of(self, index: int) -> str:
        """Return how an error message refers to one of the piece's documents."""
        if (found := self.reader.locate(np.array([index]))) is None:
            return f"Document {index}" + f" of {self.reader!r:.80}" * self.is_wrapped
        document = "A document" if self.is_wrapped else f"Document {index}"
        return f"{document} (row {found.rows[0]} of {found.files[0]})"


def leaves_of(reader: Reader) -> tuple[list[Reader], Ids | None]:
    """Unwrap subsets and `Concat`s, so that they share token files with their underlying sources.

    Return the underlying sources, and each document's index in their concatenation. The indices
    are None if all documents are used, in order.
    """
    if isinstance(reader, SubsetReader):
        leaves, ids = leaves_of(reader.whole)
        return leaves, reader.ids if ids is None else ids[reader.ids]
    if not isinstance(reader, ConcatReader):
        return [reader], None
    parts = [leaves_of(child) for child in reader.children]
    leaves = [leaf for own, _ in parts for leaf in own]
    if all(ids is None for _, ids in parts):
        return leaves, None
    chosen, first = [], 0
    for own, ids in parts:
        count = sum(map(len, own))
        chosen.append(first + (np.arange(count) if ids is None else ids))
        first += count
    return leaves, np.concatenate(chosen)


def pieces_of(reader: Reader, field: Any) -> Iterator[Piece]:
    if not isinstance(reader, FileReader):
        for start in range(0, len(reader), _DOCUMENTS):
            yield Piece(reader, range(start, min(start + _DOCUMENTS, len(reader))), field)
        return
    files, blocks = list(reader.all_files()), reader.stored_blocks()
    block_starts = np.empty(0, np.int64) if blocks is None else blocks.starts
    if isinstance(reader, ColumnarReader):
        identity, kept = reader.identity_without_where(), reader.kept_by_file()
    else:
        identity, kept = reader.cache_identity(), []
    identity = _without(identity, identities(files))
    for number, (first, stop) in enumerate(pairwise(reader.file_starts().tolist())):
        file, settings = files[number], repr([field, identity, *kept[number : number + 1]])
        low, high = block_starts.searchsorted([first + 1, stop])
        for start, end in pairwise(_cuts(file.size, stop - first, block_starts[low:high] - first)):
            share = file.size * (end - start) // (stop - first)
            ids = range(first + start, first + end)
            yield Piece(reader, ids, field, file, start, share, settings)


def content_digest(batches: Iterator[Mapping[Any, Any]]) -> str:
    """Hash the contents of documents that are not stored in files."""
    digest = hashlib.sha256()
    for batch in batches:
        for values in batch.values():
            digest.update(json.dumps(list(values), default=_plain).encode())
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if not hasattr(value, "tolist"):
        raise TypeError(
            f"A document holds a {type(value).__name__}. Use text, bytes, numbers, arrays, and "
            "lists and dicts of them."
        )
    return value.tolist()


def _cuts(nbytes: int, documents: int, block_starts: Ids) -> list[int]:
    """Return the first row of each piece of a file, and then the number of rows."""
    count = max(1, nbytes // min(max(nbytes // _PIECES, _FEWEST_BYTES), _MOST_BYTES))
    cuts = np.arange(count + 1) * documents // count
    # A cut moves on to the start of a block if one is near, so that no block is decoded twice.
    nearest = np.append(block_starts, documents)[block_starts.searchsorted(cuts)]
    cuts[1:] = np.where(nearest - cuts <= 2 * documents // count, nearest, cuts)[1:]
    distinct: list[int] = np.unique(cuts).tolist()
    return distinct


def _without(identity: Any, files: list[Any]) -> Any:
    """Remove the file list from a cache identity, so one file's name does not depend on others."""
    if not isinstance(identity, (list, tuple)):
        return identity
    return None if identity == files else [_without(part, files) for part in identity]
