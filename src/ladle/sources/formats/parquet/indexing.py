"""Builds the index of a Parquet file: what its footer says of each column chunk, and a checksum."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle.sources.formats.parquet.reading import Tail, metadata_of, parsed, reading
from ladle.sources.io.files import File
from ladle.sources.io.held import holding_an_end
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_types import arrow

KIND = "parquet-1"
MAGIC = b"PAR1"

# A footer is kept if it packs into `_SMALL_FOOTER` bytes, or if fetching it would add more than
# `_NEGLIGIBLE` to an average row group.
_SMALL_FOOTER, _NEGLIGIBLE = 2**12, 0.001


def build(file: File, advance: Callable[[int], None]) -> Index:
    held = holding_an_end(file, last=True)
    with reading(file, max(0, file.size - 8), "the footer"):
        tail = _tail(held) if file.remote else b""
        metadata = parsed(tail) if file.remote else metadata_of(file, Tail())
        facts, arrays = _summary(metadata, file.size)
        facts |= {"schema": _signature(metadata), "footer": len(tail)}
    packed = zlib.compress(tail) if tail else b""
    is_negligible = len(tail) * metadata.num_row_groups < _NEGLIGIBLE * file.size
    if len(packed) > _SMALL_FOOTER and is_negligible:
        packed = b""
    arrays["footer"] = np.frombuffer(packed, np.uint8)
    return Index(facts | {"checksum": held.checksum()}, arrays)


def _tail(file: File) -> bytes:
    """Return a file's footer and last 8 bytes, or only those if they do not lead to a footer."""
    last = file.read(max(0, file.size - 8))
    length = int.from_bytes(last[:4], "little") + 8
    return file.read(file.size - length) if last[4:] == MAGIC and length <= file.size else last


def _signature(metadata: Any) -> str:
    """Identify a schema, so that a reader need look at only one file that has it."""
    schema = metadata.schema.to_arrow_schema().remove_metadata()
    # Another version of pyarrow may tell types apart that this one does not.
    stored = str(metadata.schema).partition("\n")[2].encode()
    return hashlib.sha256(stored + schema.serialize().to_pybytes()).hexdigest()[:32]


def _summary(metadata: Any, size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    stored = [metadata.schema.column(leaf) for leaf in range(metadata.num_columns)]
    physical = [column.physical_type for column in stored]
    rows = [group.num_rows for group in groups]
    if sum(rows) != metadata.num_rows or any(own.num_columns != len(stored) for own in groups):
        raise arrow().ArrowInvalid("its counts of rows or columns disagree")
    chunks = np.zeros((len(stored), 3, len(groups)), "<i8")
    starts, gaps, untold = [], set(), set()
    for number, group in enumerate(groups):
        first, sizes = size, list[int]()
        for leaf, column in enumerate(stored):
            chunk = group.column(leaf)
            # Asked for the statistics of such a chunk, pyarrow ends the process.
            if chunk.physical_type != physical[leaf]:
                raise arrow().ArrowInvalid(f"column {column.path!r} is given two types")
            first = min(first, chunk.dictionary_page_offset or chunk.data_page_offset)
            missing = chunk.statistics.null_count if chunk.is_stats_set else None
            if missing:
                gaps.add(leaf)
            elif missing is None and rows[number] and column.max_definition_level:
                untold.add(leaf)
            sizes += chunk.total_compressed_size, chunk.num_values, chunk.total_uncompressed_size
        chunks[..., number] = np.reshape(sizes, (-1, 3))
        starts.append(first)
    arrays = {"groups": np.array([rows, starts], "<i8"), "chunks": chunks}
    return {"gaps": sorted(gaps), "untold": sorted(untold)}, arrays
