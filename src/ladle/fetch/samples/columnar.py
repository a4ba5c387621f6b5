"""Stores samples of one structure by column, so that a batch is a view and not a copy.

`ColumnarSamples` lose nothing that default collation looks at. Cutting and joining them therefore
gives just what collating their samples would.

A slab is memory that is allocated before a read, with one array for each column. Workers write
their samples straight into it, so that the batch needs no further copy.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._casts import exact_type
from ladle._trees import MAX_DEPTH, TooDeep
from ladle.fetch.copying import private_copy
from ladle.fetch.samples.collate import as_array, collate, collate_rows, is_vector
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.on_error import Repair, Repaired
from ladle.fetch.transport.basics import LARGE_BYTES
from ladle.fetch.transport.recycling import recycled
from ladle.sources.adapt import as_reader

Slab = list[NDArray[Any] | None]  # for each column, the memory to write it to, if any
# The dtype and the shape of one row of a column. Without them the column is a list of values.
LeafType = tuple[np.dtype[Any], tuple[int, ...]] | None

_SCALARS = frozenset({int, float, bool, str, bytes})
_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")


class Layout(NamedTuple):
    """The structure that samples share, with a column and an entry of `leaf_types` per leaf."""

    signature: Any  # equal for samples that can be stored together
    template: Any  # a sample with the number of its column in place of each leaf
    paths: list[str]
    leaf_types: list[LeafType]
    depths: Sequence[int] = ()  # the containers around each column

    @property
    def row_bytes(self) -> int:
        return sum(
            leaf_type[0].itemsize * math.prod(leaf_type[1])
            for leaf_type in self.leaf_types
            if leaf_type
        )

    def collate(self, number: int, values: list[Any], ids: Sequence[int]) -> Any:
        """Collate the values of a column that is stored as a list."""
        return collate(values, ids, self.paths[number], self.depths[number])

    def build(self, values: Sequence[Any]) -> Any:
        """Return the structure of a sample, holding one value for each column."""
        return _fill(self.template, values)


class ColumnarSamples(NamedTuple):
    """The samples that one task read, with an array or a list for each column.

    `in_slab` says that they were written to the task's slab.
    """

    layout: Layout
    columns: list[Any]
    in_slab: bool = False
    failed: Mapping[int, Failure] = {}  # by row, if read by column. Such a row holds a substitute

    @classmethod
    def of_batch(cls, data: Any) -> "ColumnarSamples":
        numbers = itertools.count()
        template = _trees.map_leaves(lambda _: next(numbers), data)
        return cls(Layout(None, template, [], []), _trees.leaves(data))

    def samples(self, start: int, stop: int) -> list[Any]:
        columns = list(map(_by_row, self.columns))
        return [
            self.layout.build([column[row] for column in columns]) for row in range(start, stop)
        ]


class Unwritten:
    """A placeholder for an array in a sample. `write(out)` computes its values into `out`."""

    __slots__ = ("dtype", "shape", "write")

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], write: Callable[[NDArray[Any]], None]
    ) -> None:
        self.dtype, self.shape, self.write = dtype, shape, write


_ARRAYS = ({np.ndarray}, {Unwritten})


def written(node: Any) -> Any:
    """Return a sample with a new array in place of each `Unwritten`."""
    if type(node) is Unwritten:
        node.write(array := np.empty(node.shape, node.dtype))
        return array
    names = _labels(node)
    if names is None:
        return node
    return _trees.rebuild(node, names, list(map(written, _trees.children(node, names))))


def tabulate(
    groups: Iterator[list[Any]],
    count: int,
    expected: Layout | None,
    slab: Slab,
    *,
    unwritten: bool = False,
) -> ColumnarSamples | list[Any]:
    """Write groups of samples into columns as they come, or list them if they turn out to differ.

    Samples of the `expected` layout go straight into `slab`. With `unwritten`, samples may hold
    `Unwritten` values, and the result does not.
    """
    table, row = None, 0
    for samples in groups:
        leaves: list[Any] = []
        try:
            signature = Failure if Failure in map(type, samples) else _flatten(samples, leaves, 0)
        except TooDeep:
            signature = Failure  # They are listed, and collation names the sample at fault.
        if table is None and signature is not Failure:
            table = _new_table(samples[0], signature, count, expected, slab)
        if table is None or signature != table.layout.signature:
            rest = itertools.chain(samples, *groups)
            return [
                *(table.samples(0, row) if table else ()),
                *(map(written, rest) if unwritten else rest),
            ]
        for column, values in zip(table.columns, leaves, strict=True):
            if unwritten and isinstance(column, list):
                values = map(written, values)
            elif unwritten and type(values[0]) is Unwritten:
                for own, value in enumerate(values, row):
                    value.write(column[own])
                continue
            # Given a tuple, an array of records would take it for the fields of one record.
            column[row : row + len(samples)] = list(values)
        row += len(samples)
    assert table is not None
    return table


class Part(NamedTuple):
    """A range of the rows that one task read: `ColumnarSamples`, a list or a `Failure`."""

    rows: Any
    start: int
    stop: int


def listed(parts: Sequence[Part]) -> list[Any]:
    """Return the samples of a batch, with any failures among them."""
    samples: list[Any] = []
    for rows, start, stop in parts:
        if isinstance(rows, ColumnarSamples):
            samples += rows.samples(start, stop)
        else:
            samples += [rows] if isinstance(rows, Failure) else rows[start:stop]
    return samples


def failures(parts: Sequence[Part]) -> dict[int, Failure]:
    """Return the failures among the rows of some parts, by row."""
    found, offset = {}, 0
    for rows, start, stop in parts:
        own: Any = rows.failed.items() if isinstance(rows, ColumnarSamples) else [(start, rows)]
        for row, one in enumerate(rows) if isinstance(rows, list) else own:
            if start <= row < stop and type(one) is Failure:
                found[offset + row - start] = one
        offset += stop - start
    return found


def join(
    parts: Sequence[Part], ids: list[int], slab: Slab, *, private: bool, picks: Any = None
) -> Any:
    """Collate the batch of `ids` from the rows of `parts`.

    Too few rows are repeated as padding. With `picks`, only those rows are taken, in that order.
    `slab` is the memory that was allocated for exactly these rows, if any. Unless `private` is set,
    the result may share memory with the parts.
    """
    tables = [part.rows for part in parts]
    if not all(isinstance(table, ColumnarSamples) for table in tables) or any(
        table.layout.signature != tables[0].layout.signature for table in tables[1:]
    ):
        samples = listed(parts)
        return collate_rows(samples if picks is None else [samples[row] for row in picks], ids)
    layout = tables[0].layout
    count = sum(part.stop - part.start for part in parts)
    if picks is None and any(table.failed for table in tables) and (failed := failures(parts)):
        repair = Repair.of(failed, count, ids)
        return Repaired(join(parts, repair.ids, [], private=True, picks=repair.rows), repair)
    if picks is None and count != len(ids):
        picks = np.arange(len(ids)) % count
    share = not private and picks is None
    whole = slab if share and all(table.in_slab for table in tables) else []
    columns: list[Any] = []
    for number in range(len(tables[0].columns)):
        if whole and whole[number] is not None:
            columns.append(whole[number])
            continue
        pieces = [rows.columns[number][start:stop] for rows, start, stop in parts]
        if isinstance(pieces[0], list):
            values = list(itertools.chain(*pieces))
            values = values if picks is None else [values[row] for row in picks]
            if layout.paths:
                columns.append(layout.collate(number, values, ids))
            else:  # What a source has gathered as a list stays one.
                columns.append(values if share else private_copy(values))
        elif share and len(pieces) == 1 and getattr(pieces[0], "nbytes", 0) >= LARGE_BYTES:
            columns.append(pieces[0])
        else:
            column = _concatenate(pieces)
            columns.append(column if picks is None else column[picks])
    return layout.build(columns)


def _concatenate(pieces: Sequence[Any]) -> Any:
    if _trees.is_sparse(type(pieces[0])):
        from ladle.sources.memory import sparse

        return sparse.concatenate(pieces)
    dtype = pieces[0].dtype
    if any(piece.dtype != dtype for piece in pieces):
        return np.concatenate(pieces, dtype=exact_type(pieces), casting="unsafe")
    return np.concatenate(pieces, dtype=dtype)


def _by_row(column: Any) -> Any:
    """Return a column as something that gives samples when it is indexed."""
    return as_reader(column) if _trees.is_sparse(type(column)) else column


def _new_table(
    sample: Any, signature: Any, count: int, expected: Layout | None, slab: Slab
) -> ColumnarSamples:
    layout = expected
    if layout is None or layout.signature != signature:
        paths: list[str] = []
        leaf_types: list[LeafType] = []
        template = _template(sample, signature, "sample", paths, leaf_types)
        layout, slab = Layout(signature, template, paths, leaf_types, _depths(signature, 0)), []
    columns: list[Any] = []
    for number, leaf_type in enumerate(layout.leaf_types):
        if slab and slab[number] is not None:
            columns.append(slab[number])
        else:
            columns.append(
                [None] * count
                if leaf_type is None
                else recycled((count, *leaf_type[1]), leaf_type[0])
            )
    return ColumnarSamples(layout, columns, in_slab=bool(slab))


def _flatten(values: Sequence[Any], columns: list[Any], depth: int) -> Any:
    """Append the leaves of some samples to `columns`, and return their signature.

    The signature of a container is a list that ends in those of its children. That of a leaf is
    its `LeafType`. Whatever is irregular counts as a leaf, and is left for collation to judge.
    """
    if depth > MAX_DEPTH:
        raise TooDeep.of()
    first, kinds, below = values[0], set(map(type, values)), depth + 1
    if kinds == {tuple} and len(set(map(len, values))) == 1:
        return [tuple, [_flatten(column, columns, below) for column in zip(*values, strict=True)]]
    if not kinds <= _SCALARS:
        if len(kinds) == 1 and (names := _labels(first)) is not None:
            if all(_labels(value) == names for value in values):
                rows = zip(*(_trees.children(value, names) for value in values), strict=True)
                return [type(first), names, [_flatten(column, columns, below) for column in rows]]
        elif (arrays := values if kinds in _ARRAYS else _as_arrays(values)) is not None:
            leaf_types = set(map(_DTYPE_AND_SHAPE, arrays))
            dtype = arrays[0].dtype
            if len(leaf_types) == 1 and dtype.kind not in "UST" and not dtype.hasobject:
                columns.append(arrays)
                return np.result_type(dtype), arrays[0].shape  # in native order, as collation gives
    columns.append(values)
    return None


def _as_arrays(values: Sequence[Any]) -> list[Any] | None:
    try:
        arrays = list(map(as_array, values))
    except (TypeError, ValueError):
        return None
    return None if any(array is None for array in arrays) else arrays


def _labels(node: Any) -> Sequence[Any] | None:
    if isinstance(node, list) and not is_vector(node) and _trees.holds_arrays(node):
        return range(len(node))
    return _trees.labels(node)


def _template(
    node: Any, signature: Any, path: str, paths: list[str], leaf_types: list[LeafType]
) -> Any:
    names = _labels(node)
    if names is None or not isinstance(signature, list):
        paths.append(path)
        leaf_types.append(signature)
        return len(leaf_types) - 1
    children = zip(names, _trees.children(node, names), signature[-1], strict=True)
    numbered = [
        _template(child, own, path + _trees.accessor(node, name), paths, leaf_types)
        for name, child, own in children
    ]
    return _trees.rebuild(node, names, numbered)


def _depths(signature: Any, depth: int) -> list[int]:
    if not isinstance(signature, list):
        return [depth]
    return [own for child in signature[-1] for own in _depths(child, depth + 1)]


def _fill(template: Any, values: Sequence[Any]) -> Any:
    if type(template) is int:
        return values[template]
    if type(template) is tuple:
        return tuple([_fill(child, values) for child in template])
    names = range(len(template)) if type(template) is list else _trees.labels(template)
    assert names is not None
    filled = [_fill(child, values) for child in _trees.children(template, names)]
    return _trees.rebuild(template, names, filled)
