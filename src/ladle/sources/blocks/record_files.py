"""Reads files in which each sample is one range of bytes, compressed or not, local or remote.

A plain local file is read sample by sample. Any other is read in blocks.
"""

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._checks import byte_count, whole
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks, Stretches
from ladle.sources.block_cache import blocks_of
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.blocks.record_cache import RecordCache
from ladle.sources.io import unpacked, zstd
from ladle.sources.io.compression import compression_of
from ladle.sources.io.deflate import HEAD, Broken, Point, Points, inflatable, inflate
from ladle.sources.io.files import MOST_MAPS, File, file_parts, identities
from ladle.sources.io.indexes import Index
from ladle.sources.parts import Part
from ladle.sources.reader import cores
from ladle.sources.upcoming import Reply, Upcoming

# A block holds the samples that start within one stretch of this many bytes. It decides ids, in
# every release. In zstd, a block holds those that start within one frame, or one run of frames.
BLOCK = 2**23
# An extent says where a sample lies. `mark` identifies its contents. A damaged sample has size 0.
EXTENT = np.dtype([("start", "<i8"), ("size", "<u4"), ("mark", "<u4")])
Extents = NDArray[np.void]
Buffers = list[bytes | memoryview] | dict[int, memoryview]

REMEDY = 'Mend or replace the file, or pass on_error="skip" to the loader.'
MOVED = f"this sample is not as it was when the file was indexed, or cannot be read. {REMEDY}"

_THREADS, _REQUESTS = 8, 32
_CHUNK, _SLACK = 2**22, 2**12


def size_limit(name: str, value: Any) -> int:
    limit = whole(name, byte_count(name, value))
    if limit > 2**31:
        raise ValueError(f"{name} is {value!r}. Use 2GiB or less.")
    return limit


class Scan:
    """Reads a file once from start to end, inflating it if need be, to build its index.

    Each indexer makes one for a file, and uses it on one thread. With `takes_zstd` it unpacks zstd
    too. With `mid_byte` it finds closer points in gzip, and the index has a column for their bits.

    Attributes:
        place: the offset of the next byte, counted after inflating.
        broken: why the bytes ended early, if they did.
    """

    def __init__(
        self,
        file: File,
        is_plain: Callable[[bytes], bool],
        advance: Callable[[int], None],
        *,
        takes_zstd: bool = False,
        mid_byte: bool = False,
    ) -> None:
        head = file.read(0, HEAD)
        self.compression = inflatable(head, is_plain)
        self.place, self.broken = 0, ""
        self._file, self._advance, self._stored = file, advance, 0
        self._mid_byte, self._ahead = mid_byte, memoryview(b"")
        self._points: Points | zstd.Frames = Points(BLOCK, mid_byte=mid_byte)
        self._pieces = self._chunks()
        if takes_zstd and compression_of(head) == "zstd":
            self.compression, self._points = "zstd", zstd.Frames(BLOCK)
            self._pieces = zstd.unpack(self._pieces, self._points)
        elif self.compression:
            self._pieces = inflate(self._pieces, self.compression, noted=self._points)

    def peek(self, size: int) -> memoryview:
        """Return what comes next: at least `size` bytes, unless the file ends first."""
        if len(self._ahead) < size:
            parts: list[Any] = [self._ahead] * bool(self._ahead)
            missing = size - len(self._ahead)
            while missing > 0 and (piece := self._next_piece()):
                parts.append(piece)
                missing -= len(piece)
            self._ahead = memoryview(parts[0] if len(parts) == 1 else b"".join(parts))
        return self._ahead

    def skip(self, size: int) -> None:
        """Move on by `size` bytes, or to the end of the file."""
        if not self.compression and size > len(self._ahead):
            jump = min(size - len(self._ahead), self._file.size - self._stored)
            self._advance(jump)
            self._stored, self.place, size = self._stored + jump, self.place + jump, size - jump
        while size and (ahead := self.peek(1)):
            self._ahead = ahead[size:]
            passed = len(ahead) - len(self._ahead)
            self.place, size = self.place + passed, size - passed

    def index(self, extents: Extents, damage: list[tuple[int, str]], **facts: Any) -> Index:
        """Return the file's index. `damage` has the row and problem of each extent of size 0."""
        points = self._points.kept
        arrays = {name: extents[name] for name in ("start", "size", "mark")}
        places = [(own.stored, own.inflated, len(own.history), own.bit) for own in points]
        arrays["points"] = np.array(places, "<i8").reshape(-1, 4)[:, : 3 + self._mid_byte]
        arrays["histories"] = np.frombuffer(b"".join(point.history for point in points), np.uint8)
        return Index({"compression": self.compression, "damage": damage, **facts}, arrays)

    def _next_piece(self) -> bytes:
        try:
            return next(filter(None, self._pieces), b"")
        except Broken as error:
            self.broken = str(error)
            return b""

    def _chunks(self) -> Iterator[bytes]:
        while chunk := next(_chunks(self._file, self._stored), b""):
            self._advance(len(chunk))
            self._stored += len(chunk)
            yield chunk


class RecordFiles:
    """Gives the bytes of each sample, by id, to the tar and TFRecord readers.

    Threads share it. Samples of plain local files are *loose*: each is read on its own. The others
    are read a block at a time, through a `RecordCache`.
    """

    def __init__(self, files: Sequence[File], found: Sequence[Index], window: Any) -> None:
        self.files = files
        self._compressions = [index.facts["compression"] for index in found]
        self.runs = Stretches([len(index.arrays["start"]) for index in found])
        self._firsts = np.append(0, self.runs.ends)
        self.extents = np.empty(self.runs.total, EXTENT)
        self.damage: dict[int, str] = {}
        # For each block: its file, samples, first byte and bytes. Then the `Point` at which to
        # start inflating, and the range of that point's history in `_histories`.
        table: list[tuple[int, ...]] = []
        histories: list[NDArray[np.uint8]] = []
        held = 0
        for number, (file, index) in enumerate(zip(files, found, strict=True)):
            first, end = self._firsts[number : number + 2].tolist()
            own = self.extents[first:end]
            for name in ("start", "size", "mark"):
                own[name] = index.arrays[name]
            self.damage.update((first + row, problem) for row, problem in index.facts["damage"])
            if file.remote or index.facts["compression"]:
                table += [(number, *block) for block in _blocks(own, index.arrays["points"], held)]
                histories.append(index.arrays["histories"])
                held += len(histories[-1])
            else:
                table.append((number, len(own), 0, 0, 0, 0, 0, 0))
        self._table = np.array(table, np.int64).reshape(-1, 8)
        self._histories = np.concatenate([np.empty(0, np.uint8), *histories])
        blocks = blocks_of(self._table[:, 1], self._table[:, 3], window)
        self.blocks = blocks if blocks.nbytes.any() else None
        remote = any(file.remote for file in files)
        at_once = _REQUESTS if remote else min(_THREADS, cores())
        self._cache = RecordCache[tuple[int, bytes | unpacked.Copy]](blocks, at_once, remote)
        self.lookahead = self._cache.lookahead
        self._loose = np.array(
            [not (f.remote or c) for f, c in zip(files, self._compressions, strict=True)]
        )
        self._maps = _Maps(files)
        # If one block goes to disk, all do: the cache makes room for it, which others could fill.
        owners = self._table[self._table[:, 3] > unpacked.LARGE, 0].tolist()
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
        merged._firsts, merged._maps = np.append(0, merged.runs.ends), _Maps(merged.files)
        merged._compressions = [None] * len(merged.files)
        merged._loose = np.ones(len(merged.files), bool)
        return merged

    def threads(self, *, decodes: bool) -> int:
        """Return the threads that are worth having: to wait, to inflate, or to decode images."""
        if any(file.remote for file in self.files):
            return _THREADS
        inflates = self.blocks is not None and self.blocks.windows > 1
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
        """Return the bytes of samples. They are short if a file is not as its index says."""
        extents, owners = self.extents.take(ids), self.runs.find(ids)
        found = self._from_blocks(ids, extents, owners)
        for row in np.flatnonzero(self._loose[owners]).tolist():
            start, size, _ = extents[row].item()
            found[row] = self.files[owners[row]].read(start, size)
        return found

    def views(self, ids: Ids, *, checked: bool) -> tuple[Buffers, Ids, Extents, Ids]:
        """Return buffers, the first extent in each, the extents, and which of those `ids` are.

        Local files are mapped. Unless they are `checked`, one that has shrunk gives a bus error.
        """
        maps = _Maps(self.files) if checked else self._maps
        if self.blocks is None:
            return maps, self._firsts, self.extents, ids
        extents, owners, rows = self.extents.take(ids), self.runs.find(ids), np.arange(len(ids))
        found: list[Any] = self._from_blocks(ids, extents, owners)
        loose = self._loose[owners]
        for row in np.flatnonzero(loose).tolist():
            found[row] = maps[int(owners[row])]
        extents["start"] *= loose
        return found, rows, extents, rows

    def error(self, index: int, problem: str) -> FormatError:
        """Return a sample's error. Damage found by indexing takes the place of `problem`.

        If the file has changed since it was found, that error is raised instead.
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
        spans = pairwise(self._firsts.tolist())
        return file_parts(self.files, (zlib.crc32(words[a:b].tobytes()) for a, b in spans))

    def made_of(self) -> list[Any]:
        """Return the identities of the files, for a reader's `cache_identity`."""
        return identities(self.files)

    def __repr__(self) -> str:
        more = f" and {len(self.files) - 1:,} more" if len(self.files) > 1 else ""
        damaged = f", {len(self.damage):,} damaged" if self.damage else ""
        return f"{self.files[0].path!r}{more}, {len(self.extents):,} samples{damaged}"

    def _from_blocks(self, ids: Ids, extents: Extents, owners: Ids) -> list[bytes]:
        """Copy out the samples that lie in blocks, so that a batch keeps no block alive."""
        found, held = [b""] * len(ids), np.flatnonzero(~self._loose[owners])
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

    def _decode(self, block: int) -> tuple[int, bytes | unpacked.Copy]:
        """Return the offset at which a block starts, and its bytes."""
        number, _, start, size = self._table[block, :4].tolist()
        if self._on_disk:
            return start, unpacked.unpacked(self.files[number], start, size, self._pieces(block))
        return start, b"".join(self._pieces(block))

    def _pieces(self, block: int) -> Iterator[bytes]:
        number, _, start, size, bits, inflated, low, high = self._table[block].tolist()
        file, compression = self.files[number], self._compressions[number]
        if compression is None:
            yield file.read(start, size)
            return
        point = Point(bits // 8, inflated, self._histories[low:high].tobytes(), bits % 8)
        later = takewhile(lambda row: row[0] == number, self._table[block + 1 :])
        following = next((row[4:6].tolist() for row in later if row[4] > bits), None)
        end = start + size
        if compression == "zstd" and following and end > following[1]:
            end += zstd.PIECE  # It gives none of a piece until it has all.
        chunks = _chunks(file, point.stored, following and _end(point, end, *following))
        if compression == "zstd":
            pieces = zstd.unpack(chunks)
        else:
            pieces = inflate(chunks, compression, point if bits else None)
        yield from _cut(pieces, start - inflated, size)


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


def _blocks(extents: Extents, points: Ids, held: int) -> Iterator[tuple[int, ...]]:
    """Yield the rows of `RecordFiles._table` for one file, whose histories follow `held` bytes.

    A row has the place of its point in the file in bits.
    """
    starts, ends = extents["start"], held + np.cumsum(points[:, 2])
    # A stretch within a frame of zstd could be reached only by unpacking all that is before it.
    in_frames = len(points) and not points[:, 2].any()
    numbers = points[:, 1].searchsorted(starts, "right") if in_frames else starts // BLOCK
    cuts = [*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(starts)]
    for low, high in pairwise(cuts):
        start = int(starts[low])
        size = max(1, int(starts[high - 1] + extents["size"][high - 1]) - start)
        point = (0, 0, 0, 0)
        if after := points[:, 1].searchsorted(start, "right"):
            stored, inflated, length, *bit = points[after - 1]
            point = 8 * stored + sum(bit), inflated, ends[after - 1] - length, ends[after - 1]
        yield high - low, start, size, *point


def _end(point: Point, end: int, next_bits: int, next_inflated: int) -> int:
    """Estimate where in the file the bytes up to `end` stop, from the point after `point`.

    A block's last sample ends a little past that point. Too high a guess saves a second request.
    """
    ratio = (next_bits // 8 - point.stored) / max(1, next_inflated - point.inflated)
    return next_bits // 8 + int(1.25 * ratio * max(0, end - next_inflated)) + _SLACK


def _chunks(file: File, start: int, likely_end: int | None = None) -> Iterator[bytes]:
    """Yield a file's bytes from `start` on. Past `likely_end` they come in small, growing steps."""
    most = _CHUNK if file.remote else _CHUNK // 4
    end = likely_end or file.size
    step = max(_SLACK, (end - start) // 64)
    while start < file.size:
        if start >= end:
            end, step = start + step, 2 * step
        size = min(most, end - start)
        yield file.read(start, size)
        start += size


def _cut(pieces: Iterator[bytes], start: int, size: int) -> Iterator[bytes]:
    """Yield `size` bytes of some pieces, from `start` on, and read no further."""
    # Keep the samples before a break. Each later one fails when it is read.
    with suppress(Broken):
        for piece in pieces:
            yield piece[max(0, start) : start + size]
            start -= len(piece)
            if start + size <= 0:
                return
