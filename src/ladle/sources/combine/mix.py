"""Mixes sources by weight."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ladle._assignments import Settings
from ladle._checks import whole
from ladle._keys import Ids
from ladle.sources.adapt import as_reader
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.orders.mixture import MixWeights
    from ladle.sources.combine.concat import ConcatReader


class MixSpec(NamedTuple):
    """The readers and weights of a `Mix`. The loader gets them with `mix_spec`."""

    parts: list[Reader]
    joined: ConcatReader  # the parts end to end, from which the loader reads
    weights: MixWeights


class Mix(Settings):
    """Several sources in exact shares: `Mix([new, memory], [0.75, 0.25])`.

    Each source goes on through passes of its own, from one epoch into the next. With
    `shuffle=True` each of those passes is shuffled. Ids are as for `Concat`.

    Args:
        sources: what a loader takes, other than streams. Their samples must batch together.
        weights: a number of 0 or more for each source. By default they weigh the same.
        length: the number of samples in a pass of the mix. By default, that of all sources.
    """

    def __init__(
        self, sources: Sequence[Any], weights: Any = None, *, length: int | None = None
    ) -> None:
        if not isinstance(sources, (list, tuple)) or not sources:
            raise TypeError(f"Mix takes a list of sources, not {sources!r:.80}.")
        parts = [as_reader(one, f"sources[{number}]") for number, one in enumerate(sources)]
        sizes = np.array(list(map(len, parts)), np.int64)
        if not sizes.all():
            raise ValueError(f"sources[{sizes.argmin()}] is empty. Leave it out of the Mix.")
        from ladle.orders.mixture import MixWeights
        from ladle.sources.combine.concat import ConcatReader

        self._spec = MixSpec(parts, ConcatReader(parts, take_turns=True), MixWeights())
        self._length = len(self._spec.joined) if length is None else whole("length", length)
        self.weights = [1] * len(sources) if weights is None else weights

    @property
    def weights(self) -> tuple[float, ...]:
        """Each source's share. Set them at any step: they hold for the next batch."""
        shares = self._spec.weights.shares
        return tuple(share / sum(shares) for share in shares)

    @weights.setter
    def weights(self, weights: Any) -> None:
        if np.shape(weights) != (len(self._spec.parts),):
            raise ValueError(
                f"weights is {weights!r}. Give one number for each of the {len(self._spec.parts)} "
                "sources."
            )
        from ladle.orders import per_sample

        checked = per_sample.numbers("weights", weights, least=0)
        if not checked.any():
            raise ValueError("All the weights are 0. Give at least one source a weight above 0.")
        from ladle.orders.mixture import as_proportions

        self._spec.weights.choose(as_proportions(checked.tolist()))

    def locate(self, ids: Any) -> tuple[Ids, Ids]:
        """Return the number of the source of each id, and the sample's own id there."""
        ids = np.asarray(ids)
        if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= len(self._spec.joined))).any():
            raise IndexError(f"The ids of this Mix run from 0 to {len(self._spec.joined) - 1}.")
        runs, ids = self._spec.joined.runs, ids.astype(np.int64)
        sources = runs.find(ids)
        return sources, ids - runs.starts[sources]

    def __copy__(self) -> Self:
        other: Self = object.__new__(type(self))
        vars(other).update(vars(self))
        other._spec = self._spec._replace(weights=copy.copy(self._spec.weights))
        return other

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        weights = ", ".join(f"{weight:.3g}" for weight in self.weights)
        return f"Mix({self._spec.parts!r}, [{weights}])"


def mix_spec(mix: Mix) -> MixSpec:
    return mix._spec  # noqa: SLF001
