"""Counts the steps and rows in a loader's epochs by running its plan. It reads no data."""

from collections import Counter
from fractions import Fraction
from typing import NamedTuple

from ladle.loader import Loader
from ladle.plan.shard import Shard
from ladle.steering.loader_view import view_of

_MOST_WALKED = 20_000


class Epoch(NamedTuple):
    """The counts of one epoch. All except `steps` are summed over the ranks."""

    steps: int
    rows: int  # that the epoch has to cut into steps
    dropped: int
    padded: int
    last: int  # real rows in the last step
    last_by_rank: Counter[int]  # how many ranks get each number of them


class Run:
    """Counts the epochs of a new loader with a fixed batch size and `passes` passes an epoch."""

    def __init__(self, loader: Loader, passes: Fraction) -> None:
        self._plan = view_of(loader).next_plan()
        # After `_period` epochs, an epoch again starts at the start of a pass, so counts repeat.
        self._passes, self._period = passes, passes.denominator
        self._epochs: list[Epoch] = []
        self._dealt: dict[int, tuple[Counter[int], int]] = {}

    def epoch(self, number: int) -> Epoch:
        while len(self._epochs) <= number % self._period:
            self._epochs.append(self._walk())
        return self._epochs[number % self._period]

    def each(self, field: str, epochs: int) -> list[int]:
        """Return a count for each of the first epochs, up to where they repeat."""
        self._check(epochs)
        return [getattr(self.epoch(number), field) for number in range(min(epochs, self._period))]

    def total(self, field: str, epochs: int) -> int:
        counts, (rounds, rest) = self.each(field, epochs), divmod(epochs, self._period)
        return rounds * sum(counts) + sum(counts[:rest])

    def within(self, steps: int) -> tuple[int, int]:
        """Return the whole epochs that fit in so many steps, and the steps left over."""
        self._check(steps // self.epoch(0).steps)
        epochs = 0
        while steps >= self.epoch(epochs).steps:
            steps -= self.epoch(epochs).steps
            epochs += 1
            if epochs == self._period:
                rounds, steps = divmod(steps, self.total("steps", epochs))
                epochs += rounds * self._period
        return epochs, steps

    def _check(self, epochs: int) -> None:
        if min(epochs, self._period) > _MOST_WALKED:
            raise ValueError(
                f"Epochs of {self._passes} passes must be counted one by one, and {epochs:,} are "
                "too many. Give --passes-per-epoch as a simple fraction, such as 1/3."
            )

    def _walk(self) -> Epoch:
        plan = self._plan
        plan.fit_to_batch_size()
        start, steps, padded = plan.place, plan.steps_in_epoch(), 0
        if steps > 1:
            size, _, padding = self._deal()
            padded = padding * (steps - 1)
            plan.advance(size, steps - 1)
        last, by_rank, padding = self._deal()
        plan.advance(last)
        end = plan.place
        rows = plan.timeline.between(start.pass_index, end.pass_index)
        rows += end.position - start.position
        dropped = rows - (end.samples - start.samples)
        return Epoch(steps, rows, dropped, padded + padding, last, by_rank)

    def _deal(self) -> tuple[int, Counter[int], int]:
        """Return the coming step's real rows, how many ranks get how many, and its padding."""
        plan = self._plan.copy()
        step, ranks = plan.next_step(), plan.shard.world_size
        assert step is not None
        if step.global_rows not in self._dealt:
            by_rank, width = Counter[int](), 0
            for rank in range(ranks):
                plan.shard = Shard(rank, ranks)
                own = plan.next_step()
                assert own is not None
                by_rank[own.rows] += 1
                width += own.width
            self._dealt[step.global_rows] = by_rank, width - step.global_rows
        return step.global_rows, *self._dealt[step.global_rows]
