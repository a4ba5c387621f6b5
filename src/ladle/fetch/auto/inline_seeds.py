"""Seeds the global random generators on the training thread, just as a worker process would."""

from collections.abc import Sequence
from time import perf_counter

from ladle import backends
from ladle.fetch.pipeline.global_seeds import GlobalSeeds


class InlineSeeds(GlobalSeeds):
    """The `GlobalSeeds` that `AutoPool` uses while it times tasks inline.

    It also detects whether the user's code draws random numbers. The caller must restore the
    generators after each task.

    Attributes:
        seconds: the time spent on seeding since `start`, to subtract from a sample's cost.
    """

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.seconds = 0.0
        self._torch_drawn = False
        self._torch_key: int | None = None

    @property
    def drawn(self) -> bool:
        """Whether the user's code has been seen to draw from a global generator."""
        return self._in_use or self._torch_drawn

    def start(self) -> None:
        self._torch_key, self.seconds = None, 0.0
        super().start()

    def keys(self, purpose: int, pass_index: int, positions: Sequence[int]) -> list[int]:
        started = perf_counter()
        keys = super().keys(purpose, pass_index, positions)
        self.seconds += perf_counter() - started
        return keys

    def apply(self, key: int) -> None:
        started = perf_counter()
        if self._trial_left:
            self._look_at_torch()
        super().apply(key)
        self._torch_key = key >> 32
        self.seconds += perf_counter() - started

    def missed(self) -> bool:
        self._look_at_torch()
        return super().missed()

    def snapshot(self) -> object:  # type: ignore[override]
        started = perf_counter()
        value = super().snapshot()
        self.seconds += perf_counter() - started
        return value

    def _look_at_torch(self) -> None:
        """Detect a draw from torch's generator, by comparing it with a freshly seeded state."""
        if self._seed_torch is None or self._torch_key is None or self.drawn:
            return
        state = backends.torch_generator_state()
        self._seed_torch(self._torch_key)
        self._torch_drawn = state != backends.torch_generator_state()
