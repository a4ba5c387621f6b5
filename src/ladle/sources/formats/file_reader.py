"""The bases of all readers of files, and of their public sources."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.io.files import File
from ladle.sources.memory.named_columns import ROWS_AT_ONCE, TableSource, in_pieces
from ladle.sources.reader import Location, Reader, Source, locate
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.schema.whole_column import ColumnRequest
from ladle.sources.upcoming import Upcoming


class Field(NamedTuple):
    """One part of a sample, as the `ladle` command lists it. None in `shape` is a varying axis."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None  # None if the number of axes varies too


class FileReader(Reader):
    """The base of readers of files. It lists files, fields and damage for the `ladle` command."""

    @abstractmethod
    def all_files(self) -> Iterable[File]: ...

    def files_indexed(self, indexes: int) -> int:
        """Return how many files were read to build that many of this reader's indexes."""
        return indexes

    def file_starts(self) -> Ids:
        """Return the first id of each of `all_files()`, and then the number of samples.

        A file without samples starts where the next does. By default each file is one sample.
        """
        return np.arange(len(self) + 1)

    def locate(self, ids: Ids) -> Location:
        starts, files = self.file_starts(), list(self.all_files())
        numbers = starts.searchsorted(ids, "right") - 1
        distinct, places = np.unique(numbers, return_inverse=True)
        paths = np.array([files[number].path for number in distinct.tolist()], object)
        return Location(paths[places], ids - starts[numbers])

    def with_columns(self, names: list[str]) -> "FileReader | None":
        """Return a new reader of the same rows, with only these columns of the files.

        Raises `MissingColumn` if the files lack one. Returns None if the files are not tables.
        """
        return None

    def column(self, request: ColumnRequest, ids: Ids) -> NDArray[Any]:
        name = request.name
        if not isinstance(name, str):
            raise TypeError(f"The name of a column is {name!r:.80}. Give a string.")
        if (narrow := self.with_columns([name])) is None:
            return super().column(request, ids)
        if request.stand_ins and 0 < len(damaged := narrow.known_damage()) < len(self):
            sound = np.delete(np.arange(len(self)), list(damaged))
            ids = sound.take(sound.searchsorted(ids), mode="clip")
        if narrow.traits.lookahead and len(ids) > ROWS_AT_ONCE:
            ends = np.append(np.arange(ROWS_AT_ONCE, len(ids), ROWS_AT_ONCE), len(ids))
            narrow.expect(Upcoming(np.sort(ids, kind="stable"), ends, anew=True, sender=request))
        gather = narrow.keeping_offsets().gatherer()
        return in_pieces(lambda own: gather(own)[name], request, ids)

    def stored_bytes(self) -> Ids:
        """Return the bytes that are read from the files for each of `traits.blocks`.

        A reader that has no blocks gives one number, for all its samples. By default the files'
        bytes are spread over the blocks by their decoded sizes.
        """
        total, blocks = sum(file.size for file in self.all_files()), self.traits.blocks
        weights = np.ones(1) if blocks is None else blocks.nbytes / max(1, blocks.nbytes.sum())
        return np.rint(total * weights).astype(np.int64)

    def schema(self) -> Mapping[str, Field | None]:
        """Return the fields that the files declare. A field is None if only its values can tell."""
        return {}

    def named(self, sample: Any) -> dict[str, Any]:
        """Return the parts of a sample by name."""
        return sample if isinstance(sample, dict) else {"": sample}

    def known_damage(self) -> dict[int, FormatError]:
        """Return, by id, the damage that indexing has found."""
        return {}

    def unread_damage(self) -> Iterator[tuple[range, FormatError]]:
        """Verify the checksums that normal reading skips, and yield the ids that fail them."""
        return iter(())


F = TypeVar("F", bound=FileReader, covariant=True)


class FileSource(Source[F]):
    """The base of the public sources that read files."""

    def locate(self, ids: Any) -> Location:
        """Return `(files, rows)`: the file of each sample, and its row in that file, from 0.

        - `ids`: one id, which gives a path and an int, or an array of ids such as `batch.ids`,
          which gives two arrays.
        """
        return locate(self._reader, ids)


class TableFiles(FileSource[F], TableSource[F]):
    """The base of the public sources that read files with named columns."""


def field_of(name: str, column_type: ColumnType) -> Field | None:
    if column_type.is_fixed or column_type.shape == "ragged":
        return Field(
            name, str(column_type.dtype), column_type.shape if column_type.is_fixed else (None,)
        )
    return None
