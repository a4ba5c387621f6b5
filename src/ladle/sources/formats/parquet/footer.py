"""Opens a Parquet file, and sums up its footer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.io.files import File
from ladle.sources.schema.arrow_types import Path, arrow, bare, check_nesting, paths_of


class Footer(NamedTuple):
    """A summary of one Parquet file's metadata. The arrays have an entry for each row group."""

    file: File
    names: list[str]  # of all its columns
    types: dict[str, Any]  # of those that are wanted
    rows: NDArray[np.int64]
    spans: NDArray[np.int64]  # the first byte, the length, and how much of that is to be read
    gaps: set[Path]  # where values are missing. An empty list counts as a missing value
    untold: set[Path]  # where no statistics say whether any are
    sizes: dict[Path, NDArray[np.int64]]  # the count of values, and their bytes


@contextmanager
def reading(file: File, offset: int, part: str) -> Iterator[None]:
    """Turn pyarrow's complaints into a FormatError, and let the storage's own errors pass."""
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


def opened(file: File, request: int) -> Any:
    return _reader(file, request, metadata=_metadata(file))


def _reader(file: File, request: int, **options: Any) -> Any:
    file.check()
    source = file.open(max(request, 1)) if file.remote else file.path
    return arrow("parquet").ParquetFile(
        source, memory_map=True, pre_buffer=False, page_checksum_verification=True, **options
    )


@lru_cache(32)
def _metadata(file: File) -> Any:
    with _reader(file, 1) as reader:
        return reader.metadata


def read_footer(wanted: set[str] | None, file: File) -> Footer:
    with reading(file, max(0, file.size - 8), "the footer"):
        return _summary(wanted, file, _metadata(file))


def _summary(wanted: set[str] | None, file: File, metadata: Any) -> Footer:
    schema = metadata.schema.to_arrow_schema()
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    rows = np.array([group.num_rows for group in groups], np.int64)
    spans = np.zeros((len(groups), 3), np.int64)
    footer = Footer(file, schema.names, {}, rows, spans, set(), set(), {})
    leaves: list[Path] = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        if wanted is not None and name not in wanted:
            leaves += [()] * _leaves(kind)
            continue
        check_nesting(kind, f"{file.path}: column {name!r}")
        footer.types[name] = kind
        leaves += [key for key, own in paths_of(kind, (name,)).items() for _ in range(_leaves(own))]
    stored = [metadata.schema.column(leaf) for leaf in range(len(leaves))]
    physical = [column.physical_type for column in stored]
    if rows.sum() != metadata.num_rows or any(own.num_columns != len(leaves) for own in groups):
        raise arrow().ArrowInvalid("its counts of rows or columns disagree")
    footer.sizes.update((path, np.zeros((2, len(groups)), np.int64)) for path in leaves if path)
    for number, group in enumerate(groups):
        first, length, needed = file.size, 0, 0
        for leaf, path in enumerate(leaves):
            chunk = group.column(leaf)
            # Asked for the statistics of such a chunk, pyarrow ends the process.
            if chunk.physical_type != physical[leaf]:
                raise arrow().ArrowInvalid(f"column {stored[leaf].path!r} is given two types")
            first = min(first, chunk.dictionary_page_offset or chunk.data_page_offset)
            length += chunk.total_compressed_size
            if not path:
                continue
            needed += chunk.total_compressed_size
            missing = chunk.statistics.null_count if chunk.is_stats_set else None
            if missing:
                footer.gaps.add(path)
            elif missing is None and group.num_rows and stored[leaf].max_definition_level:
                footer.untold.add(path)
            footer.sizes[path][:, number] += chunk.num_values, chunk.total_uncompressed_size
        footer.spans[number] = first, length, needed
    return footer


def _leaves(kind: Any) -> int:
    """Count the columns in which Parquet stores an Arrow type."""
    count, waiting = 0, [kind]
    while waiting:
        kind = bare(waiting.pop())
        waiting += [kind.field(number).type for number in range(kind.num_fields)]
        count += not kind.num_fields
    return count
