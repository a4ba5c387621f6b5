"""Opens the files named on the command line, and finds their schema and sample size."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ladle import _trees
from ladle._errors import FormatError
from ladle.fetch.copying import size_in_bytes
from ladle.report.formatting import count
from ladle.sources.formats import opening
from ladle.sources.formats.file_reader import Field, FileReader
from ladle.sources.io.files import File
from ladle.sources.reader import reader_of

UNREADABLE = (FormatError, OSError)
_LOOKED_AT = 32


class Contents:
    """Files opened with the reader that `ladle.open` picks, and facts from a few samples."""

    def __init__(self, paths: Sequence[str], options: Mapping[str, Any]) -> None:
        # The command trains nothing, so it takes audio of mixed rates as it is.
        given = paths[0] if len(paths) == 1 else paths
        self.source = opening.opened(given, dict(options), audio_rate="stored")
        self.format = type(self.source).__name__
        self.reader: FileReader = reader_of(self.source)

    def files(self) -> Iterator[File]:
        return iter(self.reader.all_files())

    def origin(self) -> str:
        return f"{count(sum(1 for _ in self.files()), 'file')} read by {self.format}"

    @cached_property
    def looked_at(self) -> dict[int, dict[str, Any] | Exception]:
        """A few samples by id: each is a dict of its fields, or the error from reading it."""
        source, most = self.source, min(_LOOKED_AT, len(self.source))
        # For files in blocks, take the first samples. Spreading out would decode a block for each.
        spread = most if self.reader.traits.blocks else len(source)
        found: dict[int, dict[str, Any] | Exception] = {}
        for index in (turn * spread // most for turn in range(most)):
            try:
                found[index] = self.reader.named(source[index])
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
        seen: dict[str, list[Any]] = {}
        for parts in self.sound:
            for name, value in parts.items():
                seen.setdefault(name, []).append(value)
        schema = self.reader.schema() or dict.fromkeys(seen)
        return [field or _of_values(name, seen.get(name, [])) for name, field in schema.items()]


def _bytes(value: Any) -> int:
    """Return the bytes of the values alone, without those of Python's objects."""
    if isinstance(value, str):
        return len(value.encode(errors="replace"))
    if isinstance(value, bytes):
        return len(value)
    if isinstance(value, (np.ndarray, np.generic, int, float)):
        array = np.asarray(value)
        return size_in_bytes(array) if array.dtype.hasobject else array.nbytes
    if isinstance(value, (list, tuple, dict)):
        return sum(map(_bytes, value if isinstance(value, list) else _trees.leaves(value)))
    return 0 if value is None else size_in_bytes(value)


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
