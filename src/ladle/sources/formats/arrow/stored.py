"""Reads the blocks of one Arrow file, from what its index says of them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.formats.arrow import messages
from ladle.sources.formats.arrow.columns import Schema
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_types import arrow

_REMEDY = 'Copy the file again, or pass on_error="skip" to the loader.'


class StoredFile:
    """The blocks of one file. Threads share it.

    Attributes:
        batches: the start, the stop and the rows of each record batch.
        rows, spans, marks: each block's rows, its start and stop, and its CRC-32.
    """

    def __init__(self, schema: Schema, index: Index) -> None:
        facts, arrays = index
        self._fields, self._schema = schema.fields, arrays["schema"].tobytes()
        # Copies, so that the rest of the index is not kept.
        self.batches, self._dictionaries = arrays["batches"].copy(), arrays["dictionaries"].copy()
        firsts, self.marks = arrays["blocks"].T.copy()
        self._firsts = np.append(firsts, len(self.batches))
        self.rows: Ids = np.diff(np.append(0, self.batches[:, 2].cumsum())[self._firsts])
        self.spans = np.array([self.batches[firsts, 0], self.batches[self._firsts[1:] - 1, 1]]).T
        self._has_footer = facts["footer"]
        self._damage: dict[int, dict[int | None, str]] = {}
        for block, field, problem in facts["damage"]:
            self._damage.setdefault(block, {})[field] = problem

    def name_of(self, block: int) -> str:
        first, stop = self._firsts[block : block + 2].tolist()
        return (
            f"record batch {first}"
            if stop == first + 1
            else f"record batches {first} to {stop - 1}"
        )

    def damage(self, file: File, names: list[str]) -> Iterator[tuple[int, FormatError]]:
        """Yield each block in which indexing found some of these columns damaged, and its error."""
        for block in self._damage:
            if error := self._known(file, block, names):
                yield block, error

    def _known(self, file: File, block: int, names: list[str]) -> FormatError | None:
        problems = self._damage.get(block, {})
        fields = [None, *map(self._fields.get, names)] if problems else []
        problem = next(filter(None, map(problems.get, fields)), None)
        return None if problem is None else self._error(file, block, problem)

    def _error(self, file: File, block: int, problem: str) -> FormatError:
        return file.damage(int(self.spans[block, 0]), f"{self.name_of(block)} {problem}. {_REMEDY}")

    def read(self, file: File, block: int, names: list[str]) -> Any:
        """Return some columns of a block. The table may share memory with the file's map."""
        if error := self._known(file, block, names):
            raise error
        if not names:
            return None
        start, stop = self.spans[block].tolist()
        data = (
            memoryview(file.view(start, stop - start))
            if file.remote
            else file.map()[start:stop].data
        )
        pieces = [
            data[low - start : high - start]
            if start <= low < stop
            else _dictionary(file, low, high)
            for low, high in self._messages(block)
        ]
        fields = sorted(self._fields[name] for name in names)
        try:
            table = messages.opened([self._schema, *pieces], fields).read_all()
            table.validate(full=True)
            if len(table) != self.rows[block]:
                raise arrow().ArrowInvalid("its rows are not those that were indexed")
        except Exception as error:
            if not messages.is_damage(error):
                raise
            raise self._error(file, block, f"cannot be read ({str(error).strip():.300})") from None
        return table

    def _messages(self, block: int) -> list[list[int]]:
        """Return the ranges of a block's batches, and of the dictionaries that they use."""
        batches: list[list[int]] = self.batches[
            slice(*self._firsts[block : block + 2]), :2
        ].tolist()
        dictionaries = self._dictionaries
        if self._has_footer or not len(dictionaries):
            return [*dictionaries[:, :2].tolist(), *batches]
        before, within = dictionaries[:, 0].searchsorted(self.spans[block])
        # In a stream, a dictionary replaces those before it with its id, unless it is a delta.
        earlier, used = dictionaries[:before], np.zeros(before, bool)
        for own in np.unique(earlier[:, 2]):
            same = earlier[:, 2] == own
            first = np.flatnonzero(same & (earlier[:, 3] == 0)).max(initial=0)
            used[first:] |= same[first:]
        return sorted(
            [*earlier[used, :2].tolist(), *dictionaries[before:within, :2].tolist(), *batches]
        )


def _dictionary(file: File, start: int, stop: int) -> Any:
    return _fetched(file, start, stop) if file.remote else file.map()[start:stop].data


@lru_cache(64)
def _fetched(file: File, start: int, stop: int) -> bytes:
    """Fetch a dictionary once for the many blocks that use it."""
    return file.read(start, stop - start)
