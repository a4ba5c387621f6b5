"""Reads the first row groups of Parquet files, to find facts that their footers lack."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np

from ladle._errors import FormatError
from ladle.sources.formats.parquet.footer import Footer
from ladle.sources.formats.parquet.reading import opened, reading
from ladle.sources.io.threads import map_on_threads
from ladle.sources.schema.arrow_types import Path, Survey, arrow, field_at, survey

KIND = "parquet-survey-1"

# Given a question and the function that answers it, both in JSON values, this returns the answer.
# It may have kept that from another run.
Remember = Callable[[Any, Callable[[], Any]], Any]

_FIRST_ROWS = 1024
_VALUE_BYTES = 4
# Remote row groups are fetched side by side, up to this many and this many bytes.
_GROUPS_AT_ONCE, _BYTES_AT_ONCE = 32, 2**26


class _Group(NamedTuple):
    """A row group to survey."""

    footer: Footer
    number: int
    rows: int | None  # how many of its rows to read, unless all


class Surveyor:
    """Surveys files that have rows. It reads until it has seen `room` bytes of the columns."""

    def __init__(self, footers: list[Footer], room: int, remember: Remember) -> None:
        self._footers, self._room, self._remember = footers, room, remember

    def first_rows(self, names: list[str]) -> dict[str, Survey]:
        """Survey the first rows of some columns. This decides ids, in every release."""

        def answer() -> Any:
            table = _first_rows(self._footers[0], names)
            return [survey(table[name]).saved() for name in names]

        return dict(
            zip(names, map(Survey.loaded, self._remember(["first", names], answer)), strict=True)
        )

    def fields(self, depths: Mapping[Path, int], *, every: bool) -> dict[Path, Survey]:
        """Survey fields, given their levels of lists, in the first row groups or in `every` one."""

        def answer() -> Any:
            seen = dict.fromkeys(depths, Survey())
            for table in self._tables(depths, inf if every else self._room):
                present = set(table.column_names)
                for path, depth in depths.items():
                    column = table[path[0]] if path[0] in present else arrow().nulls(1)
                    seen[path] |= survey(field_at(column, path[1:]), depth, magnitudes=True)
            return list(map(Survey.saved, seen.values()))

        question = ["fields", list(depths.items()), None if every else self._room]
        found = self._remember(question, answer) if depths else []
        return dict(zip(depths, map(Survey.loaded, found), strict=True))

    def losses(
        self, casts: Mapping[str, str], loss_of: Callable[[str, Any], str]
    ) -> dict[str, str]:
        """Return what each column's cast first loses, if anything. `casts` describes each cast."""

        def answer() -> Any:
            lost: dict[str, str] = {}
            for table in self._tables([(name,) for name in casts], self._room):
                for name in casts:
                    if name not in lost and (loss := loss_of(name, table[name])):
                        lost[name] = loss
            return lost

        question = ["losses", list(casts.items()), self._room]
        return dict(self._remember(question, answer)) if casts else {}

    def _tables(self, paths: Collection[Path], room: float) -> Iterator[Any]:
        """Yield some fields of the first row groups, as tables."""
        names = [".".join(path) for path in paths]

        def read(group: _Group) -> Any:
            (file, tail, *_), number, rows = group
            # A damaged row group is reported when its rows are asked for.
            with (
                suppress(FormatError),
                reading(file, 0, "a row group"),
                opened(file.uncached(), tail, number, names) as reader,
            ):
                if rows is None:
                    table = reader.read_row_group(number, names, use_threads=False)
                else:
                    table = next(reader.iter_batches(rows, [number], names))
                table.validate(full=True)
                return table
            return None

        for groups in self._rounds(paths, room):
            remote = groups[0].footer.file.remote
            threads = remote.requests_at_once() if remote and len(groups) > 1 else 0
            tables = map_on_threads(read, groups, threads) if threads else map(read, groups)
            yield from (table for table in tables if table is not None)

    def _rounds(self, paths: Collection[Path], room: float) -> Iterator[list[_Group]]:
        """Yield the row groups to survey, a few at a time."""
        groups: list[_Group] = []
        held = 0
        for footer in self._footers:
            own = (footer.sizes[path] for path in paths if path in footer.sizes)
            counts, nbytes = sum(own, np.zeros((2, len(footer.rows)), np.int64))
            # Repeated values take little room in a file.
            sizes = np.maximum(nbytes, _VALUE_BYTES * counts).clip(1).tolist()
            for number in np.flatnonzero(footer.rows).tolist():
                size = sizes[number]
                if len(groups) == _GROUPS_AT_ONCE or (groups and held + size > _BYTES_AT_ONCE):
                    yield groups
                    groups, held = [], 0
                rows = None if size <= room else ceil(int(footer.rows[number]) * room / size)
                groups.append(_Group(footer, number, rows))
                held, room = held + size, room - size
                if room <= 0:
                    yield groups
                    return
        if groups:
            yield groups


def _first_rows(footer: Footer, names: list[str]) -> Any:
    """Return the first rows of some columns. Row groups are read singly, so an error names one."""
    batches, wanted = [], _FIRST_ROWS
    for number in np.flatnonzero(footer.rows).tolist():
        with (
            reading(footer.file, int(footer.spans[number, 0]), f"row group {number}"),
            opened(footer.file.uncached(), footer.tail, number, names) as reader,
        ):
            batches.append(next(reader.iter_batches(wanted, [number], names)))
        if not (wanted := wanted - len(batches[-1])):
            break
    return arrow().Table.from_batches(batches)
