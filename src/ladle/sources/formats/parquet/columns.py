"""Chooses one type and form for each column, over all the Parquet files of a source.

The footers are used first. Facts that they lack are read from the first row groups, for all the
columns at once, so that the cost stays linear in the number of columns.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle.sources.formats.columnar.columns import Column, as_asked, common_type, is_python, settled
from ladle.sources.formats.parquet.footer import Footer
from ladle.sources.formats.parquet.surveys import Remember, Surveyor
from ladle.sources.schema.arrow_forms import (
    number_paths,
)
from ladle.sources.schema.arrow_types import (
    Path,
    Survey,
    arrow,
    bare,
    innermost,
    is_exact,
    is_list,
)
from ladle.sources.schema.column_type import PYTHON, TEXT, ColumnType, column_type_of

# Row groups are surveyed until they hold this many bytes of the columns in question.
SURVEYED_BYTES = 2**26
_VARIES = Survey(lengths=(frozenset({0}),))


def surveyor_of(footers: list[Footer], remember: Remember) -> Surveyor:
    return Surveyor([footer for footer in footers if footer.rows.any()], SURVEYED_BYTES, remember)


def stored(
    names: list[str], footers: list[Footer], asked: Mapping[str, ColumnType], surveyor: Surveyor
) -> dict[str, Column]:
    """Choose how to read each column of the files. `asked` has the column types from `dtypes`."""
    filled = [footer for footer in footers if footer.rows.any()]
    schemas, every_schema = _one_a_schema(filled), _one_a_schema(footers)
    kinds: dict[str, Any] = {}
    for name in names:
        try:
            kinds[name] = type_in(name, schemas or every_schema)
        except FormatError:
            if name not in asked:
                raise
    typed = {name: kind for name, kind in kinds.items() if asked.get(name) not in (TEXT, PYTHON)}
    lists = [name for name, kind in typed.items() if _holds_lists(kind)]
    heads = surveyor.first_rows(lists) if filled and lists else None
    guesses = {name: _guess(name, kind, filled, heads) for name, kind in typed.items()}
    column_types = {name: as_asked(guesses.get(name), asked.get(name)) for name in names}
    surveys = _surveys(kinds, column_types, filled, asked, surveyor)
    columns = {}
    for name in names:
        kind, column_type, wish = kinds.get(name), column_types[name], asked.get(name)
        weighed = column_type
        if name in typed and len(filled) < len(footers):
            # Files without rows still count for the size estimate, which decides ids.
            with suppress(FormatError, KeyError):
                every = type_in(name, every_schema)
                weighed = as_asked(_guess(name, every, footers, heads), wish)
        if name in typed and (seen := surveys.get((name,))) and not is_python(kind):
            surveyed = column_type_of(kind, seen.gaps, seen.shape())
            column_type = as_asked(surveyed, wish)
        types = {footer.types[name] for footer in schemas}
        column = settled(name, kind, types, column_type, wish, surveys)
        columns[name] = column._replace(weighed=weighed)
    return columns


def _surveys(
    kinds: Mapping[str, Any],
    column_types: Mapping[str, ColumnType],
    footers: list[Footer],
    asked: Mapping[str, ColumnType],
    surveyor: Surveyor,
) -> dict[Path, Survey]:
    """Survey the numbers within Python values, and each other column whose type is in doubt."""
    surveys: dict[Path, Survey] = {}
    doubts: dict[bool, dict[Path, int]] = {False: {}, True: {}}
    for name, kind in kinds.items():
        column_type = column_types[name]
        if column_type == TEXT or (column_type != PYTHON and is_python(kind)):
            continue
        for path, own in (
            number_paths(kind, (name,)).items() if column_type == PYTHON else [((name,), kind)]
        ):
            inner, depth = innermost(own, views=True)
            gaps = any(path in footer.gaps or path not in footer.sizes for footer in footers)
            untold = any(path in footer.untold for footer in footers)
            if column_type == PYTHON:
                doubt = (
                    depth > 0 or untold or (gaps and is_exact(inner) and inner != arrow().bool_())
                )
                # Beyond the survey, the footers still tell whether lists have gaps or vary.
                surveys[path] = Survey(gaps and not depth, (frozenset(),) * depth)
            elif not depth:
                doubt = untold and not gaps and is_exact(inner) and name not in asked
            else:
                varies = column_type.is_fixed and (gaps or untold or not _has_fixed_size(own))
                doubt = varies or (is_exact(inner) and (gaps or untold) and name not in asked)
            if doubt:
                doubts[asked.get(name) == PYTHON][path] = depth
                if column_type != PYTHON:
                    surveys[path] = Survey() if column_type.is_fixed else _VARIES
    for every, depths in doubts.items():
        for path, seen in surveyor.fields(depths, every=every).items():
            surveys[path] |= seen
        for path, depth in depths.items():
            shape = surveys[path].shape()
            if depth and not (shape and len(shape) == depth and _counts_fit(path, shape, footers)):
                surveys[path] |= _VARIES
    return surveys


def _one_a_schema(footers: list[Footer]) -> list[Footer]:
    return list({id(footer.types): footer for footer in footers}.values())


def type_in(name: str, footers: list[Footer]) -> Any:
    """Return the Arrow type that holds a column's values in all these files."""
    return common_type(name, {footer.types[name]: footer.file for footer in footers})


def _guess(
    name: str, kind: Any, footers: list[Footer], heads: Mapping[str, Survey] | None
) -> ColumnType:
    """Choose a column type by footers and first rows alone. It decides ids, in every release."""
    path, null = (name,), arrow().null()
    gaps = any(path in footer.gaps or footer.types[name] == null for footer in footers)
    if not _holds_lists(kind):
        return column_type_of(kind, gaps, ())
    if heads is None:
        return PYTHON
    # A footer counts an empty list as a missing value, and does not tell the lengths of lists.
    seen = heads[name]
    shape = seen.shape()
    if not shape or not _counts_fit(path, shape, [own for own in footers if own.rows.any()]):
        return column_type_of(kind, seen.gaps, None)
    return column_type_of(kind, gaps, None if gaps and not seen.gaps else shape)


def _counts_fit(path: Path, shape: tuple[int, ...], footers: list[Footer]) -> bool:
    """Tell whether each row group holds as many values as rows of this shape would."""
    if not all(path in footer.sizes for footer in footers):
        return False
    counts = np.concatenate([footer.sizes[path][0] for footer in footers])
    return np.array_equal(counts, np.concatenate([own.rows for own in footers]) * math.prod(shape))


def _holds_lists(kind: Any) -> bool:
    """Tell whether a type is a list of numbers, whose column type depends on the lists' lengths."""
    return innermost(kind)[1] > 0 and not is_python(kind)


def _has_fixed_size(kind: Any) -> bool:
    while arrow().types.is_fixed_size_list(kind := bare(kind)):
        kind = kind.value_type
    return not is_list(kind)
