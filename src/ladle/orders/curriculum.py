"""`Curriculum`, an order that gives easy samples first."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._checks import share, whole
from ladle._keys import Ids
from ladle.orders import per_sample
from ladle.orders.permutation import permute, sorted_at_random
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import OrderSpec, PerSampleOrder

_PASSES_KEPT = 2


class Curriculum(PerSampleOrder):
    """Gives easy samples before hard ones.

    By default each pass goes through *stages* of rising difficulty, and shuffles the samples within
    each stage. With `pacing`, early passes instead hold only the easiest samples.

    - `difficulty`: a number for each sample, or the name of the source's column that holds it.
      Lower is easier.
    - `stages`: how many stages of equal size to make. By default each distinct value is a stage.
    - `pacing`: a pure function `f(pass_index)` that returns the share of the samples in that pass.
      The pass holds the easiest ones, all shuffled together. A share above 1 counts as 1. Give
      `stages` or `pacing`, not both.
    - `reshuffle`: with `False`, every pass uses the same shuffle as the first.
    """

    def __init__(
        self,
        difficulty: Any,
        *,
        stages: int | None = None,
        pacing: Callable[[int], float] | None = None,
        reshuffle: bool = True,
    ) -> None:
        super().__init__(reshuffle)
        if stages is not None and pacing is not None:
            raise ValueError("Curriculum was given both stages and pacing. Keep one.")
        if pacing is not None and not callable(pacing):
            raise TypeError(f"pacing is {pacing!r}. Pass a function from a pass to a share.")
        self._pacing, self._stages = pacing, None if stages is None else whole("stages", stages)
        self._take(difficulty)

    def _fill(self, values: Any) -> None:
        difficulty = per_sample.numbers("difficulty", values)
        self._samples = len(difficulty)
        self._passes: dict[int, Ids] = {}
        if self._stages is None and self._pacing is None:
            self._stage_of = per_sample.classes("difficulty", difficulty)[1]
            return
        # Break ties at random. Otherwise data sorted by class would give its first classes first.
        self._ranked = sorted_at_random(difficulty, 0)
        if self._stages is not None:
            self._stage_of = np.empty(self._samples, np.int64)
            self._stage_of[self._ranked] = np.arange(self._samples) * self._stages // self._samples

    def length(self, this_pass: PassInfo) -> int:
        """Return the number of samples in a pass. A loader calls this for you.

        - `this_pass`: the `PassInfo` of that pass.
        """
        self._refuse_unfilled()
        if self._pacing is None:
            return self._samples
        paced = self._pacing(this_pass.index)
        # Cap the share at 1, so that the user's function can be a plain rising line.
        paced = share(f"pacing({this_pass.index})", 1 if paced > 1 else paced)
        return max(1, math.ceil(round(paced * self._samples, 6)))

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at some positions of a pass. A loader calls this for you.

        - `positions`: an int64 array of positions in the pass.
        - `this_pass`: the `PassInfo` of that pass.
        """
        self._refuse_unfilled()
        key = self._key(this_pass)
        if self._pacing is not None:
            return self._ranked[permute(positions, self.length(this_pass), key)]
        ids = self._passes.get(key)
        if ids is None:
            ids = sorted_at_random(self._stage_of, key)
            self._passes = dict([*self._passes.items(), (key, ids)][-_PASSES_KEPT:])
        return ids[positions]

    def _describe(self) -> OrderSpec:
        return OrderSpec(self._check, lookup=self._lookup())

    def _check(self, samples: int) -> None:
        per_sample.check_count("Curriculum's difficulty", self._samples, samples)

    def _options(self) -> list[str]:
        if self._pacing is not None:
            return [f"pacing={getattr(self._pacing, '__name__', type(self._pacing).__name__)}"]
        return [f"stages={self._stages}"] * (self._stages is not None)
