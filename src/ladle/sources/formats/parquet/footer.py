"""Builds a summary of each Parquet file's footer, from its index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.formats.parquet.reading import Tail, metadata_of, reading
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_types import Path, arrow, bare, check_nesting, paths_of


class Footer(NamedTuple):
    """A summary of one Parquet file's metadata. The arrays have an entry for each row group."""

    file: File
    tail: Tail
    names: list[str]  # of all its columns
    types: dict[str, Any]  # of those that are wanted. Files of one schema share this dict
    rows: NDArray[np.int64]
    spans: NDArray[np.int64]  # the first byte, the length, and how much of that is to be read
    gaps: set[Path]  # where values are missing. An empty list counts as a missing value
    untold: set[Path]  # where no statistics say whether any are
    sizes: dict[Path, NDArray[np.int64]]  # the count of values, and their bytes


class _Schema(NamedTuple):
    """The columns of a file, and the leaves in which Parquet stores them."""

    names: list[str]
    types: dict[str, Any]
    leaves: list[Path]  # the path of each, which is () if it is not wanted
    paths: list[Path]  # that of each run of leaves with one path
    starts: NDArray[np.int64]  # of those runs
    wanted: NDArray[np.int64]  # 1 for each leaf that is, and else 0


def read_footers(
    files: Sequence[File], found: Sequence[Index], wanted: set[str] | None
) -> list[Footer]:
    schemas: dict[str, _Schema] = {}
    footers = []
    for file, (facts, arrays) in zip(files, found, strict=True):
        tail = Tail(facts["footer"], arrays["footer"].tobytes())
        if (schema := schemas.get(facts["schema"])) is None:
            with reading(file, max(0, file.size - 8), "the footer"):
                schema = schemas[facts["schema"]] = _schema(file, metadata_of(file, tail), wanted)
        chunks, (rows, starts) = arrays["chunks"], arrays["groups"]
        spans = np.array([starts, chunks[:, 0].sum(0), schema.wanted @ chunks[:, 0]]).T
        runs = np.add.reduceat(chunks[:, 1:], schema.starts) if schema.paths else ()
        sizes = dict(zip(schema.paths, runs, strict=True))
        sizes.pop((), None)
        gaps, untold = (
            {schema.leaves[at] for at in facts[key]} - {()} for key in ("gaps", "untold")
        )
        footers.append(
            Footer(file, tail, schema.names, schema.types, rows.copy(), spans, gaps, untold, sizes)
        )
    return footers


def _schema(file: File, metadata: Any, wanted: set[str] | None) -> _Schema:
    schema, types = metadata.schema.to_arrow_schema(), {}
    leaves: list[Path] = []
    for name, kind in zip(schema.names, schema.types, strict=True):
        if wanted is not None and name not in wanted:
            leaves += [()] * _leaves(kind)
            continue
        check_nesting(kind, f"{file.path}: column {name!r}")
        types[name] = kind
        leaves += [key for key, own in paths_of(kind, (name,)).items() for _ in range(_leaves(own))]
    if len(leaves) != metadata.num_columns:
        raise arrow().ArrowInvalid("its counts of rows or columns disagree")
    starts = [at for at, path in enumerate(leaves) if not at or path != leaves[at - 1]]
    is_wanted = np.array(list(map(bool, leaves)), np.int64)
    paths = [leaves[at] for at in starts]
    return _Schema(schema.names, types, leaves, paths, np.array(starts, np.int64), is_wanted)


def _leaves(kind: Any) -> int:
    """Count the columns in which Parquet stores an Arrow type."""
    count, waiting = 0, [kind]
    while waiting:
        kind = bare(waiting.pop())
        waiting += [kind.field(number).type for number in range(kind.num_fields)]
        count += not kind.num_fields
    return count
