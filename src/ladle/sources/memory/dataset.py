"""Reads a user's object that has `__len__` and `__getitem__`."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ladle._keys import Ids
from ladle.sources.memory.array import plain_bytes
from ladle.sources.memory.library_readers import LibraryReader
from ladle.sources.memory.stored_samples import dataset_checksum
from ladle.sources.reader import Gather, Reader
from ladle.sources.schema.forms import Forms
from ladle.sources.traits import Traits

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ladle.sources.schema.whole_column import ColumnRequest


class Dataset(Reader):
    """Reads a user's dataset or list. `as_reader` makes it when no other reader fits.

    The user's code runs on whichever thread or process reads. Only a dataset that has a
    `LibraryReader` can be gathered. `forms` is given when the dataset is a data frame's column.
    """

    def __init__(self, dataset: Any, forms: Forms = None) -> None:
        self.dataset, self._forms = dataset, forms
        self._length = len(dataset)
        self._bulk = callable(getattr(dataset, "__getitems__", None))
        self._library_reader = LibraryReader.into(dataset)

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(
            self._library_reader and self._library_reader.layout(self.dataset), self._bulk
        )

    @property
    def can_change_forms(self) -> bool:
        """Whether the dataset's library lets the user change its format at any time."""
        return self._library_reader is not None

    def forms(self) -> Forms:
        return self._library_reader.forms(self.dataset) if self._library_reader else self._forms

    def shown_columns(self) -> dict[Any, str] | None:
        tables = self._library_reader and self._library_reader.tables()
        return tables.shown_columns(self.dataset) if tables else None

    def column(self, request: "ColumnRequest", ids: Ids) -> "NDArray[Any]":
        tables = self._library_reader and self._library_reader.tables()
        if not tables:
            return super().column(request, ids)
        values: NDArray[Any] = tables.named_column(self.dataset, request, ids)
        return values

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> Any:
        return self.read_many([index])[0] if self._bulk else self.dataset[index]

    def read_function(self) -> Callable[[int], Any]:
        return self.read if self._bulk else self.dataset.__getitem__

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        if not self._bulk:
            return super().read_many(ids)
        samples: Sequence[Any] = self.dataset.__getitems__(list(ids))
        if isinstance(samples, Mapping) or len(samples) != len(ids):
            raise ValueError(
                f"__getitems__ returned a {type(samples).__name__} of length {len(samples)} for "
                f"{len(ids)} ids. Return a list with one sample for each id."
            )
        return samples

    def gatherer(self) -> Gather:
        assert self._library_reader is not None
        return partial(self._library_reader.gather, self.dataset)

    def open(self, worker: int, closing: ExitStack) -> Reader:
        if not any(hasattr(type(self.dataset), hook) for hook in ("open_worker", "close_worker")):
            return self
        # A shallow copy gives each thread its own handles, and keeps the original picklable.
        own = copy.copy(self.dataset)
        if hasattr(own, "open_worker"):
            own.open_worker(worker)
        if hasattr(own, "close_worker"):
            closing.callback(own.close_worker)
        return Dataset(own)

    def cache_identity(self) -> list[Any]:
        return [self.dataset]

    def probe(self, index: int) -> bytes:
        content = plain_bytes(self.dataset[index]) if type(self.dataset) is list else b""
        return b"%d:%s" % (index, content)

    def checksum(self) -> int:
        return dataset_checksum(self.dataset, len(self))

    def __repr__(self) -> str:
        return f"{type(self.dataset).__name__}[{len(self)}]"
