"""Translates a subset's ids into those of the source that it was taken from, for a ledger.

That original source is called the *whole*.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._keys import Ids
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.reader import Reader, Wrapper, as_parts


class _Route(NamedTuple):
    """A whole that a reader's samples come from, with the function that maps ids into it."""

    whole: Reader
    translate: Callable[[Ids], Ids] | None = None  # None if the reader is the whole

    def ids(self, own: Ids) -> Ids:
        return own if self.translate is None else self.translate(own)


class Origin:
    """Maps the ids of a loader's source into a whole. The ledger's length selects which whole."""

    def __init__(self, source: Reader | None, samples: int, *, own_first: bool) -> None:
        """`own_first` settles a tie: if a whole is as long as the source, ids stay unmapped."""
        self._source, self._samples, self._own_first = source, samples, own_first
        self._routes: dict[int, _Route | None] = {}

    def ids_among(self, samples: int, ids: Ids) -> Ids:
        """Map `ids` into the whole of length `samples`. Without one, return them unchanged."""
        if samples == self._samples and self._own_first:
            return ids
        if self._source is None:
            raise ValueError(
                "This batch of a subset has been pickled, and no longer knows its ids in the "
                "whole. Record it under subset.ids[batch.ids]."
            )
        if samples not in self._routes:
            self._routes[samples] = _route(self._source, samples)
        route = self._routes[samples]
        return ids if route is None else route.ids(ids)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled batch must not carry its whole source.
        return partial(Origin, own_first=self._own_first), (None, self._samples)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def origin_of(source: Reader, *, follows_ledger: bool) -> Origin | None:
    """Return a source's `Origin`, or None if it holds no subset.

    `follows_ledger` says that the order reads a ledger, which it does by the source's own ids.
    """
    lengths = _lengths_of_wholes(source)
    if not lengths:
        return None
    # The parts of a split, joined again, are as long as their whole. But they are a new source.
    resampled = len(source) in lengths and not isinstance(source, ConcatReader)
    return Origin(source, len(source), own_first=follows_ledger or not resampled)


def _lengths_of_wholes(reader: Reader) -> set[int]:
    lengths = {len(reader.whole)} if isinstance(reader, SubsetReader) else set()
    children = set(reader.children) if isinstance(reader, Wrapper) else ()
    return lengths.union(*map(_lengths_of_wholes, children))


def _route(reader: Reader, samples: int) -> _Route | None:
    """Find the outermost whole of `samples` samples, which may be the reader itself."""
    route = None
    if isinstance(reader, SubsetReader):
        if (rest := _route(reader.whole, samples)) is not None:
            route = _Route(rest.whole, partial(_through_subset, reader, rest))
    elif isinstance(reader, ConcatReader):
        if len(reader) != samples:
            route = _joined(reader, [_route(part, samples) for part in reader.children])
    elif isinstance(reader, Wrapper):
        # A tuple or dict of columns. Ignore those that are not subsets, such as new labels.
        columns = (_route(column, samples) for column in reader.children)
        if routes := [one for one in columns if one is not None and one.translate is not None]:
            route = _Route(routes[0].whole, partial(_agreed, routes))
    return route or (_Route(reader) if len(reader) == samples else None)


def _through_subset(reader: SubsetReader, rest: _Route, ids: Ids) -> Ids:
    return rest.ids(np.array(reader.in_whole(ids.tolist()), np.int64))


def _joined(reader: ConcatReader, found: list[_Route | None]) -> _Route | None:
    """Join the routes of a `Concat`'s parts, if all of them lead to the same whole."""
    routes = [route for route in found if route is not None]
    if len(routes) < len(found) or not any(route.translate for route in routes):
        return None
    wholes = {route.whole for route in routes}
    if len({tuple(part.checksum for part in as_parts(whole)) for whole in wholes}) > 1:
        return None

    def translate(ids: Ids) -> Ids:
        in_whole = np.empty_like(ids)
        for number, rows, own in reader.runs.divide(ids):
            in_whole[rows] = routes[number].ids(own)
        return in_whole

    return _Route(routes[0].whole, translate)


def _agreed(routes: list[_Route], ids: Ids) -> Ids:
    first, *others = (route.ids(ids) for route in routes)
    for other in others:
        if (unequal := np.flatnonzero(other != first)).size:
            row = unequal[0]
            raise ValueError(
                f"The columns of sample {ids[row]} come from the samples {first[row]} and "
                f"{other[row]} of their wholes, so its loss has no one place in this ledger. Make "
                "the ledger as long as the loader's source, or record under ids of your own."
            )
    return first
