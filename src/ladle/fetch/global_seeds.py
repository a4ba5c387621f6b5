"""Seeds `random`, `numpy.random` and torch from the position. For worker processes only."""

import _random
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ladle import backends
from ladle._keys import derive, derive_many
from ladle.plan.timeline import Span


class GlobalSeeds:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._python: Any = random.seed.__self__  # type: ignore[attr-defined]
        self._seed_python = partial(_random.Random.seed, self._python)
        self._seed_numpy = np.random.seed
        self._seed_torch: Callable[[int], object] | None = None

    def keys(self, purpose: int, span: Span) -> list[int]:
        """Return what to pass to `apply` for each position of a span."""
        positions = span.positions
        counters = np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
        keys: list[int] = derive_many(
            derive(self._seed, purpose, span.pass_index), counters
        ).tolist()
        return keys

    def apply(self, key: int) -> None:
        self._seed_python(key)
        self._python.gauss_next = None
        # NumPy and torch expand 32 bits in the same way, so each gets its own half.
        self._seed_numpy(key & 0xFFFFFFFF)
        if self._seed_torch is not None:
            self._seed_torch(key >> 32)

    def notice_torch(self) -> bool:
        """Seed torch from now on if it has been imported. Return True the first time."""
        if self._seed_torch is not None:
            return False
        self._seed_torch = backends.torch_seeder()
        return self._seed_torch is not None

    def snapshot(self) -> object:
        """Return a value that changes when anything is drawn from the generators."""
        numpy_state: Any = np.random.get_state()
        return (
            random.getstate(),
            numpy_state[1].tobytes(),
            numpy_state[2:],
            backends.torch_generator_state(),
        )
