"""Derives randomness by hashing coordinates, such as the seed, the pass and the position.

A result therefore does not depend on which worker computes it, or when. Saved states rely on every
constant here: changing one changes the order of stored runs.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

# The purposes of keys. Two uses of one seed must never get the same random numbers.
ORDER, SPLIT, AUGMENT, BATCH, SAMPLE_GLOBALS, BATCH_GLOBALS, ECHO, USE_GLOBALS = range(1, 9)
DRAWS, REPLACE, MIX, PACK = 9, 10, 11, 12

_MASK = 2**64 - 1
_GAMMA = 0x9E3779B97F4A7C15
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def derive(*coordinates: int) -> int:
    """Hash integers to 64 bits by chaining the SplitMix64 finaliser."""
    key = 0
    for coordinate in coordinates:
        key = ((key ^ coordinate) + _GAMMA) & _MASK
        key = ((key ^ (key >> 30)) * _FIRST) & _MASK
        key = ((key ^ (key >> 27)) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def derive_many(key: int, counters: Ids) -> NDArray[np.uint64]:
    """Hash each counter under `key`. Distinct counters give distinct results."""
    return _finalised(counters.astype(np.uint64) * np.uint64(_GAMMA) + np.uint64(key))


def derive_rows(key: int, counters: Ids, width: int) -> NDArray[np.uint64]:
    """Return one row for each counter `c`: `derive_many` of `c` up to `c + width - 1`."""
    firsts = counters.view(np.uint64) * np.uint64(_GAMMA) + np.uint64(key)
    return _finalised(firsts[:, None] + np.arange(width, dtype=np.uint64) * np.uint64(_GAMMA))


def _finalised(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    # In place, since fresh memory for each step would cost as much as the arithmetic.
    spare = words >> np.uint64(30)
    words ^= spare
    words *= np.uint64(_FIRST)
    words ^= np.right_shift(words, np.uint64(27), out=spare)
    words *= np.uint64(_SECOND)
    words ^= np.right_shift(words, np.uint64(31), out=spare)
    return words


def fractions(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Turn hashes into floats in [0, 1). The arithmetic is exact, so all platforms agree."""
    return np.multiply((words >> np.uint64(11)).view(np.int64), 2.0**-53, dtype=np.float64)


def below(words: NDArray[np.uint64], limits: Ids | int) -> Ids:
    """Turn hashes into integers in [0, `limits`)."""
    # As `fractions(words) * limits`, since a power of two scales exactly.
    return ((words >> np.uint64(11)).view(np.int64) * (limits * 2.0**-53)).astype(np.int64)


class KeyedGenerator:
    """One NumPy generator, re-keyed for each use: far cheaper than building a new one."""

    def __init__(self, seed: int, purpose: int) -> None:
        self._key = [derive(seed, purpose), 0]
        self._counter = [0, 0, 0, 0]
        self._state = {
            "bit_generator": "Philox",
            "state": {"key": self._key, "counter": self._counter},
            "buffer": [0, 0, 0, 0],
            "buffer_pos": 4,
            "has_uint32": 0,
            "uinteger": 0,
        }
        # Built from a key it has no seed sequence, so `spawn`, which would depend on
        # earlier calls, fails instead of quietly varying with the worker.
        self._bits = np.random.Philox(key=0)
        self._generator = np.random.Generator(self._bits)

    def at(self, pass_index: int, position: int) -> np.random.Generator:
        """Return the generator for one position. It is valid until the next call."""
        self._key[1] = pass_index
        self._counter[3] = position
        self._bits.state = self._state  # type: ignore[assignment]
        return self._generator
