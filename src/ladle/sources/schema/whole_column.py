"""Describes a request for one named column of a table, and joins the pieces of the answer."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._casts import Loss, exact_array, exact_type
from ladle._keys import Ids
from ladle.sources.schema.ragged import Ragged

# Some rows of one column, as a gather gives them.
Piece = NDArray[Any] | Ragged | list[Any]

_NUMBERS = (int, float, np.number, np.bool_)


class MissingColumn(ValueError):
    """A source has no column with the requested name."""


def missing(source: str, name: Any, names: Iterable[Any]) -> MissingColumn:
    return MissingColumn(f"{source} has no column {name!r}. It has {listed(names)}.")


def listed(names: Iterable[Any], spell: Callable[[Any], str] = repr) -> str:
    shown = list(map(spell, names))
    return ", ".join(shown[:12]) + f" and {len(shown) - 12} more" * (len(shown) > 12)


class ColumnRequest(NamedTuple):
    """A request to `Reader.column`. Wrappers pass it on unchanged.

    Attributes:
        name: the column's name.
        convert: turns each piece into an array with an entry for each row. It runs piece by
            piece, so that the lengths of a large column can be found without holding it all.
        stand_ins: whether a sample that indexing found damaged takes a neighbour's value.
            Otherwise it raises its error.
    """

    name: Any
    convert: Callable[[Piece], NDArray[Any]]
    stand_ins: bool


def as_values(piece: Piece) -> NDArray[Any]:
    if isinstance(piece, Ragged):
        return piece.objects()
    if isinstance(piece, np.ndarray):
        return piece
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, piece))):
        with suppress(Loss):
            return exact_array(piece)
    return np.fromiter(piece, object, len(piece))


def as_lengths(piece: Piece) -> NDArray[Any]:
    """Return the length of each list or text, and 0 for a missing one. Numbers stay as they are."""
    if isinstance(piece, Ragged):
        return piece.lengths
    values = as_values(piece)
    if values.ndim > 1:
        return np.full(len(values), values.shape[1], np.int64)
    if values.dtype.kind not in "OSTU":
        return values
    return np.array([0 if own is None else len(own) for own in values.tolist()], np.int64)


def assembled(pieces: Sequence[NDArray[Any]], places: Ids | None = None) -> NDArray[Any]:
    """Concatenate arrays without changing a value. With `places`, row i goes to `places[i]`."""
    if not pieces:
        return np.empty(0)
    kinds = {piece.dtype.kind for piece in pieces}
    if len({piece.shape[1:] for piece in pieces}) > 1 or ("O" in kinds and len(kinds) > 1):
        rows = (piece.tolist() if piece.ndim == 1 else piece for piece in pieces)
        joined = np.fromiter(chain.from_iterable(rows), object)
    else:
        joined = np.concatenate(pieces, dtype=exact_type(pieces), casting="unsafe")
    if places is None:
        return joined
    moved = np.empty_like(joined)
    moved[places] = joined
    return moved


def spelled(dtype: Any, shape: Any) -> str:
    """Format the type of a column's rows, as in "float32[2]". `shape` is as in `ColumnType`."""
    if shape in ("text", "python"):
        return "text" if shape == "text" else "object"
    sizes = [
        "?" if size is None else str(size) for size in ((None,) if shape == "ragged" else shape)
    ]
    return f"{dtype}[{', '.join(sizes)}]" if sizes else str(dtype)
