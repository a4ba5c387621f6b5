"""What some files hold, as the reader that `ladle.open` picks for them sees it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._errors import FormatError
from ladle.fetch.ownership import weigh
from ladle.report.formatting import count
from ladle.sources.cells import Cell
from ladle.sources.formats import opening
from ladle.sources.formats.files import File
from ladle.sources.formats.image_folder import ImageFolder
from ladle.sources.formats.npy import Npy
from ladle.sources.formats.shards import Shards
from ladle.sources.formats.tabular import Tabular
from ladle.sources.formats.tfrecord import TFRecords
from ladle.sources.formats.tfrecord.schema import Form
from ladle.sources.formats.tfrecord.twin import SEQUENCE

UNREADABLE = (FormatError, OSError)
_LOOKED_AT = 32


class Field(NamedTuple):
    """One part of a sample. In its shape, None is a length that varies."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # None if the number of axes varies too


class Contents:
    def __init__(self, paths: Sequence[str], options: Mapping[str, Any]) -> None:
        self.source = opening.open(paths[0] if len(paths) == 1 else paths, **options)
        self.format = type(self.source).__name__
        self.shards: Shards | None = getattr(self.source, "_shards", None)

    def files(self) -> Iterator[File]:
        if isinstance(self.source, ImageFolder):
            return map(self.source._files.__getitem__, range(len(self.source)))
        return iter(self.source._files if self.shards is None else self.shards.files)

    def origin(self) -> str:
        return f"{count(sum(1 for _ in self.files()), 'file')} read by {self.format}"

    @cached_property
    def looked_at(self) -> dict[int, dict[str, Any] | Exception]:
        """The parts of a few samples by name, or why they cannot be read, by id."""
        source, most = self.source, min(_LOOKED_AT, len(self.source))
        # To reach all over such files would decode as many blocks.
        spread = most if source._blocks else len(source)
        found: dict[int, dict[str, Any] | Exception] = {}
        for index in (turn * spread // most for turn in range(most)):
            try:
                found[index] = self._named(source[index])
            except UNREADABLE as error:
                found[index] = error
        return found

    @property
    def sound(self) -> list[dict[str, Any]]:
        return [parts for parts in self.looked_at.values() if isinstance(parts, dict)]

    def weight(self) -> tuple[int, str]:
        """Return the mean bytes of a sample once it is read, and where that figure comes from."""
        sizes = [sum(map(_bytes, parts.values())) for parts in self.sound]
        if not sizes:
            raise next(error for error in self.looked_at.values() if isinstance(error, Exception))
        among = count(len(sizes), "sample")
        if min(sizes) == max(sizes):
            return sizes[0], f"each of {among}, as read"
        working = f"the mean of {among} as read, from {min(sizes):,} to {max(sizes):,} bytes"
        return round(sum(sizes) / len(sizes)), working

    def fields(self) -> list[Field]:
        """Return the schema: the reader's own if it has one, and else that of a few samples."""
        source = self.source
        seen: dict[str, list[Any]] = {}
        for parts in self.sound:
            for name, value in parts.items():
                seen.setdefault(name, []).append(value)
        if isinstance(source, TFRecords):
            return [_of_form(name or "record", form) for name, form in source._forms.items()]
        if isinstance(source, Npy):
            names = [name or "array" for name in source._names]
            return [_of_cell(*pair, []) for pair in zip(names, source._cells, strict=True)]
        if isinstance(source, Tabular):
            return [_of_cell(*pair, seen.get(pair[0], [])) for pair in source._cells.items()]
        return [_of_values(*pair) for pair in seen.items()]

    def _named(self, sample: Any) -> dict[str, Any]:
        if isinstance(self.source, ImageFolder):
            return dict(zip(("image", "label"), sample, strict=True))
        return sample if isinstance(sample, dict) else {"": sample}


def _bytes(value: Any) -> int:
    """Return the bytes of the values alone, without those of Python's objects."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, (np.ndarray, np.generic, int, float)):
        array = np.asarray(value)
        return weigh(array) if array.dtype.hasobject else array.nbytes
    if isinstance(value, (list, tuple, dict)):
        return sum(map(_bytes, value if isinstance(value, list) else _trees.leaves(value)))
    return 0 if value is None else weigh(value)


def _of_form(name: str, form: Form) -> Field:
    steps = (form.steps,) if form.section == SEQUENCE else ()
    if form.image:
        return Field(name, "uint8", (*steps, *form.image))
    return Field(name, getattr(form.dtype, "__name__", str(form.dtype)), (*steps, *form.shape))


def _of_cell(name: str, cell: Cell, values: list[Any]) -> Field:
    if cell.is_fixed or cell.shape == "ragged":
        return Field(name, str(cell.dtype), cell.shape if cell.is_fixed else (None,))
    return _of_values(name, values)


def _of_values(name: str, values: list[Any]) -> Field:
    values = [value for value in values if value is not None]
    dtypes = {str(getattr(value, "dtype", type(value).__name__)) for value in values}
    shapes = {getattr(value, "shape", ()) for value in values} or {()}
    shape = None
    if len(set(map(len, shapes))) == 1:
        shape = tuple(
            axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True)
        )
    return Field(name, " or ".join(sorted(dtypes)) or "object", shape)
