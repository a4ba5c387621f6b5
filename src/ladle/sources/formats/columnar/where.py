"""Turns the argument `where` into an Arrow expression, and evaluates it on rows and on bounds."""

import math
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, reduce
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle.sources.formats.columnar.columns import comparable
from ladle.sources.schema.arrow_types import arrow, bare, paths_of, plain
from ladle.sources.schema.whole_column import listed, missing

_EXAMPLES = "{'lang': ['en', 'de']} or pyarrow.compute.field('score') > 0.5"


def check_where(where: Any) -> None:
    """Refuse a `where` of the wrong kind, before any file is opened."""
    if not (where is None or isinstance(where, (Mapping, arrow("compute").Expression))):
        raise TypeError(f"where is {where!r:.80}. Give a dict or an expression, as in {_EXAMPLES}.")


class Condition:
    """A `where` that has been checked against the columns of some files.

    Attributes:
        expression: true for the rows to keep.
        schema: the columns that it refers to, each in the type that holds it in all the files.
    """

    def __init__(self, where: Any, names: Sequence[str], type_of: Callable[[str], Any]) -> None:
        """`names` lists all the columns. `type_of` may raise for a column with no usable type."""
        pa = arrow()

        def field(name: str) -> Any:
            return pa.field(name, comparable(bare(type_of(name))))

        if isinstance(where, Mapping):
            if absent := [name for name in where if name not in names]:
                raise missing("For `where`, the table", absent[0], names)
            self.schema = pa.schema(map(field, where))
            self.expression = all_of(_one_of(own, where[own.name]) for own in self.schema)
        else:
            self.expression, self.schema = where, _referred_to(where, names, field)
        if (kind := _result_type(self.expression, self.schema)) != pa.bool_():
            raise TypeError(f"where gives {kind}, not True or False. Compare, as in {_EXAMPLES}.")

    def identity(self) -> list[str]:
        """Return JSON values that identify the condition. Its text could be cut, so is not used."""
        return [sha256(pickle.dumps(self.expression, 4)).hexdigest(), str(self.schema.types)]

    def holds(self, columns: Mapping[str, Any], rows: int, path: str) -> NDArray[np.bool_]:
        """Tell for each row of a file whether to keep it. A missing result counts as False."""
        with _explaining(f"where cannot be applied to {path}"):
            arrays = [plain(columns[own.name]).cast(own.type) for own in self.schema]
            # A table without columns would have no rows.
            table = arrow().table(arrays or [arrow().nulls(rows)], self.schema.names or [""])
            result = _evaluated(self.expression, table)
        return np.asarray(result.fill_null(False).to_numpy(), bool)

    def may_hold(self, guarantees: Sequence[Any]) -> list[int]:
        """Return the indices of the `guarantees` that allow a match. Each describes some rows."""
        # Pyarrow prunes only files, so give each guarantee a dummy file, which is never opened.
        dataset = arrow("dataset").FileSystemDataset.from_paths(
            list(map(str, range(len(guarantees)))),
            self.schema,
            arrow("dataset").IpcFileFormat(),
            arrow("fs").LocalFileSystem(),
            list(guarantees),
        )
        return [int(fragment.path) for fragment in dataset.get_fragments(self.expression)]

    @cached_property
    def trusts_bounds(self) -> bool:
        """Whether min/max statistics may be used. They omit NaN, so not if a NaN could match."""
        pa, field = arrow(), arrow("compute").field
        leaves = (paths_of(own.type, (own.name,)).items() for own in self.schema)
        nans = [
            field(*path) == pa.scalar(math.nan).cast(kind)
            for found in leaves
            for path, kind in found
            if pa.types.is_floating(kind)
        ]
        try:
            return not (nans and self.may_hold(nans))
        except pa.ArrowException:  # It cannot compare every type of float.
            return False


def all_of(expressions: Iterable[Any]) -> Any:
    return reduce(operator.and_, list(expressions) or [arrow("compute").scalar(True)])


def _one_of(field: Any, wanted: Any) -> Any:
    """Return the expression for one entry of a dict."""
    pa, compute = arrow(), arrow("compute")
    several = isinstance(wanted, Iterable) and not isinstance(wanted, (str, bytes, Mapping))
    column, tests = compute.field(field.name), []
    with _explaining(f"where[{field.name!r}] is {wanted!r:.80}, and the column is {field.type}"):
        values = _array(wanted if several else [wanted], field.type)
        if values.null_count:
            tests.append(column.is_null())
        if len(values := values.drop_null()) and not pa.types.is_null(field.type):
            cast = values.cast(field.type)
            # A cast would take 2 for True, and noon for its day.
            coarse = pa.types.is_boolean(field.type) or pa.types.is_date(field.type)
            if coarse and values.type != pa.string() and not cast.cast(values.type).equals(values):
                raise ValueError("the column cannot hold that")
            if pa.types.is_floating(field.type) and compute.any(compute.is_nan(cast)).as_py():
                tests.append(column.is_nan())
            tests.append(column == cast[0] if len(cast) == 1 else column.isin(cast))
    return reduce(operator.or_, tests or [compute.scalar(False)])


def _array(values: Any, kind: Any) -> Any:
    pa = arrow()
    if isinstance(values, (pa.Array, pa.ChunkedArray)):
        return plain(
            pa.chunked_array(values if hasattr(values, "chunks") else [values]).combine_chunks()
        )
    if isinstance(values, np.ndarray) and not values.dtype.hasobject:
        return pa.array(values)
    # A set is sorted, so that each process asks for the same index.
    given = sorted(values, key=repr) if isinstance(values, (set, frozenset)) else list(values)
    if given and all(isinstance(own, np.datetime64) for own in given):
        return pa.array(np.array(given))
    try:
        return pa.array(given)
    except OverflowError:  # Pyarrow takes any whole number for an int64.
        return pa.array(given, kind)


def _referred_to(expression: Any, names: Sequence[str], field: Callable[[str], Any]) -> Any:
    """Return the columns of an expression, which pyarrow does not list."""
    pa, text = arrow(), str(expression)
    if "FieldPath(" in text:
        raise ValueError(f"where is {text:.200}, which numbers a column. Use the column's name.")
    fields, unfit = [], []
    for name in (name for name in names if name in text):
        try:
            fields.append(field(name))
        except (FormatError, ValueError) as error:
            unfit.append(error)
    try:
        _result_type(expression, pa.schema(fields))
    except ValueError as error:
        raise (unfit or [ValueError(f"{error} The columns are {listed(names)}.")])[0] from None
    # A name may occur in the text by chance. Keep those without which the expression fails.
    for own in list(fields):
        try:
            _result_type(expression, pa.schema(rest := [one for one in fields if one is not own]))
        except ValueError:
            continue
        fields = rest
    return pa.schema(fields)


def _result_type(expression: Any, schema: Any) -> Any:
    with _explaining(f"where is {expression!s:.200}, which does not fit the files"):
        return _evaluated(expression, arrow().Table.from_batches([], schema)).type


def _evaluated(expression: Any, table: Any) -> Any:
    dataset = arrow("dataset").InMemoryDataset(table)
    return dataset.to_table(columns={"kept": expression}, use_threads=False)["kept"]


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, NotImplementedError, OverflowError) as error:
        reason = str(error).partition(" in " if "No match" in str(error) else "\n")[0]
        raise ValueError(f"{problem}: {reason}. Change `where`.") from None
