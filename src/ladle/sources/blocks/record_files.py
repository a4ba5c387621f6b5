"""Reads files in which each sample is one range of bytes, compressed or not, local or remote.

A plain local file is read sample by sample. Any other is read in blocks.
"""

import copy
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._checks import byte_count, whole
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_layout import blocks_of
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.blocks.extents import BLOCK, EXTENT, REMEDY, Extents
from ladle.sources.blocks.record_blocks import RecordBlocks
from ladle.sources.blocks.record_cache import RecordCache
from ladle.sources.io import unpacked
from ladle.sources.io.files import MOST_MAPS, File, file_parts, identities
from ladle.sources.io.indexes import Index
from ladle.sources.parts import Part
from ladle.sources.reader import cores
from ladle.sources.upcoming import Reply, Upcoming

Buffers = list[bytes | memoryview] | dict[int, memoryview]
# The offset at which a block starts, and its bytes.
_Block = tuple[int, bytes | memoryview | unpacked.Copy]

MOVED = f"this sample is not as it was when the file was indexed, or cannot be read. {REMEDY}"

_THREADS, _REQUESTS = 8, 32


def size_limit(name: str, value: Any) -> int:
    limit = whole(name, byte_count(name, value))
    if limit > 2**31:
        raise ValueError(f"{name} is {value!r}. Use 2GiB or less.")
    return limit


class RecordFiles:
    """Gives the bytes of each sample, by id, to the tar, TFRecord and JSON Lines readers.

    It is thread-safe. Samples of uncompressed local files are called *loose*, and each is read on
    its own. All other samples are read a block at a time, through a `RecordCache`.
    """

    def __init__(self, files: Sequence[File], found: Sequence[Index], window: Any) -> None:
        self.files = files
        self._compressions = [index.facts["compression"] for index in found]
        self.runs = Stretches([len(index.arrays["start"]) for index in found])
        self.firsts = np.append(0, self.runs.ends)
        self.extents = np.empty(self.runs.total, EXTENT)
        self.damage: dict[int, str] = {}
        extents = [self.extents[first:end] for first, end in pairwise(self.firsts.tolist())]
        for first, own, index in zip(self.runs.starts.tolist(), extents, found, strict=True):
            for name in ("start", "size", "mark"):
                own[name] = index.arrays[name]
            self.damage.update((first + row, problem) for row, problem in index.facts["damage"])
        stored = self._stored = RecordBlocks(files, found, extents)
        blocks = blocks_of(stored.lengths, stored.sizes, window)
        self.blocks = blocks if blocks.nbytes.any() else None
        remote = any(file.remote for file in files)
        at_once = _REQUESTS if remote else min(_THREADS, cores())
        self._cache = RecordCache[_Block](blocks, at_once, remote)
        self.lookahead = self._cache.lookahead
        self._loose = np.array(
            [not (f.remote or c) for f, c in zip(files, self._compressions, strict=True)]
        )
        self._maps = _Maps(files)
        # If one block goes to disk, all do. The cache is sized for the largest block, and smaller
        # blocks in memory could otherwise fill all that room.
        owners = stored.owners[stored.sizes > unpacked.LARGE].tolist()
        self._on_disk = any(self._compressions[number] == "zstd" for number in owners)

    def followed_by(self, others: Sequence["RecordFiles"]) -> "RecordFiles":
        """Return these files and those of `others` as one set. None of them may have blocks."""
        parts = [self, *others]
        merged: RecordFiles = copy.copy(self)
        merged.files = [file for part in parts for file in part.files]
        merged.runs = Stretches(
            np.concatenate([part.runs.ends - part.runs.starts for part in parts])
        )
        merged.extents = np.concatenate([part.extents for part in parts])
        starts = Stretches([part.runs.total for part in parts]).starts.tolist()
        merged.damage = {
            start + index: problem
            for start, part in zip(starts, parts, strict=True)
            for index, problem in part.damage.items()
        }
        merged.firsts, merged._maps = np.append(0, merged.runs.ends), _Maps(merged.files)
        merged._compressions = [None] * len(merged.files)
        merged._loose = np.ones(len(merged.files), bool)
        return merged

    def threads(self, *, decodes: bool) -> int:
        """Return how many worker threads are useful, for decompressing or for decoding samples.

        None are needed to wait for a server, since the cache prefetches on its own threads.
        """
        inflates = any(self._compressions) and self.blocks is not None and self.blocks.windows > 1
        return min(_THREADS, cores()) if decodes or inflates else 0

    def stored_blocks(self) -> Blocks | None:
        """Return the blocks that the files would have if they were all remote."""
        if not self._loose.any() or not len(self.extents):
            return self.blocks
        starts, own = self.extents["start"], self._cache.blocks
        cuts = np.flatnonzero(np.diff(starts // BLOCK)) + 1
        cuts = np.union1d(cuts[self._loose[self.runs.find(cuts)]], own.starts)
        lasts = cuts[1:] - 1
        sizes = starts[lasts] + self.extents["size"][lasts] - starts[cuts[:-1]]
        return Blocks(cuts, sizes.clip(1), own.window)

    def stored_bytes(self) -> Ids:
        return self._stored.stored_bytes()

    def expect(self, upcoming: Upcoming) -> Reply:
        if self._loose.any():
            held = ~self._loose[self.runs.find(upcoming.ids)]
            ends = np.flatnonzero(held).searchsorted(upcoming.ends)
            upcoming = upcoming._replace(ids=upcoming.ids[held], ends=ends)
        return self._cache.expect(upcoming)

    def block_stores(self) -> list[BlockStore]:
        return [] if self.blocks is None else [self._cache]

    def block_reads(self, ids: Ids) -> list[BlockRead]:
        held = ids[~self._loose[self.runs.find(ids)]]
        return [BlockRead(self._cache, held, self._as_column)] if len(held) else []

    def _as_column(self, ids: Ids) -> list[NDArray[Any]]:
        return [np.fromiter(self.read(ids), object, len(ids))]

    def read(self, ids: Ids) -> list[bytes]:
        """Return each sample's bytes. They may be too short if a file does not match its index."""
        extents, owners = self.extents.take(ids), self.runs.find(ids)
        # Copies, so that a batch keeps no block alive.
        found = list(map(bytes, self._from_blocks(ids, extents, owners)))
        for row in np.flatnonzero(self._loose[owners]).tolist():
            start, size, _ = extents[row].item()
            found[row] = self.files[owners[row]].read(start, size)
        return found

    def views(self, ids: Ids, *, checked: bool) -> tuple[Buffers, Ids, Extents, Ids]:
        """Return `(buffers, firsts, extents, rows)`, for parsing samples without copying them.

        `firsts` has the first extent of each buffer, and `rows` has the extent of each id. Local
        files are memory-mapped. `checked` first verifies that each is unchanged. Without it,
        reading a file that has shrunk causes a bus error.
        """
        maps = _Maps(self.files) if checked else self._maps
        if self.blocks is None:
            return maps, self.firsts, self.extents, ids
        extents, owners, rows = self.extents.take(ids), self.runs.find(ids), np.arange(len(ids))
        found: list[Any] = self._from_blocks(ids, extents, owners)
        loose = self._loose[owners]
        for row in np.flatnonzero(loose).tolist():
            found[row] = maps[int(owners[row])]
        extents["start"] *= loose
        return found, rows, extents, rows

    def error(self, index: int, problem: str) -> FormatError:
        """Return the error for a sample. If indexing found damage there, that replaces `problem`.

        If the file has changed since it was listed, raise the error for that change instead.
        """
        number = self.runs.locate(index)[0]
        file, problem = self.files[number], self.damage.get(index, problem)
        file.check()
        if self._compressions[number]:
            problem += " The offset counts bytes after decompression."
        return file.damage(int(self.extents[index]["start"]), problem)

    def errors(self) -> dict[int, FormatError]:
        """Return the error of each sample that indexing found damaged."""
        return {index: self.error(index, problem) for index, problem in self.damage.items()}

    def probe(self, index: int) -> bytes:
        return bytes(self.extents[index].tobytes()[8:])

    def parts(self) -> list[Part]:
        """Identify each file by the size and the mark of all its samples."""
        words = self.extents.view("<u8")[1::2]
        spans = pairwise(self.firsts.tolist())
        return file_parts(self.files, (zlib.crc32(words[a:b].tobytes()) for a, b in spans))

    def made_of(self) -> list[Any]:
        """Return the identities of the files, for a reader's `cache_identity`."""
        return identities(self.files)

    def __repr__(self) -> str:
        more = f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
        damaged = f", {len(self.damage):,} damaged" if self.damage else ""
        return f"{self.files[0].path!r}{more}, {len(self.extents):,} samples{damaged}"

    def _from_blocks(self, ids: Ids, extents: Extents, owners: Ids) -> list[bytes | memoryview]:
        """Return the samples that lie in blocks, as views where that saves a copy."""
        found: list[bytes | memoryview] = [b""] * len(ids)
        held = np.flatnonzero(~self._loose[owners])
        supplied = self._cache.supplied and self._cache.supplied.take(ids[held])
        if supplied:
            for row, data in zip(held.tolist(), supplied[0], strict=True):
                found[row] = data
            return found
        starts = extents["start"].tolist()
        sizes = extents["size"].tolist()
        for (lead, block), rows, _ in (
            self._cache.divide(ids[held], self._decode) if len(held) else ()
        ):
            for row in held[rows].tolist():
                start = starts[row] - lead
                found[row] = block[start : start + sizes[row]]
        return found

    def _decode(self, block: int) -> _Block:
        stored = self._stored
        start, pieces = int(stored.starts[block]), stored.pieces(block)
        if self._on_disk:
            file = self.files[stored.owners[block]]
            return start, unpacked.unpacked(file, start, int(stored.sizes[block]), pieces)
        parts = list(pieces)
        return start, parts[0] if len(parts) == 1 else b"".join(parts)


class _Maps(dict[int, memoryview]):
    """The memory map of each file, made on first use. It is pickled empty."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files

    def __reduce__(self) -> tuple[Any, ...]:
        return _Maps, (self._files,)

    def __missing__(self, number: int) -> memoryview:
        if len(self) >= MOST_MAPS:
            self.clear()
        view = self[number] = self._files[number].map().data
        return view
