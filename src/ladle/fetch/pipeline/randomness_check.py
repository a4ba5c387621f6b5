"""Detects a random source or `prepare`, whose randomness echo or a cache would freeze."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ladle import _trees
from ladle.fetch.pipeline.global_seeds import GlobalSeeds
from ladle.fetch.samples.collate import as_array

# Users of echo or a cache have slow reads. So read a sample again early only if loading it drew
# from a global generator. Otherwise check later, when one more read no longer matters.
_WATCHED_LOADS = 8
_LATE_LOADS = 1024
_TRIES_AFTER_A_DRAW = 8


class RandomnessCheck:
    """Loads one sample again, and compares. `SampleLoader` calls it around each load.

    It runs on worker 0 only, and turns `active` off after its one comparison.
    """

    def __init__(self) -> None:
        self.active = True
        self._loads = 0
        self._first_pass: int | None = None
        self._generators: object = None

    def before(self) -> None:
        self._generators = GlobalSeeds.snapshot() if self._loads < _WATCHED_LOADS else None

    def after(
        self, pass_index: int, index: int, sample: Any, load_again: Callable[[], Any]
    ) -> str | None:
        """Take note of a load. Return a warning if it was checked, and came out differently."""
        self._loads += 1
        if self._first_pass is None:
            self._first_pass = pass_index
        drew = self._generators is not None and self._generators != GlobalSeeds.snapshot()
        if not drew and self._loads < _LATE_LOADS and pass_index == self._first_pass:
            return None
        self.active = False
        # A check must never be what stops a run.
        with suppress(Exception):
            contents, tries = _contents(sample), range(_TRIES_AFTER_A_DRAW if drew else 1)
            if any(_contents(load_again()) != contents for _ in tries):
                return (
                    f"Two reads of sample {index} differ, so the source or `prepare` is random. "
                    "Echo and a cache repeat one read, and freeze that randomness. Move it to "
                    "`augment`, which runs anew at each use."
                )
        return None


def _contents(node: Any) -> list[Any]:
    """Flatten a sample into comparable values, so that NaN equals NaN and identity is ignored."""
    contents: list[Any] = []
    for leaf in _trees.leaves(node):
        array = as_array(leaf)
        if array is not None and not array.dtype.hasobject:
            contents.append((array.shape, array.tobytes()))
        elif array is not None or isinstance(leaf, list):
            contents.append(list(map(_contents, leaf if array is None else array.ravel())))
        elif isinstance(leaf, (str, bytes, set, frozenset)):
            contents.append(leaf)
        else:
            contents.append(pickle.dumps(leaf))
    return contents
