"""Gathers batches straight from the storage of Hugging Face and HDF5 datasets."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ladle._errors import StateError
from ladle._keys import Ids
from ladle.sources.reader import Gather
from ladle.sources.schema.forms import Forms

# Wanted rows are read as one slice if they are at least this share of it.
_DENSE = 0.25
_LIBRARIES = {
    ("h5py._hl.dataset", "Dataset"): "h5py",
    ("datasets.arrow_dataset", "Dataset"): "datasets",
}


# A layout, and the function that makes a gatherer for the dataset.
GatherPlan = tuple[object, Callable[[Any], Gather]]


class LibraryReader:
    """The fast path of a `Dataset` that wraps a Hugging Face or h5py dataset.

    It gathers only where the batch is known to equal what collating the rows would give. Otherwise
    `layout` returns None, and rows are read one by one. It is not itself a `Reader`.
    """

    def __init__(self, library: str) -> None:
        self._library = library
        self._format: object = ()
        self._plan: GatherPlan | None = None
        self._gather: Gather | None = None
        # The format for which the forms were found, and the forms.
        self._formed: tuple[object, Forms] = ((), None)

    @classmethod
    def into(cls, dataset: Any) -> "LibraryReader | None":
        # Match the exact class, since a subclass may return any rows.
        library = _LIBRARIES.get((type(dataset).__module__, type(dataset).__name__))
        if library == "datasets":
            _hugging_face().check_types(dataset)
        return None if library is None else cls(library)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gather": None}

    def layout(self, dataset: Any) -> object:
        # `set_format` and `set_transform` may be called at any time.
        if (now := getattr(dataset, "format", None)) != self._format:
            find = _hdf5 if self._library == "h5py" else _hugging_face().gather_plan
            self._plan, self._gather = find(dataset) if len(dataset) else None, None
            self._format = now
        return self._plan and self._plan[0]

    def forms(self, dataset: Any) -> Forms:
        if self._library == "datasets" and (now := dataset.format) != self._formed[0]:
            self._formed = now, _hugging_face().forms_of(dataset)
        return self._formed[1]

    def tables(self) -> Any:
        """Return the module that reads the library's named columns, or None if it has none."""
        return _hugging_face() if self._library == "datasets" else None

    def gather(self, dataset: Any, ids: Ids) -> Any:
        if self.layout(dataset) is None or self._plan is None:
            raise StateError(
                "The dataset's format was changed while a loader was reading it by column. Set "
                "the format or the transform first, and then make the loader."
            )
        gather = self._gather = self._gather or self._plan[1](dataset)
        return gather(ids)


def _hugging_face() -> Any:
    # Imported here, to keep `import ladle` quick.
    from ladle.sources.memory import hugging_face

    return hugging_face


def _hdf5(dataset: Any) -> GatherPlan | None:
    dtype = dataset.dtype
    if dtype.kind not in "biufc" or not dtype.isnative or not dataset.size:
        return None
    return (dtype, dataset.shape[1:]), _hdf5_gatherer


def _hdf5_gatherer(dataset: Any) -> Gather:
    from ladle.sources.io.maps import map_file

    file, offset = dataset.file, dataset.id.get_offset()
    as_stored = dataset.id.get_type() == sys.modules["h5py"].h5t.py_create(dataset.dtype)
    still = file.mode == "r" and file.driver == "sec2" and not file.swmr_mode
    if offset is None or file.userblock_size or not (as_stored and still):
        return partial(_read_rows, dataset)
    mapped = map_file(file.id.get_vfd_handle(), offset + dataset.nbytes)[offset:]
    # As bytes, since the values need not be aligned.
    rows, dtype, shape = mapped.reshape(len(dataset), -1), dataset.dtype, dataset.shape[1:]
    return lambda ids: rows.take(ids, axis=0).view(dtype).reshape(len(ids), *shape)


def _read_rows(dataset: Any, ids: Ids) -> Any:
    """Read the rows in one call, for which HDF5 needs the ids in increasing order."""
    wanted, rows = np.unique(ids, return_inverse=True)
    low, high = int(wanted[0]), int(wanted[-1]) + 1
    if len(wanted) >= _DENSE * (high - low):
        return np.take(dataset[low:high], ids - low, axis=0)
    return np.take(dataset[wanted], rows, axis=0)
