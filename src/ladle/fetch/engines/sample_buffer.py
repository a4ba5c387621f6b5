"""Stores the samples of an echo or a stream between their load and their last use."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.fetch.samples.collate import collate_rows
from ladle.fetch.samples.columnar import ColumnarSamples, Layout

_FIRST_PLACES = 1024


class SampleBuffer:
    """Numbered places, each for one sample. `LoadTracker` fills them on the training thread.

    A place is reserved when its load is requested, and filled when the load arrives. Samples are
    stored by column while they share one layout. Once one differs, all are stored as objects.

    Attributes:
        chunk: for each place, the number of the chunk that fills it.
        row: for each place, its row in that chunk.
        used: for each place, whether a batch has used the sample.
    """

    def __init__(self) -> None:
        self.chunk, self.row = np.zeros(0, np.int64), np.zeros(0, np.int64)
        self.used = np.zeros(0, bool)
        self._free: list[int] = []
        self._layout: Layout | None = None
        self._columns: list[NDArray[Any]] = []
        self._objects: NDArray[Any] | None = None

    @property
    def by_column(self) -> bool:
        return self._layout is not None

    def reserve(self, count: int) -> list[int]:
        if len(self._free) < count:
            self._grow(max(count, len(self.chunk) // 4, _FIRST_PLACES))
        places = self._free[-count:]
        del self._free[-count:]
        return places

    def clear(self, places: Ids) -> None:
        self._free += places.tolist()
        self.used[places] = False
        for column in self._columns if self._objects is None else [self._objects]:
            if column.dtype.hasobject:
                column[places] = None

    def fill(self, places: Ids, rows: Ids, samples: ColumnarSamples | list[Any]) -> None:
        """Store the given `rows` of a task's result at `places`."""
        if isinstance(samples, ColumnarSamples) and self._objects is None and self._layout is None:
            self._layout, size = samples.layout, len(self.chunk)
            leaf_types = [
                leaf_type or (np.dtype(object), ()) for leaf_type in samples.layout.leaf_types
            ]
            self._columns = [np.empty((size, *shape), dtype) for dtype, shape in leaf_types]
        if (
            isinstance(samples, ColumnarSamples)
            and self._layout
            and samples.layout[0] == self._layout[0]
        ):
            for column, values in zip(self._columns, samples.columns, strict=True):
                column[places] = (_objects(values) if isinstance(values, list) else values)[rows]
            return
        if self._objects is None:
            self._objects = np.empty(len(self.chunk), object)
            if self._layout is not None:
                taken = np.setdiff1d(np.arange(len(self.chunk)), self._free)
                self._objects[taken] = _objects(self._table(taken).samples(0, len(taken)))
            self._layout, self._columns = None, []
        if isinstance(samples, ColumnarSamples):
            samples = samples.samples(0, int(rows.max()) + 1)
        self._objects[places] = _objects(samples)[rows]

    def samples(self, places: Ids) -> list[Any]:
        """Return samples that are stored as objects, with None for any that has not arrived."""
        return [None] * len(places) if self._objects is None else self._objects[places].tolist()

    def take(self, places: Ids) -> ColumnarSamples | list[Any]:
        """Return the samples at `places`, in a form that outlasts the reuse of those places."""
        return self._table(places) if self.by_column else self.samples(places)

    def batch(self, places: Ids, ids: Ids) -> Any:
        """Collate the samples at `places`, repeating them as padding up to the length of `ids`."""
        layout = self._layout
        if layout is None:
            return collate_rows(self.samples(places), ids.tolist())
        places = places if len(places) == len(ids) else np.resize(places, len(ids))
        columns = [column.take(places, 0) for column in self._columns]
        for number, leaf_type in enumerate(layout.leaf_types):
            if leaf_type is None:
                values = columns[number].tolist()
                columns[number] = layout.collate(number, values, ids.tolist())
        return layout.build(columns)

    def _table(self, places: Ids) -> ColumnarSamples:
        assert self._layout is not None
        taken = [column.take(places, 0) for column in self._columns]
        pairs = zip(taken, self._layout.leaf_types, strict=True)
        return ColumnarSamples(
            self._layout, [column if leaf_type else column.tolist() for column, leaf_type in pairs]
        )

    def _grow(self, more: int) -> None:
        size = len(self.chunk)
        self._free[:0] = range(size + more - 1, size - 1, -1)
        self.chunk, self.row, self.used = (
            _longer(one, more) for one in (self.chunk, self.row, self.used)
        )
        self._columns = [_longer(column, more) for column in self._columns]
        self._objects = None if self._objects is None else _longer(self._objects, more)


def _longer(array: NDArray[Any], more: int) -> NDArray[Any]:
    longer = np.zeros((len(array) + more, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


def _objects(values: list[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))
