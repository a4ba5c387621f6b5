"""Opens a Parquet file for one row group, fetching no more than the wanted columns of it."""

import io
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from ladle.sources.io.files import File
from ladle.sources.io.held import LARGEST_REQUEST, holding
from ladle.sources.remote.versions import Fetched
from ladle.sources.schema.arrow_types import arrow

# Requests for neighbouring columns are joined while that adds less than this to their bytes.
_WASTE = 0.04


class Tail(NamedTuple):
    """The footer of a remote file, with the 8 bytes that end the file. A local file needs none."""

    length: int = 0
    packed: bytes = b""  # by zlib. It is empty if the footer is to be fetched


class _Views(io.IOBase):
    """A remote file as pyarrow reads it. Arrow decodes straight from the fetched bytes."""

    def __init__(self, file: File) -> None:
        self._file, self._place = file, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, self._file.size)[whence])
        return self._place

    def read(self, length: int = -1) -> Fetched:
        data = self._file.view(self._place, self._file.size if length < 0 else length)
        self._place += len(data)
        return data


@contextmanager
def reading(file: File, offset: int, part: str) -> Iterator[None]:
    """Turn pyarrow's decoding errors into `FormatError`, and let storage errors propagate."""
    try:
        yield
    except (arrow().ArrowException, OSError, UnicodeError) as error:
        of_storage = type(error) is not OSError or error.errno or error.__cause__
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and of_storage):
            raise
        raise file.damage(
            offset,
            f"{part} cannot be read ({str(error).strip()}). The file is damaged, cut short or "
            "not Parquet: copy it again.",
        ) from None


def opened(file: File, tail: Tail, group: int, names: Collection[str]) -> Any:
    """Return a `ParquetFile` from which to read some columns of one row group."""
    metadata = metadata_of(file, tail)
    if file.remote is None:
        return _reader(file, metadata=metadata)
    chunks = _chunks(metadata, group, set(names), file.size)
    return _reader(holding(file, _requests(chunks)), metadata=metadata)


@lru_cache(32)
def metadata_of(file: File, tail: Tail) -> Any:
    if file.remote is None:
        with _reader(file) as reader:
            return reader.metadata
    return parsed(
        zlib.decompress(tail.packed) if tail.packed else file.read(file.size - tail.length)
    )


def parsed(tail: bytes) -> Any:
    """Return the metadata in the last bytes of a file."""
    return arrow("parquet").read_metadata(arrow().BufferReader(tail))


def _reader(file: File, **options: Any) -> Any:
    file.check()
    source = _Views(file) if file.remote else file.path
    return arrow("parquet").ParquetFile(
        source, memory_map=True, pre_buffer=False, page_checksum_verification=True, **options
    )


def _chunks(metadata: Any, number: int, names: set[str], size: int) -> list[tuple[int, int]]:
    """Return the range of each column chunk that some dotted names stand for."""
    group, chunks = metadata.row_group(number), []
    for leaf in range(group.num_columns):
        chunk = group.column(leaf)
        if not names.isdisjoint(accumulate(chunk.path_in_schema.split("."), "{}.{}".format)):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or size)
            chunks.append((start, start + chunk.total_compressed_size))
    # Pyarrow reports a range that is not within the file.
    return sorted((start, stop) for start, stop in chunks if 0 <= start < stop <= size)


def _requests(chunks: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join sorted ranges that touch, and those with the smallest gaps between them."""
    spare = _WASTE * sum(stop - start for start, stop in chunks)
    gaps = sorted((chunks[at][0] - chunks[at - 1][1], at) for at in range(1, len(chunks)))
    totals = accumulate(max(0, gap) for gap, _ in gaps)
    joined = {at for (_, at), total in zip(gaps, totals, strict=True) if total <= spare}
    requests: list[tuple[int, int]] = []
    for at, (start, stop) in enumerate(chunks):
        first, end = requests[-1] if requests else (0, 0)
        if at in joined and stop - first <= LARGEST_REQUEST:
            requests[-1] = first, max(end, stop)
        else:
            requests.append((start, stop))
    return requests
