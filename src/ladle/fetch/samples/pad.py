"""The collator for sequences of unequal length."""

import numbers
import struct
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees, backends
from ladle._assignments import Settings
from ladle._casts import Loss, exact_array, exact_type, unmasked
from ladle._checks import one_of, whole
from ladle._errors import SampleError
from ladle.fetch.samples.collate import OwnCollate
from ladle.fetch.samples.collate_by_form import applying, arrays_of, collate_by_form, completed
from ladle.sources.schema.forms import Fields, Form, Forms
from ladle.sources.schema.ragged import Ragged

_MASK = "attention_mask"
_VALUES = (numbers.Number, np.generic, str)

_Sizes = list[int] | NDArray[np.int64]
# For the path of each padded field, the length of each row.
_Lengths = dict[tuple[Any, ...], _Sizes]


class Padding(NamedTuple):
    """A `Pad`'s two entry points for the pipeline: from samples, and from gathered columns."""

    of_rows: Callable[[Forms, Sequence[Any]], Any]
    of_columns: Callable[[Any], Any]


class Pad(Settings, OwnCollate):
    """A `collate` that pads each sequence along its first axis, to the longest in its field.

        ladle.Loader(texts, 32, collate=ladle.Pad({"input_ids": 1, "labels": -100}, mask=True))

    Sequences are arrays, tensors and lists of numbers. All else is collated as by default.

    Args:
        value: what to pad with; or a dict of that by field, in which None leaves a field
            unpadded, and fields that are left out get 0. A tuple's fields are 0, 1 and so on.
        side: where the padding goes.
        multiple_of: rounds the padded length up.
        mask: True for a mask of the real steps, or a list of the fields that are to have one.
            A nested field is spelled as in errors: "sample[1]['boxes']".
    """

    def __init__(
        self,
        value: Any = 0,
        *,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
        mask: bool | Sequence[Any] = False,
    ) -> None:
        self._value = _checked(value)
        if self._value is None:
            raise TypeError("value is None, which would pad nothing. Give a number.")
        self._side = one_of("side", side, ("right", "left"))
        self._multiple_of = whole("multiple_of", multiple_of, most=100_000_000)
        if not isinstance(mask, (bool, list, tuple)):
            raise TypeError(f"mask is {mask!r}. Use True, False or a list of fields.")
        self._mask = mask if isinstance(mask, bool) else list(mask)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._of_rows(None, samples)

    @property
    def _padding(self) -> Padding:
        return Padding(self._of_rows, self._of_columns)

    def _of_rows(self, forms: Forms, samples: Sequence[Any]) -> Any:
        """Pad samples. For those of a table, `forms` say which fields are sequences."""
        if len(samples) == 0:
            raise ValueError("Pad was given no samples. Pass at least one.")
        lengths: _Lengths = {}
        return self._with_masks(self._collate(samples, forms, self._value, (), lengths), lengths)

    def _of_columns(self, data: Any) -> Any:
        """Pad the columns that were gathered from tables, as `_of_rows` would pad their rows."""
        lengths: _Lengths = {}
        return self._with_masks(self._columns(data, self._value, (), lengths), lengths)

    def _columns(self, data: Any, value: Any, path: tuple[Any, ...], lengths: _Lengths) -> Any:
        # A batch takes microseconds, so the commonest cases are told without a call.
        kind = type(data)
        if type(value) is dict:
            _check_names(value, _fields(data), path)
        if value is None:
            return _trees.map_leaves(lambda c: c.objects() if isinstance(c, Ragged) else c, data)
        if kind is Ragged:
            sizes = lengths[path] = data.lengths
            width = self._width(sizes)
            batch = _filled((len(sizes), width), data.dtype, value, path)
            if width:
                places = np.arange(0, batch.size, width, dtype=np.int64)
                data.copy_to(batch, places + (width - sizes) if self._side == "left" else places)
            return batch
        if kind is dict and type(value) is not dict:
            batch = data.copy()
            for name, column in data.items():
                if type(column) is not np.ndarray or column.ndim > 1:
                    own = _value_for(name, value)
                    batch[name] = self._columns(column, own, (*path, name), lengths)
            return batch
        if kind is not np.ndarray and (names := _fields(data)) is not None:
            fields = [
                self._columns(column, _value_for(name, value), (*path, name), lengths)
                for name, column in zip(names, _trees.children(data, names), strict=True)
            ]
            return _trees.rebuild(data, names, fields)
        if isinstance(data, list) or data.ndim == 1:
            return data
        rows, size, *step = data.shape
        lengths[path], width = np.full(rows, size), self._width([size])
        batch = _filled((rows if width > size else 0, width, *step), data.dtype, value, path)
        if width == size:
            return data
        batch[:, slice(width - size, None) if self._side == "left" else slice(size)] = data
        return batch

    def _with_masks(self, batch: Any, lengths: _Lengths) -> Any:
        if not self._mask:
            return batch
        masks = {name: self._real(lengths[path]) for name, path in self._masked(lengths).items()}
        if isinstance(batch, MutableMapping):
            # A tokenizer's own mask stays, since it may hide more than the padding.
            batch.update({name: masks[name] for name in masks if name not in batch})
            return batch
        return (*(batch if type(batch) is tuple else [batch]), *masks.values())

    def _collate(
        self,
        rows: Sequence[Any],
        forms: Forms,
        value: Any,
        path: tuple[Any, ...],
        lengths: _Lengths,
    ) -> Any:
        """Collate one field, and note the lengths of each that is padded."""
        forms = applying(forms, rows)
        rows = completed(forms, rows) if isinstance(forms, Fields) else rows
        first = rows[0]
        names = _fields(first)
        _check_names(value, names, path)
        form = forms if isinstance(forms, Form) and not forms.natural else None
        pads = form.is_sequence if form else names is not None or _are_sequences(rows)
        if value is None or not pads:
            return _by_default(collate_by_form, forms, rows, path)
        if form and form.dtype is not None:
            empty = np.empty((0, *form.shape), form.dtype)
            rows = [empty if r is None else r for r in _by_default(arrays_of, form, rows, path)]
        if names is None:
            rows = _plain(rows, path)
            sizes = lengths[path] = list(map(len, rows))
            return self._pad(rows, sizes, value, path)
        for row, other in enumerate(rows):
            if (own := _fields(other)) != names and (own is None or set(own) != set(names)):
                have = "no fields" if own is None else f"the fields {list(own)}"
                raise ValueError(
                    f"{_spell(path)} has the fields {list(names)} in row 0, and {have} in row "
                    f"{row}. Give all samples the same fields, and sequences as lists or arrays."
                )
        columns = zip(*(_trees.children(row, names) for row in rows), strict=True)
        # A named tuple's forms go by position.
        known = forms.forms if isinstance(forms, Fields) else {}
        fields = [
            self._collate(column, known.get(key), _value_for(name, value), (*path, name), lengths)
            for key, name, column in zip(_trees.labels(first) or (), names, columns, strict=True)
        ]
        return _trees.rebuild(first, names, fields)

    def _pad(self, rows: Sequence[Any], sizes: list[int], value: Any, path: tuple[Any, ...]) -> Any:
        width = self._width(sizes)
        leads = [width - size for size in sizes] if self._side == "left" else [0] * len(sizes)
        longest = rows[sizes.index(max(sizes))]
        if type(longest) is list and longest and type(longest[0]) is int:
            # Tokens. `struct` reads them three times as fast as NumPy, and refuses all but ints.
            with suppress(struct.error, ValueError, TypeError):
                batch = _filled((len(rows), width), np.dtype(np.int64), value, path)
                memory = batch.data
                for number, (row, size, lead) in enumerate(zip(rows, sizes, leads, strict=True)):
                    struct.pack_into(f"{size}q", memory, 8 * (number * width + lead), *row)
                return batch
        arrays = [row if type(row) is np.ndarray else _as_array(row, path) for row in rows]
        # An empty list has no say in the dtype or the shape, and an empty array only at need.
        telling = [number for number, size in enumerate(sizes) if size] or [
            number for number, row in enumerate(rows) if isinstance(row, np.ndarray)
        ][:1]
        step = arrays[telling[0]].shape[1:] if telling else ()
        dtypes = {arrays[number].dtype for number in telling} or {np.asarray(value).dtype}
        if len(dtypes) > 1 and len({dtype.kind in "US" for dtype in dtypes}) > 1:
            raise ValueError(f"{_spell(path)} holds both text and numbers. Give it one of them.")
        try:
            told = [arrays[number] for number in telling] if len(dtypes) > 1 else ()
            dtype = exact_type(told) if told else np.result_type(*dtypes)
        except Loss as loss:
            raise ValueError(f"{_spell(path)} cannot be padded. {loss}") from None
        batch = _filled((len(rows), width, *step), dtype, value, path)
        for number in telling:
            array, lead = arrays[number], leads[number]
            if array.shape[1:] != step:
                raise ValueError(
                    f"{_spell(path)} has the shape {arrays[telling[0]].shape} in row {telling[0]}, "
                    f"and {array.shape} in row {number}. Pad fills only the first axis, so put "
                    "the one that varies there."
                )
            batch[number, lead : lead + len(array)] = array
        return batch

    def _width(self, sizes: _Sizes) -> int:
        # On a few hundred values, `argmax` takes a fraction of the time of `max`.
        longest: int = max(sizes) if isinstance(sizes, list) else sizes.item(sizes.argmax())
        return -(-longest // self._multiple_of) * self._multiple_of

    def _real(self, sizes: _Sizes) -> NDArray[np.bool_]:
        steps = np.arange(self._width(sizes), dtype=np.int32)
        steps = steps[::-1].copy() if self._side == "left" else steps
        return steps < np.array(sizes, np.int32)[:, None]

    def _masked(self, padded: Mapping[tuple[Any, ...], Any]) -> dict[str, tuple[Any, ...]]:
        """Return the name of each mask, and the path of its field."""
        if isinstance(self._mask, list):
            chosen = [(field,) for field in self._mask]
            if not all(path in padded for path in chosen):
                spelled = {(_spell(path),): path for path in padded}
                chosen = [path if path in padded else spelled.get(path, path) for path in chosen]
            paths = {".".join(map(str, path)) + "_mask": path for path in chosen}
        else:
            paths = {_MASK: ("input_ids",) if ("input_ids",) in padded else next(iter(padded), ())}
        for path in paths.values():
            if path not in padded:
                raise ValueError(
                    f"mask is {self._mask!r}, and {_spell(path)} is not a padded sequence. Those "
                    f"are: {', '.join(map(_spell, padded)) or 'none'}."
                )
        return paths

    def __repr__(self) -> str:
        return (
            f"Pad({self._value!r}, side={self._side!r}, multiple_of={self._multiple_of}, "
            f"mask={self._mask!r})"
        )


def padding_of(pad: Pad) -> Padding:
    return pad._padding  # noqa: SLF001


def _checked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {field: _checked(own) for field, own in value.items()} or 0
    if value is not None and not isinstance(value, _VALUES):
        raise TypeError(
            f"value is {value!r}. Give a number, or a dict of them by field, such as "
            "{'labels': -100}, or {1: -100} for a tuple."
        )
    return value


def _check_names(value: Any, names: Sequence[Any] | None, path: tuple[Any, ...]) -> None:
    if isinstance(value, dict) and (unknown := [key for key in value if key not in (names or ())]):
        have = f"the fields {list(names)}" if names else "no fields"
        raise ValueError(
            f"value names the field {unknown[0]!r}, and {_spell(path)} has {have}. "
            "Name only fields that the samples have."
        )


def _fields(node: Any) -> Sequence[Any] | None:
    return getattr(node, "_fields", None) if hasattr(node, "_make") else _trees.labels(node)


def _value_for(field: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return value.get(field, 0)
    # Padded with a token's number, a mask would let the model attend to the padding.
    return 0 if isinstance(field, str) and field.endswith(_MASK) else value


def _are_sequences(rows: Sequence[Any]) -> bool:
    """Tell by the first row that is neither None nor an empty list."""
    for row in rows:
        if row is None:
            continue
        if not isinstance(row, list):
            return len(row.shape) > 0 if _is_array(row) else isinstance(row, range)
        while isinstance(row, (list, tuple)) and row:
            row = row[0]
        if not isinstance(row, list):
            return isinstance(row, (numbers.Number, np.bool_)) or _is_array(row)
    return any(row is not None for row in rows)


def _is_array(value: Any) -> bool:
    """Tell an array, a tensor, or the series of a data frame."""
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _plain(rows: Sequence[Any], path: tuple[Any, ...]) -> list[Any]:
    """Return the sequences of a field as lists and NumPy arrays."""
    plain = []
    for number, row in enumerate(rows):
        if row is None:
            row = []
        elif not isinstance(row, (list, np.ndarray)) and _is_array(row):
            row = backends.to_numpy(row) if backends.is_tensor(row) else np.asarray(row)
        if not (row.ndim if isinstance(row, np.ndarray) else isinstance(row, (list, range))):
            raise ValueError(
                f"{_spell(path)} is a sequence in some rows, and {row!r:.40} in row {number}. "
                "Give an empty list where there is nothing."
            )
        plain.append(row)
    return plain


def _as_array(row: Sequence[Any], path: tuple[Any, ...]) -> NDArray[Any]:
    try:
        if isinstance(row, np.ndarray):
            return unmasked(row)
        if (array := exact_array(row)).dtype.kind not in "OUS":
            return array
    except Loss as loss:
        raise ValueError(f"{_spell(path)} cannot be padded. {loss}") from None
    except ValueError:
        pass
    raise ValueError(
        f"{_spell(path)} is the list {row!r:.80}, which makes no array of numbers. Pad takes a "
        "list for a sequence, so give a sample's fields as a tuple or a dict."
    )


def _filled(shape: tuple[int, ...], dtype: Any, value: Any, path: tuple[Any, ...]) -> NDArray[Any]:
    if dtype.kind == "U" and isinstance(value, str):
        dtype = np.promote_types(dtype, f"U{len(value)}")
    if type(value) is int and value == 0 and dtype.kind in "biuf":
        return np.zeros(shape, dtype)
    with (
        suppress(OverflowError, TypeError, ValueError, FloatingPointError),
        np.errstate(all="raise"),
    ):
        cast = np.array(value).astype(dtype)
        if dtype.kind not in "biuUS" or cast.item() == value:
            return np.full(shape, cast)
    raise ValueError(
        f"{_spell(path)} holds {dtype}, which cannot hold the pad value {value!r}. Give this "
        "field another value, or convert it in `prepare`."
    )


def _by_default(
    join: Callable[..., Any], forms: Forms, rows: Sequence[Any], path: tuple[Any, ...]
) -> Any:
    # A collator is not told the ids, so its errors count rows.
    places: Any = [f"{row} of the batch" for row in range(len(rows))]
    try:
        return join(forms, rows, places, _spell(path))
    except SampleError as error:
        raise ValueError(str(error)) from error.__cause__


def _spell(path: tuple[Any, ...]) -> str:
    return "sample" + "".join(f"[{name!r}]" for name in path)
