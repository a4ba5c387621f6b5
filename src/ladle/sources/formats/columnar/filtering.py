"""Finds the rows that a `where` keeps, reading only the blocks that may have some."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.formats.columnar.selection import KIND, Verdict, as_index
from ladle.sources.formats.columnar.where import Condition, all_of
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import threads_for
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.io.threads import map_on_threads
from ladle.sources.schema.arrow_types import arrow


class Format(Protocol):
    """The part of `ColumnarReader` that filtering uses. The members are documented there."""

    index_kind: str

    def read_block(self, file: File, owner: int, block: int, names: list[str]) -> Any: ...

    def within_bounds(self, owner: int, condition: Condition, keys: Any) -> Collection[int]: ...


def kept_rows(
    reader: Format,
    files: Sequence[File],
    rows: Sequence[Ids],
    condition: Condition,
    keys: Mapping[str, Any],
    storage: Storage,
) -> list[Index]:
    """Return an index of each file's kept rows. It is stored for remote files, or in `index_dir`.

    `rows` has the lengths of each file's blocks. `keys` has each file's value of the partitions
    that the condition refers to.
    """
    if len(keys) == len(condition.schema):
        holds = condition.holds(keys, len(files), "the folders").tolist()
        return [as_index([kept] * len(own), own) for kept, own in zip(holds, rows, strict=True)]
    owners = {file: owner for owner, file in enumerate(files)}

    def build(file: File, advance: Callable[[int], None]) -> Index:
        owner = owners[file]
        values = {name: own[owner] for name, own in keys.items()}
        return _of_file(reader, file, owner, rows[owner], condition, values)

    settings = [reader.index_kind, *condition.identity(), list(keys)]
    return storage.indexes(files, KIND, build, settings, scans=False)


def _of_file(
    reader: Format, file: File, owner: int, rows: Ids, condition: Condition, keys: dict[str, Any]
) -> Index:
    field = arrow("compute").field
    known = all_of(
        field(name) == value if value.is_valid else field(name).is_null()
        for name, value in keys.items()
    )
    possible: Collection[int] = range(len(rows))
    # If pyarrow cannot use the statistics, read every block.
    with suppress(arrow().ArrowException):
        if not rows.any() or (keys and not condition.may_hold([known])):
            possible = ()
        elif condition.trusts_bounds:
            possible = reader.within_bounds(owner, condition, known)
    names = [name for name in condition.schema.names if name not in keys]

    def verdict(block: int) -> Verdict:
        try:
            table = reader.read_block(file, owner, block, names)
        except FormatError as error:
            if error.offset is None:  # The file has changed, or is gone.
                raise
            return error
        columns = {name: arrow().repeat(value, len(table)) for name, value in keys.items()}
        columns |= {name: table[name] for name in names}
        return condition.holds(columns, len(table), file.path)

    blocks = [block for block in possible if rows[block]]
    found = dict(zip(blocks, map_on_threads(verdict, blocks, threads_for([file])), strict=True))
    return as_index([found.get(block, False) for block in range(len(rows))], rows)
