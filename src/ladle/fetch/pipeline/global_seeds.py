"""Seeds `random`, `numpy.random` and torch from each sample's position, in worker processes.

Seeding `random` and NumPy costs more than reading a cheap sample, and most datasets never draw from
them. So if the first samples draw nothing, seeding stops and the two generators are only watched.
If a later task does draw, it is run again with seeding. The values are the same either way.
"""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ladle import backends
from ladle._keys import derive, derive_many

_TRIAL_SAMPLES = 256


class GlobalSeeds:
    """Seeds the global generators of one worker process or actor, for each sample and batch.

    The `Pipeline` calls `apply` before user code runs. After each task, `perform_seeded` asks
    `missed` whether the task must be run again.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._seed_torch: Callable[[int], object] | None = None
        self._trial_left = _TRIAL_SAMPLES
        self._in_use = False
        # Private copies, which match the global generators until other code draws from those.
        self._python, self._numpy = random.Random(), np.random.RandomState()

    def start(self) -> None:
        """Begin watching, once the source has been opened and has imported what it needs."""
        self._seed_torch = backends.torch_seeder()
        self._reseed(0)

    @property
    def needed(self) -> bool:
        """Whether `apply` has anything to do."""
        return self._in_use or self._trial_left > 0 or self._seed_torch is not None

    def keys(self, purpose: int, pass_index: int, positions: Sequence[int]) -> list[int]:
        """Return what to pass to `apply` for each position."""
        counters, key = np.array(positions, np.int64), derive(self._seed, purpose, pass_index)
        keys: list[int] = derive_many(key, counters).tolist()
        return keys

    def apply(self, key: int) -> None:
        # Always, since code may read `torch.initial_seed()` without drawing.
        if self._seed_torch is not None:
            self._seed_torch(key >> 32)
        if self._trial_left and not self._in_use:
            self._in_use = self._drawn()
            self._trial_left -= 1
        elif not self._in_use:
            return
        self._reseed(key)

    def missed(self) -> bool:
        """Tell whether the task just run may have drawn from a generator that was not seeded."""
        missed = False
        if self._seed_torch is None:
            self._seed_torch = backends.torch_seeder()
            missed = self._seed_torch is not None
        if not self._in_use and self._drawn():
            self._in_use = True
            missed |= not self._trial_left
        return missed

    @staticmethod
    def snapshot() -> object:
        """Return a value that changes when anything is drawn from the generators."""
        numpy_state: Any = np.random.get_state(legacy=False)
        return random.getstate(), pickle.dumps(numpy_state), backends.torch_generator_state()

    def _reseed(self, key: int) -> None:
        random.seed(key)
        # NumPy and torch expand 32 bits in the same way, so each gets its own half.
        np.random.seed(key & 0xFFFFFFFF)
        if not self._in_use:
            self._python.seed(key)
            self._numpy.seed(key & 0xFFFFFFFF)

    def _drawn(self) -> bool:
        own = self._python.random(), self._numpy.random_sample()
        return (random.random(), np.random.random_sample()) != own
