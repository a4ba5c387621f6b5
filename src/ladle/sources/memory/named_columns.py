"""Implements `columns` and `column(name)` for files, frames, dicts and their wrappers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.reader import R, Reader, Source
from ladle.sources.schema.whole_column import (
    ColumnRequest,
    Piece,
    as_lengths,
    as_values,
    assembled,
    spelled,
)

# How many rows are read at a time. This bounds the memory used before `convert` shrinks them.
ROWS_AT_ONCE = 2**13


class TableSource(Source[R]):
    """The base of the public sources whose samples may have named columns."""

    @property
    def columns(self) -> dict[Any, str]:
        """A dict from each column's name to its type, such as "int64", "float32[3]" or "text".

        A source whose samples have no named columns raises `AttributeError`.
        """
        if (shown := self._reader.shown_columns()) is None:
            raise AttributeError(f"{self!r:.200} has no named columns.")
        return shown

    def column(self, name: Any) -> NDArray[Any]:
        """Return one whole column as a new array, with an entry for each sample.

        For a source of files, each call reads the files again.

        - `name`: the column's name. It may be a column of the files that `columns=` left out.
        """
        return _answer(self._reader, ColumnRequest(name, as_values, stand_ins=False))


def column_of(reader: Reader, name: Any) -> NDArray[Any]:
    """Return the column that an argument such as `stratify` names, or raise `MissingColumn`.

    A sample that is known to be damaged gets a neighbour's value. That sample is never delivered,
    and an error here would keep a loader with `on_error="skip"` from being built.
    """
    return _answer(reader, ColumnRequest(name, as_values, stand_ins=True))


def lengths_of(reader: Reader, name: Any) -> NDArray[Any]:
    """Like `column_of`, but return only the length of each list or text.

    A column of single numbers is taken to hold the lengths themselves.
    """
    return _answer(reader, ColumnRequest(name, as_lengths, stand_ins=True))


def _answer(reader: Reader, request: ColumnRequest) -> NDArray[Any]:
    return reader.column(request, np.arange(len(reader)))


def in_pieces(read: Callable[[Ids], Piece], request: ColumnRequest, ids: Ids) -> NDArray[Any]:
    """Read some ids in rising order, a piece at a time. Return their rows in the order given."""
    turn = None if (ids[1:] >= ids[:-1]).all() else ids.argsort()
    rising = ids if turn is None else ids[turn]
    starts = range(0, len(ids), ROWS_AT_ONCE)
    return assembled([request.convert(read(rising[at : at + ROWS_AT_ONCE])) for at in starts], turn)


def as_column(reader: Reader, request: ColumnRequest, ids: Ids) -> NDArray[Any]:
    """Answer a request with the samples of a reader that is itself one column."""
    if _row_type(reader) is None:
        return in_pieces(lambda own: list(reader.read_many(own.tolist())), request, ids)
    return in_pieces(reader.keeping_offsets().gatherer(), request, ids)


def type_of(reader: Reader) -> str:
    """Return the type of a single-column reader, as text."""
    return spelled(*(_row_type(reader) or (object, "python")))


def _row_type(reader: Reader) -> tuple[Any, ...] | None:
    layout = reader.traits.layout
    return layout if isinstance(layout, tuple) and isinstance(layout[0], np.dtype) else None
