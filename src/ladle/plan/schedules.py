"""Batch sizes: schedules that follow the number of samples delivered, and budgets of tokens."""

import copy
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ladle._assignments import Settings
from ladle._checks import whole

# From the samples delivered so far, over all ranks, to the size of the next batch.
Schedule = Callable[[int], int]
_CONTAINERS = (list, dict, set)


class ScheduleSpec(NamedTuple):
    """The facts about a schedule that the plan can use without calling it."""

    saved: dict[str, Any]  # its form in a saved state
    # From a count of samples to the largest size that is known to come later, or 0.
    largest_after: Callable[[int], int] = lambda samples: 0
    state_version: int = 2  # the first version of the state's format that can hold `saved`


class BuiltinSchedule(Settings, ABC):
    """The parent of Ladle's own schedules, which never change and can be saved in a state."""

    @abstractmethod
    def _describe(self) -> ScheduleSpec: ...


def schedule_spec(schedule: Schedule) -> ScheduleSpec:
    """Describe any schedule. A user's own is code, so a state holds only its name."""
    by_name = {"custom": getattr(schedule, "__name__", type(schedule).__name__)}
    if not isinstance(schedule, BuiltinSchedule):
        return ScheduleSpec(by_name)
    spec = schedule._describe()  # noqa: SLF001
    # The arguments alone would not rebuild a user's subclass.
    return (
        spec if type(schedule) in (Ramp, Milestones) else ScheduleSpec(by_name, spec.largest_after)
    )


class Ramp(BuiltinSchedule):
    """A batch size that moves in a straight line from `start` to `stop`, and then stays there.

    Give it as a loader's `batch_size` or `global_batch_size`. Sizes are rounded towards `start`.

    - `start`, `stop`: the first size and the final one.
    - `samples`: how long the ramp lasts, in samples delivered over all ranks and epochs.
    - `multiple_of`: makes every size a multiple of this number, which must divide both ends.
    """

    _unit = 1  # for a ramp that an earlier release pickled

    def __init__(self, start: int, stop: int, *, samples: int, multiple_of: int = 1) -> None:
        self._start = whole("Ramp's start", start)
        self._stop = whole("Ramp's stop", stop)
        self._samples = whole("Ramp's samples", samples)
        self._unit = unit = whole("Ramp's multiple_of", multiple_of)
        for name, size in (("start", self._start), ("stop", self._stop)):
            if size % unit:
                below = size - size % unit
                near = f"{below} or {below + unit}" if below else unit
                raise ValueError(
                    f"Ramp's {name} is {size}, which is not a multiple of {unit}. Use {near}."
                )

    @property
    def _moves(self) -> int:
        return abs(self._stop - self._start) // self._unit

    def __call__(self, samples: int) -> int:
        moved = self._moved(samples) * self._unit
        return self._start + (moved if self._stop > self._start else -moved)

    def next_change(self, samples: int) -> int | None:
        """Return the next count of samples at which the size changes, or `None` after the last.

        - `samples`: the samples delivered so far, over all ranks and epochs.
        """
        moved = self._moved(samples)
        return None if moved == self._moves else -(-(moved + 1) * self._samples // self._moves)

    def _moved(self, samples: int) -> int:
        return self._moves * min(samples, self._samples) // self._samples

    def _describe(self) -> ScheduleSpec:
        units = [self._unit] * (self._unit > 1)
        saved = {"ramp": [self._start, self._stop, self._samples, *units]}
        return ScheduleSpec(saved, lambda samples: self._stop, 3 if units else 2)

    def __repr__(self) -> str:
        unit = f", multiple_of={self._unit}" * (self._unit > 1)
        return f"Ramp({self._start}, {self._stop}, samples={self._samples}{unit})"


class Milestones(BuiltinSchedule):
    """A batch size that changes at given counts of samples: `Milestones({0: 32, 100_000: 64})`.

    Give it as a loader's `batch_size` or `global_batch_size`.

    - `sizes`: a dict from a count of samples, delivered over all ranks and epochs, to a size. Each
      size holds from the first step that begins at or after its count. The key 0 is required.
    """

    def __init__(self, sizes: Mapping[int, int]) -> None:
        if not isinstance(sizes, Mapping):
            raise TypeError(f"Milestones takes a dict of {{samples: size}}, not {sizes!r}.")
        self._sizes = {
            whole("A milestone", at, 0): whole(f"The size at milestone {at}", size)
            for at, size in sizes.items()
        }
        if 0 not in self._sizes:
            raise ValueError(f"Milestones({sizes!r}) has no first size. Add one under the key 0.")
        self._milestones = sorted(self._sizes)

    def __call__(self, samples: int) -> int:
        return self._sizes[self._milestones[bisect_right(self._milestones, samples) - 1]]

    def next_change(self, samples: int) -> int | None:
        """Return the next count of samples at which the size changes, or `None` after the last.

        - `samples`: the samples delivered so far, over all ranks and epochs.
        """
        following = bisect_right(self._milestones, samples)
        return self._milestones[following] if following < len(self._milestones) else None

    def _describe(self) -> ScheduleSpec:
        saved = {"milestones": [[at, self._sizes[at]] for at in self._milestones]}
        return ScheduleSpec(saved, self._largest_after)

    def _largest_after(self, samples: int) -> int:
        return max((size for at, size in self._sizes.items() if at > samples), default=0)

    def __repr__(self) -> str:
        return f"Milestones({ {at: self._sizes[at] for at in self._milestones} })"


class Tokens(Settings):
    """A batch size in tokens: each batch gets as many rows as fit the budget once they are padded.

    Give it as the `batch_size` or `global_batch_size` of a loader whose order is `Buckets`. It
    supports `*`, `//` and `int()`, so `loader.batch_size *= 2` doubles the budget.

    - `count`: the budget. A batch's rows times its longest length stay within it. A global budget
      is divided evenly among the ranks.
    """

    def __init__(self, count: int) -> None:
        self._count = whole("The count of Tokens", count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and int(other) == self._count

    def __hash__(self) -> int:
        return self._count

    def __int__(self) -> int:
        return self._count

    def __mul__(self, factor: int) -> "Tokens":
        return Tokens(self._count * factor)

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> "Tokens":
        return Tokens(self._count // divisor)

    def __repr__(self) -> str:
        return f"Tokens({self._count})"


TOKENS_NEED_BUCKETS = "Tokens needs the length of each sample. Pass order=Buckets(lengths)."


class Sizing:
    """A size or a schedule as the user gave it: for each rank, or for all ranks together."""

    def __init__(self, size: Any, *, per_rank: bool) -> None:
        self.per_rank = per_rank
        self.name = "batch_size" if per_rank else "global_batch_size"
        self.tokens = isinstance(size, Tokens)
        size = int(size) if self.tokens else size
        self.size: int | Schedule = size if callable(size) else whole(self.name, size)

    @property
    def is_users(self) -> bool:
        """Whether the size comes from a user's own schedule, or a subclass of one of Ladle's."""
        return type(self.size) not in (int, Ramp, Milestones)

    @property
    def tells_changes(self) -> bool:
        """Whether the size is fixed, or its schedule says when it next changes."""
        return isinstance(self.size, int) or hasattr(self.size, "next_change")

    def given(self, samples: int) -> int:
        """Return the size, in the user's own unit, once `samples` have been delivered."""
        if isinstance(self.size, int):
            return self.size
        return whole(f"The {self.name} from {self.size!r} at {samples} samples", self.size(samples))

    def over_ranks(self, size: int, ranks: int) -> int:
        """Return the global size that a size in the user's unit stands for."""
        if self.per_rank:
            return size * ranks
        if size < ranks:
            raise ValueError(
                f"A global_batch_size of {size} leaves some of the {ranks} ranks without a row. "
                f"Use {ranks} or more."
            )
        return size

    def largest(self, samples: int, ranks: int) -> int:
        """Return the largest global size that is known to come."""
        size = self.given(samples)
        if not isinstance(self.size, int):
            size = max(size, schedule_spec(self.size).largest_after(samples))
        return size * ranks if self.per_rank else size

    def steps_unchanged(self, samples: int, global_size: int) -> int | float:
        """Return how many steps from here are known to have `global_size`: at least 1."""
        if isinstance(self.size, int):
            return math.inf
        next_change = getattr(self.size, "next_change", None)
        if next_change is None:
            return 1
        change = next_change(samples)
        return math.inf if change is None else max(1, -(-(int(change) - samples) // global_size))

    def for_copy(self) -> "Sizing":
        """Return the sizing for a copy of the loader, which must not change a user's schedule."""
        size = self.size.schedule if isinstance(self.size, _ScheduleOfCopy) else self.size
        if isinstance(size, (int, BuiltinSchedule)) or not getattr(size, "__dict__", None):
            return self
        return Sizing(_ScheduleOfCopy(size), per_rank=self.per_rank)


class _ScheduleOfCopy:
    """Calls a user's schedule object without changing it.

    Each call goes to a fresh copy of the object, and so sees attributes that the user has set
    since. If a call changes an attribute, the schedule has state, and that copy is kept for good.
    """

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self._is_own = schedule, False
        self.__name__ = getattr(schedule, "__name__", type(schedule).__name__)

    def __call__(self, samples: int) -> int:
        if self._is_own:
            return self.schedule(samples)
        before, trial = vars(self.schedule), copy.copy(self.schedule)
        if trial is self.schedule:
            return trial(samples)  # A function cannot be copied.
        vars(trial).update(
            {name: value.copy() for name, value in before.items() if type(value) in _CONTAINERS}
        )
        size = trial(samples)
        if any(_differs(before.get(name), value) for name, value in vars(trial).items()):
            self.schedule, self._is_own = trial, True
        return size

    def next_change(self, samples: int) -> int | None:
        next_change = getattr(self.schedule, "next_change", None)
        return samples + 1 if next_change is None else next_change(samples)

    def __repr__(self) -> str:
        return repr(self.schedule)


def _differs(before: Any, after: Any) -> bool:
    if type(after) in _CONTAINERS and type(before) is type(after):
        return len(before) != len(after)
    return before is not after
