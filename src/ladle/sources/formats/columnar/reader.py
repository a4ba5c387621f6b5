"""The base of the readers of Parquet and Arrow files: columns, partitions, casts and `where`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.block_layout import blocks_of
from ladle.sources.formats.columnar import partitions
from ladle.sources.formats.columnar.columns import Column
from ladle.sources.formats.columnar.filtering import kept_rows
from ladle.sources.formats.columnar.selection import Selection
from ladle.sources.formats.columnar.where import Condition
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tabular import (
    Tabular,
    asked_dtypes,
    check_blocks_fit,
    chosen_columns,
    dtypes_of,
)
from ladle.sources.io.files import File
from ladle.sources.parts import Part
from ladle.sources.reader import Location
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.column_type import ColumnType, to_numpy, to_ragged
from ladle.sources.schema.forms import Fields, Forms
from ladle.sources.schema.ragged import Ragged

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class Arguments(NamedTuple):
    """The arguments of a source, once its files are found."""

    files: list[File]
    partitions: partitions.Partitions
    columns: list[str] | None
    dtypes: Mapping[str, Any] | None
    where: Any  # as the user gave it, or the `Selection` that it has led to
    shuffle_window: int | str
    storage: Storage


class ColumnarReader(Tabular):
    """Converts the Arrow tables that a subclass reads to NumPy, and applies `where`.

    Blocks have two numberings. *Stored* numbers count all the blocks of the files. `Tabular` sees
    only the blocks that have kept rows. A subclass's constructor calls this one, chooses the types
    of `stored_names`, and then calls `finish`.

    Attributes:
        stored_names: the columns that are read from the files, and not from their paths.
        asked: the column types that `dtypes` gives.
        filled: the numbers of the files that have rows. Only they determine the columns.
        stored_rows: the number of rows in each stored block.
        first_blocks: the stored number of each file's first block.
        numbers: the stored number of each of `blocks`.
        keys: for each partition that is read, its value in each file.
    """

    # The kind of its indexes, which number the blocks, and the advice for too large a block.
    index_kind: str
    smaller_blocks: str
    # The exceptions raised by a value that does not fit its column type.
    UNFIT = (ValueError, NotImplementedError, OverflowError)

    def __init__(self, given: Arguments, names: Sequence[list[str]], rows: Sequence[Ids]) -> None:
        """For each file, `names` has its columns, and `rows` the length of each of its blocks."""
        self._files, self._given = given.files, given
        self.stored_rows = np.concatenate(rows)
        self.first_blocks = np.append(0, np.cumsum(list(map(len, rows))))
        # Files without rows do not affect the columns, unless all files are empty.
        self.filled = [at for at, own in enumerate(rows) if own.any()] or list(range(len(rows)))
        stored = {name for at in self.filled for name in names[at]}
        self._texts = {name: own for name, own in given.partitions.items() if name not in stored}
        every = self._names = [[*names[at], *self._texts] for at in self.filled]
        if given.columns is None:
            every = [[name for name in own if not _PANDAS_INDEX.fullmatch(name)] for own in every]
        self._chosen = chosen_columns(given.columns, self._filled_files(), every)
        self.asked = asked_dtypes(given.dtypes, self._chosen)
        self.stored_names = [name for name in self._chosen if name not in self._texts]

    def finish(
        self,
        found: Mapping[str, Column],
        weigh: Callable[[dict[str, ColumnType]], Ids],
        type_of: Callable[[str], Any],
    ) -> None:
        """Choose the rows, and lay out the blocks.

        `found` has the stored columns. `weigh` gives the decoded bytes of each stored block, and
        `type_of` the common Arrow type of any stored column.
        """
        given, columns, self.keys = self._given, dict(found), {}
        for name in self._chosen:
            if name in self._texts:
                self.keys[name], columns[name] = partitions.of_folders(
                    name, self._texts[name], self.asked.get(name)
                )
        self.settled = {name: columns[name] for name in self._chosen}
        # A user who asks for a float type expects rounding, and gets no warning.
        self._warned = {name for name, own in self.asked.items() if own.dtype.kind == "f"}
        self._are_fixed = {name for name, own in self.settled.items() if own.column_type.is_fixed}
        self._selection = self._selected(given.where, type_of)
        self._given = given._replace(dtypes=dict(given.dtypes or {}), where=self._selection)
        self._names = []  # Drop them, or they would be pickled for each worker.
        rows = kept = self.stored_rows
        nbytes = weigh({name: column.weighed for name, column in self.settled.items()})
        self.numbers = np.arange(len(rows))
        if self._selection is not None:
            self.numbers = np.flatnonzero(self._selection.counts)
            rows, nbytes, kept = (
                own[self.numbers] for own in (rows, nbytes, self._selection.counts)
            )
        owners = self.first_blocks.searchsorted(self.numbers, "right") - 1
        blocks = blocks_of(kept, nbytes, given.shuffle_window)
        check_blocks_fit(blocks, self._files, owners, self.smaller_blocks)
        if self._selection is not None:
            # Only kept rows stay in memory, so only they count towards a window.
            blocks = blocks._replace(nbytes=np.ceil(nbytes * (kept / rows)).astype(np.int64))
        column_types = {name: column.column_type for name, column in self.settled.items()}
        super().__init__(self._files, column_types, blocks, owners)

    @abstractmethod
    def read_block(self, file: File, owner: int, block: int, names: list[str]) -> Any:
        """Return some columns of a block as a sound Arrow table, or raise `FormatError`.

        `file` is file number `owner`, perhaps without its cache. `block` counts within it.
        """

    @abstractmethod
    def place_of(self, owner: int, block: int) -> tuple[int, str]:
        """Return the offset of a file's block, and its name for error messages."""

    @abstractmethod
    def within_bounds(self, owner: int, condition: Condition, keys: Any) -> Collection[int]:
        """Return the blocks of a file whose statistics allow a match.

        `keys` is an expression that gives the file's partitions their values.
        """

    def _filled_files(self) -> list[File]:
        return [self._files[at] for at in self.filled]

    def _selected(self, where: Any, type_of: Callable[[str], Any]) -> Selection | None:
        if isinstance(where, Selection) or where is None:
            return where
        keys = {
            name: partitions.values_of(own, self.asked.get(name))
            for name, own in self._texts.items()
        }

        def checked_type(name: str) -> Any:
            chosen_columns([name], self._filled_files(), self._names)
            return keys[name].type if name in keys else type_of(name)

        names = list(dict.fromkeys(name for own in self._names for name in own))
        condition = Condition(where, names, checked_type)
        keys = {name: own for name, own in keys.items() if name in condition.schema.names}
        rows = np.split(self.stored_rows, self.first_blocks[1:-1])
        found = kept_rows(self, self._files, rows, condition, keys, self._given.storage)
        return Selection(found, self.stored_rows)

    def in_file(self, number: int) -> tuple[int, int]:
        """Return the file of one of `blocks`, and its number among that file's stored blocks."""
        owner = int(self.owners[number])
        return owner, int(self.numbers[number] - self.first_blocks[owner])

    def decode(self, number: int) -> Sequence[NDArray[Any] | Ragged]:
        (owner, block), stored = self.in_file(number), int(self.numbers[number])
        if self._selection is not None and stored in self._selection.damage:
            raise self._files[owner].damage(*self._selection.damage[stored])
        table = self.read_block(self._files[owner], owner, block, self.stored_names)
        mask = None if self._selection is None else self._selection.mask(stored)
        rows, columns = int(self.blocks.starts[number + 1] - self.blocks.starts[number]), []
        for name in self.column_types:
            try:
                if name in self.keys:
                    array = arrow().repeat(self.keys[name][owner], rows)
                else:
                    array = table[name] if mask is None else _masked(table[name], mask)
                columns.append(self.converted(name, array))
            except self.UNFIT as error:
                raise self.unfit(name, number, error) from None
        return columns

    def unfit(self, name: str, number: int, error: Exception) -> FormatError:
        """Return the error for a value in one of `blocks` that does not fit its column type."""
        owner, block = self.in_file(number)
        offset, part = self.place_of(owner, block)
        return self._files[owner].damage(
            offset,
            f"column {name!r} of {part} does not fit {self.column_types[name].dtype}: {error}. "
            "Give it another type in `dtypes`, such as object, or leave it out of `columns`.",
        )

    def converted(
        self, name: str, array: Any, lose: Callable[[str], None] | None = None
    ) -> NDArray[Any] | Ragged:
        column, lose = self.settled[name], lose or partial(self.warn_of_loss, name)
        if column.unit is not None:
            array = array.cast(column.unit)
        if column.column_type.shape == "ragged":
            return to_ragged(array, column.column_type.dtype, lose)
        return to_numpy(array, column.column_type, lose)

    def rounding_casts(self) -> dict[str, str]:
        """Describe each cast that may round values.

        A subclass tries these casts on opening, because a warning in a worker process would not
        reach the user.
        """
        return {
            name: f"{own.unit} {own.column_type.dtype} {own.column_type.shape}"
            for name, own in self.settled.items()
            if own.may_round and name not in self._warned
        }

    def loss_of(self, name: str, array: Any) -> str:
        losses: list[str] = []
        # A value that does not fit fails its own block, when that is read.
        with suppress(*self.UNFIT):
            self.converted(name, array, losses.append)
        return next(iter(losses), "")

    def warn_of_loss(self, name: str, loss: str) -> None:
        if name not in self._warned:
            warn(
                f"Column {name!r} is not read exactly: {loss}. To keep every digit, give it "
                "another type in `dtypes`, such as 'int64' or str."
            )
            self._warned.add(name)

    def damaged_blocks(self) -> dict[int, FormatError]:
        """Return, by their stored numbers, the blocks that are known to fail."""
        damage = self._selection.damage if self._selection else {}
        owners = self.first_blocks.searchsorted(list(damage), "right") - 1
        return {
            at: self._files[own].damage(*damage[at]) for at, own in zip(damage, owners, strict=True)
        }

    def known_damage(self) -> dict[int, FormatError]:
        errors, starts = self.damaged_blocks(), self.blocks.starts
        numbers = np.flatnonzero(np.isin(self.numbers, list(errors))).tolist()
        return {
            at: errors[self.numbers[own]] for own in numbers for at in range(*starts[own : own + 2])
        }

    def stored_ids(self, ids: Ids) -> Ids:
        """Return the ids that some samples would have without `where`."""
        if self._selection is None:
            return ids
        firsts, stored = np.cumsum(self.stored_rows) - self.stored_rows, np.empty_like(ids)
        for number, places, own in self._window_cache.runs.divide(ids):
            mask = self._selection.mask(block := int(self.numbers[number]))
            stored[places] = firsts[block] + (own if mask is None else np.flatnonzero(mask)[own])
        return stored

    def locate(self, ids: Ids) -> Location:
        starts = np.append(0, np.cumsum(self.stored_rows))[self.first_blocks]
        owners = self.owners[self._window_cache.runs.find(ids)]
        return super().locate(ids)._replace(rows=self.stored_ids(ids) - starts[owners])

    def with_columns(self, names: list[str]) -> Self:
        dtypes = dtypes_of(names, self._given.dtypes or {})
        reopen: Callable[..., Self] = type(self)
        return reopen(self._given._replace(columns=names, dtypes=dtypes))

    def forms(self) -> Forms:
        return Fields({name: column.form for name, column in self.settled.items()})

    def cache_identity(self) -> list[Any]:
        kept = [("where", self._selection.digest)] if self._selection else []
        return [*self.identity_without_where(), *kept]

    def identity_without_where(self) -> list[Any]:
        # An earlier release misread these columns. Change the key, so its caches are not used.
        mended = [name for name, column in self.settled.items() if column.renames_cache]
        return [*super().cache_identity(), *mended]

    def kept_by_file(self) -> list[str]:
        """Return a digest of the rows that `where` keeps in each file. Without `where`, none."""
        if self._selection is None:
            return []
        return [self._selection.digest_of(*own) for own in pairwise(self.first_blocks.tolist())]

    def listed_parts(self) -> list[Part]:
        if self._selection is None:
            return super().listed_parts()
        kept = Part("the rows that `where` keeps", self._selection.checksum, is_file=False)
        return [*super().listed_parts(), kept]


def _masked(column: Any, mask: NDArray[np.bool_]) -> Any:
    pa = arrow()
    try:
        return column.filter(pa.array(mask))
    except pa.ArrowNotImplementedError:  # Its `filter` does not know every nested type.
        runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
        return pa.chunked_array([own for start, stop in runs for own in column[start:stop].chunks])
