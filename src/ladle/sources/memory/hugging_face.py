"""Finds the forms of a Hugging Face dataset's columns, and gathers them for `LibraryReader`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._keys import Ids
from ladle.sources.memory.frame_columns import arrow_column
from ladle.sources.memory.named_columns import as_column
from ladle.sources.reader import Gather
from ladle.sources.schema.arrow_forms import form_of_column, number_paths
from ladle.sources.schema.arrow_types import arrow, check_nesting, field_at, survey
from ladle.sources.schema.column_type import TEXT, ColumnType, column_type_of
from ladle.sources.schema.forms import RECORDS, Fields, Form, Forms
from ladle.sources.schema.whole_column import ColumnRequest, missing, spelled

# Each worker copies at most this many bytes of a dataset, for quicker reading.
_COPIED_BYTES = 2**23
_PLAIN_FEATURES = ("Value", "ClassLabel")
_LIST_FEATURES = ("List", "LargeList", "Sequence")


def check_types(dataset: Any) -> None:
    for field in dataset.data.schema:
        check_nesting(field.type, f"The dataset's column {field.name!r}")


def gather_plan(dataset: Any) -> tuple[object, Callable[[Any], Gather]] | None:
    """Return a layout and a factory of gathers. None if a gather might differ from collation."""
    form = dataset.format
    if form["type"] not in (None, "numpy", "torch") or form["format_kwargs"]:
        return None
    known = hasattr(dataset, "_indices") and hasattr(dataset, "__getitems__")
    if not known or not all(map(_is_plain, dataset.features.values())):
        return None
    column_types = {}
    # The first row shows which columns the format gives, and in which types.
    for name, value in dataset.__getitems__([0])[0].items():
        column = dataset.data[name]
        gaps, column_type = (
            (seen := survey(column)).gaps,
            column_type_of(column.type, seen.gaps, seen.shape()),
        )
        if column_type == TEXT and type(value) in (str, bytes) and not gaps:
            column_types[name] = column_type
            continue
        # Python's ints above 2**63 make a batch's type depend on its values.
        if (
            gaps
            or not column_type.is_fixed
            or column_type.dtype.kind not in "biuf"
            or column_type.dtype == np.uint64
        ):
            return None
        row = backends.to_numpy(value) if backends.is_tensor(value) else np.asarray(value)
        if row.shape != column_type.shape or row.dtype.kind not in "biuf":
            return None
        column_types[name] = ColumnType(row.dtype, row.shape)
    layout = (dict, tuple(column_types), tuple(column_types.values()))
    return (layout, partial(_gatherer, column_types)) if column_types else None


def forms_of(dataset: Any) -> Forms:
    """Return the forms of a dataset's columns, or None if a transform makes its rows."""
    form = dataset.format
    if form["type"] not in (None, "numpy", "torch") or not hasattr(dataset, "_indices"):
        return None
    chosen = None
    if dataset._indices is not None:  # noqa: SLF001
        chosen = np.zeros(dataset.data.num_rows, bool)
        chosen[dataset._indices.column(0).to_numpy()] = True  # noqa: SLF001
    shown, forms = set(form["columns"] or ()), {}
    for name, feature in dataset.features.items():
        if name in shown or form["output_all_columns"]:
            formatted = form["type"] if name in shown else None
            forms[name] = _feature_form(feature, dataset.data[name], chosen, formatted)
    return Fields(forms)


def shown_columns(dataset: Any) -> dict[Any, str]:
    """Return the type of each stored column as text, ignoring the dataset's format."""
    shown = {}
    for name in dataset.column_names:
        values = dataset.data[name]
        seen = survey(values)
        shown[name] = spelled(*column_type_of(values.type, seen.gaps, seen.shape()))
    return shown


def named_column(dataset: Any, request: ColumnRequest, ids: Ids) -> NDArray[Any]:
    """Read a column as it is stored, with no format or transform."""
    if request.name not in dataset.column_names:
        raise missing("The dataset", request.name, dataset.column_names)
    if (chosen := dataset._indices) is not None:  # noqa: SLF001
        ids = chosen.column(0).to_numpy()[ids].astype(np.int64)
    reader = arrow_column(dataset.data[request.name], f"The column {request.name!r}")
    return as_column(reader, request, ids)


def _feature_form(feature: Any, column: Any, chosen: Any, formatted: str | None) -> Forms:
    """`chosen` marks the rows that the dataset shows. `formatted` is "numpy", "torch" or None."""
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
        if formatted == "numpy" and column.type.num_fields:
            # Even lists of text come as arrays, which stack if they all have one shape.
            return None if survey(column).shape() else Form("ragged")
        return form._replace(natural=not column.type.num_fields)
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
    """Tell whether the library returns a feature as it is stored, without decoding it."""
    kind = type(feature).__name__
    return _is_plain(feature.feature) if kind in _LIST_FEATURES else kind in _PLAIN_FEATURES


def _gatherer(column_types: dict[str, Any], dataset: Any) -> Gather:
    room = _COPIED_BYTES // len(column_types)
    gathers = {
        name: arrow_column(dataset.data[name], name, room).gatherer() for name in column_types
    }
    # `shuffle`, `select`, `filter` and `train_test_split` leave their rows in `_indices`.
    chosen = None if dataset._indices is None else dataset._indices.column(0).to_numpy()  # noqa: SLF001

    def gather(ids: Ids) -> dict[str, Any]:
        rows = ids if chosen is None else chosen[ids].astype(np.int64)
        batch = {name: column(rows) for name, column in gathers.items()}
        for name, column_type in column_types.items():
            if column_type.is_fixed:
                batch[name] = batch[name].astype(column_type.dtype, copy=False)
        return batch

    return gather
