"""Quicker ways into Hugging Face and HDF5 datasets, whose rows decide what a batch must be."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ladle import backends
from ladle._errors import StateError
from ladle._keys import Ids
from ladle.sources.arrow_types import arrow, check_nesting, field_at, survey
from ladle.sources.base import Gather
from ladle.sources.cells import TEXT, Cell, cell_of
from ladle.sources.forms import RECORDS, Fields, Form, Forms, form_of_column, number_paths

# Wanted rows are read as one slice if they are at least this share of it.
_DENSE = 0.25
# Of a Hugging Face dataset, each worker copies at most this much for quicker reading.
_COPIED_BYTES = 2**23
_LIBRARIES = {
    ("h5py._hl.dataset", "Dataset"): "h5py",
    ("datasets.arrow_dataset", "Dataset"): "datasets",
}
_PLAIN_FEATURES = ("Value", "ClassLabel")
_LIST_FEATURES = ("List", "LargeList", "Sequence")


# A layout, and the function that makes a gatherer for the dataset.
_Way = tuple[object, Callable[[Any], Gather]]


class Shortcut:
    """Gathers just what collating a dataset's rows gives, where that can be known."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._format: object = ()
        self._way: _Way | None = None
        self._gather: Gather | None = None
        # The format for which the forms were found, and the forms.
        self._formed: tuple[object, Forms] = ((), None)

    @classmethod
    def into(cls, dataset: Any) -> "Shortcut | None":
        # Not into a subclass, whose rows may be anything.
        library = _LIBRARIES.get((type(dataset).__module__, type(dataset).__name__))
        if library == "datasets":
            for field in dataset.data.schema:
                check_nesting(field.type, f"The dataset's column {field.name!r}")
        return None if library is None else cls(library)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_gather": None}

    def layout(self, dataset: Any) -> object:
        # `set_format` and `set_transform` may be called at any time.
        if (now := getattr(dataset, "format", None)) != self._format:
            find = _hdf5 if self._library == "h5py" else _hugging_face
            self._way, self._gather = find(dataset) if len(dataset) else None, None
            self._format = now
        return self._way and self._way[0]

    def forms(self, dataset: Any) -> Forms:
        if self._library == "datasets" and (now := dataset.format) != self._formed[0]:
            self._formed = now, _hugging_face_forms(dataset)
        return self._formed[1]

    def gather(self, dataset: Any, ids: Ids) -> Any:
        if self.layout(dataset) is None or self._way is None:
            raise StateError(
                "The dataset's format was changed while a loader was reading it by column. Set "
                "the format or the transform first, and then make the loader."
            )
        gather = self._gather = self._gather or self._way[1](dataset)
        return gather(ids)


def _hdf5(dataset: Any) -> _Way | None:
    dtype = dataset.dtype
    if dtype.kind not in "biufc" or not dtype.isnative or not dataset.size:
        return None
    return (dtype, dataset.shape[1:]), _hdf5_gatherer


def _hdf5_gatherer(dataset: Any) -> Gather:
    from ladle.sources.formats.maps import map_file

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
    """Read in one call, for which HDF5 wants rising ids."""
    wanted, rows = np.unique(ids, return_inverse=True)
    low, high = int(wanted[0]), int(wanted[-1]) + 1
    if len(wanted) >= _DENSE * (high - low):
        return np.take(dataset[low:high], ids - low, axis=0)
    return np.take(dataset[wanted], rows, axis=0)


def _hugging_face(dataset: Any) -> _Way | None:
    form = dataset.format
    if form["type"] not in (None, "numpy", "torch") or form["format_kwargs"]:
        return None
    known = hasattr(dataset, "_indices") and hasattr(dataset, "__getitems__")
    if not known or not all(map(_is_plain, dataset.features.values())):
        return None
    cells = {}
    # The first row shows which columns the format gives, and in which types.
    for name, value in dataset.__getitems__([0])[0].items():
        column = dataset.data[name]
        gaps, cell = (seen := survey(column)).gaps, cell_of(column.type, seen.gaps, seen.shape())
        if cell == TEXT and type(value) in (str, bytes) and not gaps:
            cells[name] = cell
            continue
        # Python's ints above 2**63 make a batch's type depend on its values.
        if gaps or not cell.is_fixed or cell.dtype.kind not in "biuf" or cell.dtype == np.uint64:
            return None
        row = backends.to_numpy(value) if backends.is_tensor(value) else np.asarray(value)
        if row.shape != cell.shape or row.dtype.kind not in "biuf":
            return None
        cells[name] = Cell(row.dtype, row.shape)
    layout = (dict, tuple(cells), tuple(cells.values()))
    return (layout, partial(_hugging_face_gatherer, cells)) if cells else None


def _hugging_face_forms(dataset: Any) -> Forms:
    """Return the forms of a dataset's columns, unless its rows are a transform's."""
    form = dataset.format
    if form["type"] not in (None, "numpy", "torch") or not hasattr(dataset, "_indices"):
        return None
    chosen = None
    if dataset._indices is not None:
        chosen = np.zeros(dataset.data.num_rows, bool)
        chosen[dataset._indices.column(0).to_numpy()] = True
    shown, forms = set(form["columns"] or ()), {}
    for name, feature in dataset.features.items():
        if name in shown or form["output_all_columns"]:
            formatted = form["type"] is not None and name in shown
            forms[name] = _feature_form(feature, dataset.data[name], chosen, formatted)
    return Fields(forms)


def _feature_form(feature: Any, column: Any, chosen: Any, formatted: bool) -> Forms:
    """`chosen` marks the rows that the dataset shows. `formatted` rows are arrays or tensors."""
    if isinstance(feature, dict):
        forms = {
            name: _feature_form(own, field_at(column, (name,)), chosen, formatted)
            for name, own in feature.items()
        }
        return Fields(forms, is_record=True) if forms else Form("list")
    if not _is_plain(feature):
        while type(feature).__name__ in _LIST_FEATURES:
            feature = feature.feature
        return RECORDS if isinstance(feature, dict) else None
    form = form_of_column(column)
    assert isinstance(form, Form)
    if not number_paths(column.type, ()):
        return None if formatted else form._replace(natural=not column.type.num_fields)
    regular = form.kind == "array" and not survey(column).gaps
    if not regular and chosen is not None:
        # The rows that made the column irregular may have been filtered out.
        column = column.filter(arrow().array(chosen))
        form = form_of_column(column)
        assert isinstance(form, Form)
        regular = form.kind == "array" and not survey(column).gaps
    if formatted:
        # The format chooses the type of the numbers.
        return None if regular else form if form.kind == "array" else Form("ragged")
    return form._replace(natural=regular and form.dtype != np.uint64)


def _is_plain(feature: Any) -> bool:
    """Tell a feature that is handed over as it is stored from one that is decoded."""
    kind = type(feature).__name__
    return _is_plain(feature.feature) if kind in _LIST_FEATURES else kind in _PLAIN_FEATURES


def _hugging_face_gatherer(cells: dict[str, Any], dataset: Any) -> Gather:
    from ladle.sources.frames import arrow_column

    room = _COPIED_BYTES // len(cells)
    gathers = {name: arrow_column(dataset.data[name], name, room)._gatherer() for name in cells}
    # Left by `shuffle`, `select`, `filter` and `train_test_split`.
    chosen = None if dataset._indices is None else dataset._indices.column(0).to_numpy()

    def gather(ids: Ids) -> dict[str, Any]:
        rows = ids if chosen is None else chosen[ids].astype(np.int64)
        batch = {name: column(rows) for name, column in gathers.items()}
        for name, cell in cells.items():
            if cell.is_fixed:
                batch[name] = batch[name].astype(cell.dtype, copy=False)
        return batch

    return gather
