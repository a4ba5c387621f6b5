"""Reads the blocks of one Arrow file, using the offsets in its index."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.formats.arrow import messages
from ladle.sources.formats.arrow.columns import Schema
from ladle.sources.formats.arrow.extents import requests
from ladle.sources.io.files import File
from ladle.sources.io.held import holding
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
        # The batches whose columns can be fetched apart, and where those lie.
        self._divided = np.array(arrays.get("divided", ()), np.int64)
        self._extents = np.array(arrays.get("extents", ()), np.int64)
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
        data = self._fetched(file, block, names) if file.remote else file.map()[start:stop].data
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

    def ranges(self, block: int, names: list[str]) -> list[tuple[int, int]]:
        """Return the ranges of a remote file that are fetched for some columns of a block."""
        (start, stop), firsts = self.spans[block].tolist(), self._firsts[block : block + 2]
        low, high = self._divided.searchsorted(firsts)
        if low == high or not set(names) <= self._fields.keys():
            return [(start, stop)]
        wanted = self._extents[low:high, [0, *(1 + self._fields[name] for name in names)]]
        # All else in the span is needed too: smaller batches, and dictionaries.
        rest = np.array([start, *self.batches[self._divided[low:high], :2].flat, stop])
        rest = rest.reshape(-1, 2)
        return requests(np.concatenate([wanted.reshape(-1, 2), rest[rest[:, 0] < rest[:, 1]]]))

    def _fetched(self, file: File, block: int, names: list[str]) -> memoryview:
        """Return a block's bytes, with zeros for the columns that are not wanted."""
        (start, stop), ranges = self.spans[block].tolist(), self.ranges(block, names)
        if stop - ranges[0][1] < 64:  # the padding of the last buffer
            return memoryview(file.view(start, stop - start))
        data, held = np.zeros(stop - start, np.uint8).data, holding(file, ranges)
        for low, high in ranges:
            data[low - start : high - start] = held.view(low, high - low)
        return data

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
    return _remote_dictionary(file, start, stop) if file.remote else file.map()[start:stop].data


@lru_cache(64)
def _remote_dictionary(file: File, start: int, stop: int) -> bytes:
    """Fetch a dictionary once for the many blocks that use it."""
    return file.read(start, stop - start)
