"""Samples of one shape, stored by column, so that a batch is a view and not a copy.

A table loses nothing that default collation looks at. Cutting and joining tables therefore gives
just what collating their samples would.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle.fetch.collate import as_array, collate
from ladle.fetch.failure import Failure

# A column smaller than this is cheaper to copy than to manage.
LARGE_BYTES = 32 * 1024

Slab = list[NDArray[Any] | None]  # for each column, the memory to write it to, if any

_SCALARS = frozenset({int, float, bool, str, bytes})


class Layout(NamedTuple):
    signature: Any  # equal for samples that fit one table
    template: Any  # a sample with the number of its column in place of each leaf
    paths: list[str]
    # The dtype and the shape of each array. Other values are kept in lists, as they come.
    cells: list[tuple[np.dtype[Any], tuple[int, ...]] | None]

    def build(self, values: Sequence[Any]) -> Any:
        """Return the structure of a sample, holding one value for each column."""
        return _fill(self.template, values)


class Table(NamedTuple):
    layout: Layout
    columns: list[Any]
    in_slab: bool = False

    @classmethod
    def of_batch(cls, data: Any) -> "Table":
        columns: list[Any] = []
        template = _template(data, "sample", columns, [])
        return cls(Layout(None, template, [], []), columns)

    def samples(self, start: int, stop: int) -> list[Any]:
        return [
            self.layout.build([column[row] for column in self.columns])
            for row in range(start, stop)
        ]


def tabulate(
    samples: Iterator[Any], count: int, expected: Layout | None, slab: Slab
) -> Table | list[Any]:
    """Write samples into columns as they come, or list them if they turn out to differ.

    Samples of the `expected` layout go straight into `slab`.
    """
    table = None
    for row, sample in enumerate(samples):
        cells: list[Any] = []
        try:
            signature = Failure if type(sample) is Failure else _flatten(sample, cells)
        except (TypeError, ValueError):
            signature = Failure  # Collation meets the same fault, and names the sample.
        if table is None and signature is not Failure:
            table = _new_table(sample, signature, cells, count, expected, slab)
        if table is None or signature != table.layout.signature:
            return [*(table.samples(0, row) if table else ()), sample, *samples]
        for column, cell in zip(table.columns, cells):  # noqa: B905 - the signature matched
            column[row] = cell
    assert table is not None
    return table


class Part(NamedTuple):
    """Some rows of what one task read: a table, a list of samples or a failure."""

    rows: Any
    start: int
    stop: int


def listed(parts: Sequence[Part], width: int) -> list[Any]:
    """Return the samples of a batch, repeated to `width`. Raise the first failure among them."""
    samples: list[Any] = []
    for rows, start, stop in parts:
        if isinstance(rows, Table):
            samples += rows.samples(start, stop)
        else:
            samples += [rows] if isinstance(rows, Failure) else rows[start:stop]
    for sample in samples:
        if type(sample) is Failure:
            sample.throw()
    return [samples[row % len(samples)] for row in range(width)]


def join(parts: Sequence[Part], ids: list[int], slab: Slab, *, private: bool) -> Any:
    """Collate the rows of a batch, repeated to the length of `ids`.

    `slab` is the memory that exactly these rows were to be written to, if there was one.
    Unless `private` is set, the result may share memory with the parts.
    """
    tables = [part.rows for part in parts]
    if not all(isinstance(table, Table) for table in tables) or any(
        table.layout.signature != tables[0].layout.signature for table in tables[1:]
    ):
        return collate(listed(parts, len(ids)), ids)
    layout = tables[0].layout
    count = sum(part.stop - part.start for part in parts)
    share = not private and count == len(ids)
    whole = slab if share and all(table.in_slab for table in tables) else []
    columns = []
    for number in range(len(tables[0].columns)):
        if whole and whole[number] is not None:
            columns.append(whole[number])
            continue
        pieces = [rows.columns[number][start:stop] for rows, start, stop in parts]
        if isinstance(pieces[0], list):
            values = [value for piece in pieces for value in piece]
            values = (values * -(-len(ids) // count))[: len(ids)]
            columns.append(collate(values, ids, layout.paths[number]))
        elif share and len(pieces) == 1 and pieces[0].nbytes >= LARGE_BYTES:
            columns.append(pieces[0])
        else:
            column = np.concatenate(pieces, dtype=pieces[0].dtype)
            columns.append(column if count == len(ids) else column[np.arange(len(ids)) % count])
    return layout.build(columns)


def _new_table(
    sample: Any, signature: Any, cells: list[Any], count: int, expected: Layout | None, slab: Slab
) -> Table:
    layout = expected
    if layout is None or layout.signature != signature:
        paths: list[str] = []
        template = _template(sample, "sample", [], paths)
        kinds = [(cell.dtype, cell.shape) if _is_column(cell) else None for cell in cells]
        layout, slab = Layout(signature, template, paths, kinds), []
    columns: list[Any] = []
    for number, kind in enumerate(layout.cells):
        if slab and slab[number] is not None:
            columns.append(slab[number])
        else:
            columns.append([None] * count if kind is None else np.empty((count, *kind[1]), kind[0]))
    return Table(layout, columns, in_slab=bool(slab))


def _is_column(cell: Any) -> bool:
    return type(cell) is np.ndarray and cell.dtype.kind not in "OUST" and not cell.dtype.hasobject


def _labels(node: Any) -> Sequence[Any] | None:
    if isinstance(node, list) and as_array(node) is None and _trees.holds_arrays(node):
        return range(len(node))
    return _trees.labels(node)


def _flatten(node: Any, cells: list[Any]) -> Any:
    """Append the leaves of a sample to `cells`, and return its signature."""
    kind = type(node)
    if kind is tuple:
        return [_flatten(child, cells) for child in node]
    if kind in _SCALARS:
        cells.append(node)
        return None
    array = node if kind is np.ndarray else as_array(node)
    if array is not None:
        cells.append(array)
        return (array.shape, array.dtype) if _is_column(array) else None
    names = _labels(node)
    if names is None:
        cells.append(node)
        return None
    return kind, names, [_flatten(child, cells) for child in _trees.children(node, names)]


def _template(node: Any, path: str, leaves: list[Any], paths: list[str]) -> Any:
    names = _labels(node)
    if names is None:
        leaves.append(node)
        paths.append(path)
        return len(leaves) - 1
    numbered = [
        _template(child, path + _trees.accessor(node, name), leaves, paths)
        for name, child in zip(names, _trees.children(node, names), strict=True)
    ]
    return _trees.rebuild(node, names, numbered)


def _fill(template: Any, values: Sequence[Any]) -> Any:
    if type(template) is int:
        return values[template]
    names = range(len(template)) if type(template) is list else _trees.labels(template)
    assert names is not None
    filled = [_fill(child, values) for child in _trees.children(template, names)]
    return _trees.rebuild(template, names, filled)
