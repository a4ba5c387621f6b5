"""Defines what the readers of files tell the `ladle` command about them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.io.files import File
from ladle.sources.reader import Reader
from ladle.sources.schema.column_type import ColumnType


class Field(NamedTuple):
    """One part of a sample, as the `ladle` command lists it. A None in its shape varies."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # None if the number of axes varies too


class FileReader(Reader):
    """The base of readers of files. Its methods list files, fields and damage for the command."""

    @abstractmethod
    def all_files(self) -> Iterable[File]: ...

    def stored_bytes(self) -> Ids:
        """Return the bytes that are read from the files for each of `traits.blocks`.

        A reader that has no blocks gives one number, for all its samples. By default the files'
        bytes are spread over the blocks by their decoded sizes.
        """
        total, blocks = sum(file.size for file in self.all_files()), self.traits.blocks
        weights = np.ones(1) if blocks is None else blocks.nbytes / max(1, blocks.nbytes.sum())
        return np.rint(total * weights).astype(np.int64)

    def schema(self) -> Mapping[str, Field | None]:
        """Return the fields that the files declare. None is one that only its values can tell."""
        return {}

    def named(self, sample: Any) -> dict[str, Any]:
        """Return the parts of a sample by name."""
        return sample if isinstance(sample, dict) else {"": sample}

    def known_damage(self) -> dict[int, FormatError]:
        """Return, by id, the damage that indexing has found."""
        return {}

    def unread_damage(self) -> Iterator[tuple[range, FormatError]]:
        """Check the checksums that reading passes over, and yield the ids that fail them."""
        return iter(())


def field_of(name: str, column_type: ColumnType) -> Field | None:
    if column_type.is_fixed or column_type.shape == "ragged":
        return Field(
            name, str(column_type.dtype), column_type.shape if column_type.is_fixed else (None,)
        )
    return None
