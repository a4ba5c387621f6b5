"""Checks which columns are inputs, static, known ahead or targets, and builds their readers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.sources.memory.columns import Columns
from ladle.sources.reader import Reader
from ladle.sources.windows.grid import Grid, Shape
from ladle.sources.windows.padding import Mask, Padded, Padding
from ladle.sources.windows.sliding import Comb, Sliding
from ladle.sources.windows.static import Static

_MASK = "mask"
# Makes the reader of one column, from its array in each of the series listed.
_Make = Callable[[Any], Reader]


class Roles(NamedTuple):
    """The arguments of `Windows` that name columns."""

    columns: list[Any] | None
    static: list[Any]
    future: list[Any]
    targets: Any

    @classmethod
    def of(cls, columns: Any, static: Any, future: Any, targets: Any, horizon: int) -> Roles:
        chosen = None if columns is None else _names("columns", columns)
        roles = cls(chosen, _names("static", static), _names("future", future), targets)
        if targets is not None and not horizon:
            raise ValueError(f"targets is {targets!r}, and horizon is 0. Pass a horizon as well.")
        if roles.future and not horizon:
            raise ValueError(f"future is {future!r}, and horizon is 0. Pass a horizon as well.")
        return roles

    @property
    def inputs(self) -> dict[Any, str]:
        """The columns that are named as part of a window, each with the option that names it."""
        options = {"columns": self.columns or (), "static": self.static, "future": self.future}
        return {name: option for option, names in options.items() for name in names}

    @property
    def target_list(self) -> list[Any]:
        if self.targets is None:
            return []
        return list(self.targets) if np.ndim(self.targets) else [self.targets]

    def checked(self, data: Any) -> Roles:
        """Check the roles against a `Table`'s columns. Negative indices become positive."""
        is_array = _trees.labels(data) is None
        if is_array and (options := list(self.inputs.values())):
            raise TypeError(
                f"{options[0]} picks among separate columns, and data is one array. Pass a data "
                "frame, a tuple or a dict, such as {'readings': array, 'station': station}."
            )
        roles = self._replace(
            columns=self.columns and _known("columns", self.columns, data),
            static=_known("static", self.static, data),
            future=_known("future", self.future, data),
        )
        if self.targets is not None:
            found = _known("targets", self.target_list, data, self.targets)
            if not is_array:
                roles = roles._replace(targets=found if np.ndim(self.targets) else found[0])
        for first, names, second, others in (
            ("static", roles.static, "future", roles.future),
            ("static", roles.static, "targets", roles.target_list),
            ("future", roles.future, "targets", roles.target_list),
        ):
            if both := [name for name in names if name in others]:
                leak = ", so the inputs would hold the answer" * (second == "targets")
                raise ValueError(
                    f"The column {both[0]!r} is in both {first} and {second}{leak}. Leave it out "
                    "of one."
                )
        return roles

    def target_reader(self, data: Any, rows: Ids | None, shape: Shape) -> Reader:
        """Return the reader of the targets, indexed by the origin of their window."""
        make = partial(Sliding, rows=rows, comb=shape.targets)
        if _trees.labels(data) is None:
            picked = list(map(int, self.target_list)) or None
            return make(data, picked=picked if np.ndim(self.targets) else picked and picked[0])
        if self.targets is not None and not np.ndim(self.targets):
            return _each(make, data[self.targets])
        if self.targets is None and not self.inputs:
            return _each(make, data)
        known = {*self.static, *self.future}
        names = self.target_list or [name for name in self._chosen(data) if name not in known]
        if not names:
            raise ValueError(
                "Every column is static or future, so none is left to forecast. Name it in targets."
            )
        names = list(dict.fromkeys(names)) if isinstance(data, Mapping) else names
        return _joined(data, names, [_each(make, data[name]) for name in names])

    def input_reader(self, data: Any, grid: Grid, *, masked: bool) -> Reader:
        """Return the reader of the windows, indexed by origin."""
        shape, rows = grid.shape, grid.points.rows
        padding = Padding(grid.bounds, shape.window)

        def slide(size: int, arrays: Any) -> Reader:
            whole = Sliding(arrays, rows, Comb(0, size, shape.stride))
            return Padded(whole, padding) if shape.least < shape.size else whole

        def make(name: Any, arrays: Any) -> Reader:
            if name in self.static:
                return Static(name, Sliding(arrays, rows, Comb(0, 1, 1)), grid)
            return slide(shape.size + shape.horizon * (name in self.future), arrays)

        masks: list[Reader] = [Mask(padding)] * masked
        if (labels := _trees.labels(data)) is None:
            window = slide(shape.size, data)
        else:
            names = self._chosen(data)
            columns = [_each(partial(make, name), data[name]) for name in names]
            if masked and isinstance(data, Mapping):
                if _MASK in names:
                    raise ValueError(
                        f"min_size adds the key {_MASK!r} to each window, and data has a column "
                        "of that name. Rename it, or leave it out of columns."
                    )
                return _joined(data, [*names, _MASK], columns + masks)
            if self.columns is not None or type(data) is tuple:
                return _joined(data, names, columns + masks)
            window = Columns(data, labels, columns)
        return Columns((), range(2), [window, *masks]) if masked else window

    def _chosen(self, data: Any) -> list[Any]:
        return list((_trees.labels(data) or ()) if self.columns is None else self.inputs)


def _names(option: str, given: Any) -> list[Any]:
    """Return one name, or several, as a list."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, (str, bytes))
    names = list(given) if several else [given]
    if isinstance(given, (set, frozenset)):
        names.sort(key=repr)
    if (
        isinstance(given, Mapping)
        or not all(isinstance(name, Hashable) for name in names)
        or len(set(names)) < len(names)
    ):
        raise TypeError(
            f"{option} is {given!r:.80}. Give the name of a column, or a list of names, each once."
        )
    if option == "columns" and not names:
        raise ValueError("columns is empty. Name at least one, or leave it out for all.")
    return names


def _known(option: str, names: list[Any], data: Any, given: Any = None) -> list[Any]:
    """Return `names` with negative indices resolved. Raise if the data lacks one of them."""
    labels = _trees.labels(data)
    width = len(labels) if labels else (*data[0].shape, 0)[1]
    known: Any = labels if isinstance(data, Mapping) else range(-width, width)
    if (given is not None and not names) or any(
        isinstance(name, (bool, np.bool_)) or name not in known for name in names
    ):
        have = f"the columns {known!r:.300}" if isinstance(data, Mapping) else f"{width} columns"
        raise ValueError(
            f"{option} is {names if given is None else given!r:.80}, and a window has {have}. Give "
            "a column's name or, where they have none, its index; or a list of these."
        )
    return names if isinstance(data, Mapping) else [int(name) % width for name in names]


def _each(make: _Make, data: Any) -> Reader:
    """Return one reader for a column of a `Table`, or for columns nested in any way."""
    names = _trees.labels(data)
    if names is None:
        return make(data)
    return Columns(data, names, [_each(make, child) for child in _trees.children(data, names)])


def _joined(data: Any, names: list[Any], columns: list[Reader]) -> Reader:
    """Join some columns in a plain dict or tuple, whichever `data` is more like."""
    if isinstance(data, Mapping):
        return Columns({}, names, columns)
    return Columns((), range(len(columns)), columns)
