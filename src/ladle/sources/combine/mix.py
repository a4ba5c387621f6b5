"""Defines `Mix`. Its helpers are imported at first use, to keep `import ladle` quick."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ladle._assignments import Settings
from ladle._checks import whole
from ladle._keys import Ids
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream, labelled

if TYPE_CHECKING:
    from ladle.orders.mixture import MixIds, MixWeights


class MixSpec(NamedTuple):
    """The checked arguments of a `Mix`. The loader gets them with `mix_spec`."""

    names: tuple[str, ...] | None  # None for a list
    sources: list[Reader | Stream]
    joined: Reader  # the sources with ids end to end, from which the loader reads
    ids: MixIds
    weights: MixWeights
    length: int | None  # None with streams

    @property
    def parts(self) -> list[Reader]:
        """The sources with ids."""
        return [source for source in self.sources if isinstance(source, Reader)]

    @property
    def streams(self) -> dict[int, Stream]:
        """The streams, by their numbers among all the sources."""
        return {n: source for n, source in enumerate(self.sources) if isinstance(source, Stream)}

    @property
    def stored_names(self) -> tuple[str, ...] | None:
        """The name of each source in a state. None for a list of sources without streams."""
        numbers = tuple(map(str, range(len(self.sources))))
        return self.names or (numbers if self.length is None else None)


# An earlier release pickled a spec of three fields, which `Mix.__setstate__` upgrades.
MixSpec.__new__.__defaults__ = (None, None, None)


class Mix(Settings):
    """Interleaves several sources in exact proportions.

    For example, `Mix({"web": web, "code": code}, {"web": 7, "code": 3})` takes 70% of its samples
    from `web`. Each source goes through its own passes, and continues from one epoch into the next.
    With `shuffle=True`, each of those passes is shuffled. When you resume, you may add, remove and
    reorder named sources, and the other sources continue where they were.

    - `sources`: a dict of sources by name, or a list of sources. A source may be a `Stream`. It
      must be possible to collate the samples of all the sources into one batch.
    - `weights`: a number of 0 or more for each source, in a dict if `sources` is a dict and
      otherwise in a list. They need not add up to 1. By default they are equal.
    - `length`: the number of samples in one pass of the mix. The default is the total length of
      the sources. A mix with a stream has no length, so leave this out.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | Sequence[Any],
        weights: Any = None,
        *,
        length: int | None = None,
    ) -> None:
        from ladle.orders.mixture import MixIds, MixWeights
        from ladle.sources.combine.beside_streams import BesideStreams
        from ladle.sources.combine.concat import ConcatReader
        from ladle.sources.combine.mix_arguments import checked_sources

        names, own = checked_sources(sources)
        parts = [source for source in own if isinstance(source, Reader)]
        joined: Reader
        if len(parts) == len(own):
            joined = ConcatReader(parts, take_turns=True)
            length = len(joined) if length is None else whole("length", length)
        elif length is None:
            joined = BesideStreams(parts)
        else:
            raise ValueError(
                f"length is {length!r}, and a Mix with streams has no passes of its own. Leave "
                "length out, and give the Loader epoch_length=Steps(n)."
            )
        ids = MixIds([len(source) if isinstance(source, Reader) else 0 for source in own])
        self._spec = MixSpec(names, own, joined, ids, MixWeights(len(own)), length)
        if weights is not None:
            self.weights = weights

    @property
    def weights(self) -> Any:
        """The share of each source, scaled to add up to 1: a dict by name, or a tuple.

        Assign a whole new dict or list to change the shares, starting with the next batch.
        """
        from ladle.sources.combine.mix_arguments import spelled_weights

        return spelled_weights(self._spec.names, self._spec.weights.shares)

    @weights.setter
    def weights(self, weights: Any) -> None:
        from ladle.sources.combine.mix_arguments import checked_weights

        spec = self._spec
        spec.weights.choose(checked_weights(weights, spec.names, len(spec.sources)))

    def locate(self, ids: Any) -> tuple[Ids, Ids]:
        """Return two arrays: the number of each sample's source, and the sample's id in it.

        Named sources are numbered in the order of their dict, which `list(mix.weights)` shows.

        - `ids`: ids of the mix, such as `batch.ids`.
        """
        ids, end = np.asarray(ids), 2**63 if self._spec.length is None else len(self._spec.joined)
        if ids.size and (ids.dtype.kind not in "iu" or ((ids < 0) | (ids > end - 1)).any()):
            raise IndexError(f"The ids of this Mix run from 0 to {end - 1}.")
        return self._spec.ids.locate(ids.astype(np.int64))

    def __copy__(self) -> Self:
        other: Self = object.__new__(type(self))
        vars(other).update(vars(self))
        other._spec = self._spec._replace(weights=copy.copy(self._spec.weights))
        return other

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if length := vars(self).pop("_length", None):
            from ladle.orders.mixture import MixIds

            parts, joined, weights, *_ = state["_spec"]
            ids = MixIds(list(map(len, parts)))
            self._spec = MixSpec(None, parts, joined, ids, weights, length)

    def __len__(self) -> int:
        if self._spec.length is None:
            raise TypeError("A Mix with streams has no length. Give the Loader Steps(n).")
        return self._spec.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        from ladle.sources.combine.mix_arguments import weights_as_text

        names = self._spec.names
        sources = [
            labelled(one, None) if isinstance(one, Stream) else one for one in self._spec.sources
        ]
        shown = sources if names is None else dict(zip(names, sources, strict=True))
        return f"Mix({shown!r}, {weights_as_text(names, self._spec.weights.shares)})"


def mix_spec(mix: Mix) -> MixSpec:
    return mix._spec  # noqa: SLF001


def streams_in(source: Any) -> list[Stream]:
    """Return the streams that a loader's source is or holds."""
    if isinstance(source, Mix):
        return list(mix_spec(source).streams.values())
    return [source] if isinstance(source, Stream) else []
