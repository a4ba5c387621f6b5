"""Cuts remote and compressed record files into blocks, and fetches and decompresses each."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.blocks.extents import BLOCK, Extents
from ladle.sources.io import zstd
from ladle.sources.io.deflate import Broken, Point, inflate
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index

_CHUNK, _SLACK = 2**22, 2**12


class RecordBlocks:
    """Locates and reads the blocks of some indexed files. It is thread-safe.

    An uncompressed local file counts as one block of size 0, which is never read.

    Attributes:
        owners: for each block, the index of its file.
        lengths: the number of samples in each block.
        starts, sizes: where each block lies in its file, in bytes after decompression.
    """

    def __init__(
        self, files: Sequence[File], found: Sequence[Index], extents: Sequence[Extents]
    ) -> None:
        self._files = files
        self._compressions = [index.facts["compression"] for index in found]
        # For each block: its file, samples, first byte and bytes. Then the `Point` at which to
        # start inflating, and the range of that point's history in `_histories`.
        table: list[tuple[int, ...]] = []
        histories: list[NDArray[np.uint8]] = []
        held = 0
        for number, (file, index, own) in enumerate(zip(files, found, extents, strict=True)):
            if file.remote or index.facts["compression"]:
                table += [(number, *block) for block in _blocks(own, index.arrays["points"], held)]
                histories.append(index.arrays["histories"])
                held += len(histories[-1])
            else:
                table.append((number, len(own), 0, 0, 0, 0, 0, 0))
        self._table = np.array(table, np.int64).reshape(-1, 8)
        self._histories = np.concatenate([np.empty(0, np.uint8), *histories])
        self.owners, self.lengths, self.starts, self.sizes = self._table[:, :4].T

    def pieces(self, block: int) -> Iterator[bytes | memoryview]:
        """Yield a block's bytes. They end early if the file is broken."""
        number, _, start, size, bits, inflated = self._table[block, :6].tolist()
        file, compression = self._files[number], self._compressions[number]
        if compression is None:
            yield file.view(start, size)
            return
        point, likely_end = self._stored_range(block)
        chunks = read_chunks(file, point.stored, likely_end)
        if compression == "zstd":
            pieces = zstd.unpack(chunks)
        else:
            pieces = inflate(chunks, compression, point if bits else None)
        yield from _cut(pieces, start - inflated, size)

    def stored_bytes(self) -> Ids:
        """Return the bytes that are read for each block. A plain local file gives its size."""
        sizes: Ids = self.sizes.copy()
        for block, number in enumerate(self.owners.tolist()):
            file = self._files[number]
            if self._compressions[number] or not file.remote:
                point, likely_end = self._stored_range(block)
                sizes[block] = min(likely_end or file.size, file.size) - point.stored
        return sizes

    def _stored_range(self, block: int) -> tuple[Point, int | None]:
        """Return a block's start point, and its likely end in the file. None is the file's end."""
        number, _, start, size, bits, inflated, low, high = self._table[block].tolist()
        point = Point(bits // 8, inflated, self._histories[low:high].tobytes(), bits % 8)
        later = takewhile(lambda row: row[0] == number, self._table[block + 1 :])
        following = next((row[4:6].tolist() for row in later if row[4] > bits), None)
        end = start + size
        if self._compressions[number] == "zstd" and following and end > following[1]:
            end += zstd.PIECE  # zstd outputs nothing of a piece until it has all of it.
        return point, following and _end(point, end, *following)


def _blocks(extents: Extents, points: Ids, held: int) -> Iterator[tuple[int, ...]]:
    """Yield the rows of `RecordBlocks._table` for one file.

    `held` is the offset of this file's histories in `_histories`. A row gives the file offset of
    its `Point` in bits, not bytes.
    """
    starts, ends = extents["start"], held + np.cumsum(points[:, 2])
    # zstd blocks follow frames, since decompression cannot start in the middle of a frame.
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
    """Estimate the file offset that corresponds to the decompressed offset `end`.

    A block's last sample ends a little past the next point, which `next_bits` and `next_inflated`
    describe. The estimate errs high, to avoid a second request.
    """
    ratio = (next_bits // 8 - point.stored) / max(1, next_inflated - point.inflated)
    return next_bits // 8 + int(1.25 * ratio * max(0, end - next_inflated)) + _SLACK


def read_chunks(file: File, start: int, likely_end: int | None = None) -> Iterator[bytes]:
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
