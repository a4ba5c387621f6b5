"""Records how a run was steered, so that any of its steps can be found again.

Until a setting changes, each step of a plan follows from the one before. So a history needs a
*mark* only after a change or a jump. A mark holds the plan's settings and place just before a step.
"""

import math
import zlib
from bisect import bisect_right
from typing import TYPE_CHECKING, Any, NamedTuple

from ladle._errors import StateError
from ladle.plan import counters
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard

if TYPE_CHECKING:
    from ladle.plan.plan import Plan

VERSION = 1
# The oldest marks are dropped beyond either limit.
MOST_MARKS, MOST_CHARACTERS = 1000, 2**22
# The fields that the first mark leaves out if it has these values.
_USUAL = {"drop": False}


class Mark(NamedTuple):
    """A plan just before a step, as plain JSON values.

    Attributes:
        step: the number of that step.
        since: the step at which the run jumped here. It is `step` if no steps were left out.
        changes: the JSON of `since`, and of the `fields` that differ from the mark before.
        total: the characters of the changes of this mark and all earlier ones.
    """

    step: int
    since: int
    fields: dict[str, Any]
    changes: str
    total: int

    @property
    def has_users_size(self) -> bool:
        """Whether the size is one that a user's own schedule gave."""
        return "users" in self.fields["size"]

    def last_for(self, plan: "Plan") -> str:
        """Return the plan's `last`, unless that would give other steps than the run had here."""
        drops = self.fields["drop"]
        return plan.last if drops == (plan.last == "drop") else "drop" if drops else "keep"


class History(NamedTuple):
    """The marks of a run. It is immutable: a plan replaces its history as it moves.

    Attributes:
        past: the marks up to the plan's place, oldest first.
        future: the marks that a replay has yet to reach. It is empty unless a replay is running.
        left: the plan's attributes just after the last step. Any difference from them is steering.
        due: the step at which the replay must next apply a mark.
        chosen: how often the user had set the weights when the replay began.
        schedule: a user's own schedule, which takes over again when the replay ends.
    """

    past: tuple[Mark, ...] = ()
    future: tuple[Mark, ...] = ()
    left: dict[str, Any] | None = None
    due: float = math.inf
    chosen: int = 0
    schedule: Sizing | None = None

    @property
    def marks(self) -> tuple[Mark, ...]:
        return self.past + self.future

    def count_until(self, step: int) -> int:
        """Count the marks that are not later than a step."""
        return bisect_right(self.marks, step, key=lambda mark: mark.step)

    def is_replaying(self, plan: "Plan") -> bool:
        """Tell whether a replay is running, and the user has not ended it by setting weights."""
        return bool(self.future) and _times_chosen(plan) == self.chosen

    def noting(self, plan: "Plan") -> "History":
        """Return this history with a mark for `plan`, if it was steered since its last step."""
        if self.future:
            return self  # Steering would have ended the replay.
        step, left = plan.place.step, self.left
        if not self.past or left is None:
            return self.with_mark(plan, step)
        last = self.past[-1]
        may_differ = plan.sizing.is_users or attributes(plan) != left
        # Rewrite a mark that no step has followed yet: the order's layout may have been set since.
        if last.step == step or (may_differ and fields_of(plan) != _expected(plan, left, last)):
            return self.with_mark(plan, min(step, left["place"].step))
        return self

    def with_mark(self, plan: "Plan", since: int) -> "History":
        """Add a mark for `plan`, replacing any from its step on. The run jumped at step `since`."""
        step = plan.place.step
        # Two jumps in a row are replayed as one.
        since = min([since, *(mark.since for mark in self.past if mark.step in (since, step))])
        past = self.past[: self.count_until(step - 1)]
        past = (*past, mark_after(past[-1] if past else None, since, fields_of(plan)))
        while len(past) > MOST_MARKS or past[-1].total - past[0].total > MOST_CHARACTERS:
            past = past[1:]
        return History(past, (), attributes(plan))

    def with_end(self, plan: "Plan") -> "History":
        """Add a future mark for `plan`, at which a replay will end. This drops no old mark."""
        last, step = self.past[-1], plan.place.step
        if last.step == step:
            return self
        return self._replace(future=(mark_after(last, step, fields_of(plan)),))

    def leaving(self, plan: "Plan") -> "History":
        """Record the attributes of a plan that has moved without being steered, as `left`."""
        past, future, _, *rest = self
        return History(past, future, attributes(plan), *rest)  # type: ignore[arg-type]

    def with_future(self, marks: tuple[Mark, ...]) -> "History":
        """Return this history with some later marks after its last."""
        chain = [self.past[-1]]
        for mark in marks:
            chain.append(mark_after(chain[-1], mark.since, mark.fields))
        return self._replace(future=tuple(chain[1:]))

    def divided(self, plan: "Plan", schedule: Sizing | None) -> "History":
        """Return this history with its marks split into past and future at the plan's step."""
        step, marks = plan.place.step, self.marks
        past = marks[: self.count_until(step)]
        future = marks[len(past) :]
        dues = (mark.since if mark.since > step else mark.step for mark in future)
        due = min(dues, default=math.inf)
        return History(past, future, attributes(plan), due, _times_chosen(plan), schedule)

    def save(self) -> list[str]:
        """Return the marks as JSON texts. `torch.distributed.checkpoint` would flatten dicts."""
        if not (marks := self.marks):
            return []
        first = mark_after(None, marks[0].since, marks[0].fields)
        texts = [mark.changes for mark in (first, *marks[1:])]
        return [f"{VERSION}:{_checksum(texts)}", *texts]

    @classmethod
    def loaded(cls, saved: Any, plan: "Plan", schedule: Sizing | None) -> "History":
        """Return the history in a state. `plan` has already been loaded from that state."""
        import json

        if not saved:
            return cls()
        head, *texts = saved
        if head != f"{VERSION}:{_checksum(texts)}":
            raise StateError(
                "The state's history is damaged, or is that of a later release. To go on without "
                "it, set state['history'] = []."
            )
        marks: list[Mark] = []
        for text in texts:
            changes = json.loads(text)
            since, total = changes.pop("since"), len(text) + (marks[-1].total if marks else 0)
            fields = (marks[-1].fields if marks else _USUAL) | changes
            marks.append(Mark(fields["place"]["step"], since, fields, text, total))
        history = cls(tuple(marks)).divided(plan, schedule)
        if history.future and marks[-1].has_users_size and schedule is None:
            raise StateError(
                "The state was saved while replaying a run that has a schedule of your own, which "
                "this loader lacks. Give the loader that schedule before loading."
            )
        # The next step gets a mark if this loader has other ranks or another `last`.
        mark = history.past[-1]
        then = {"shard": Shard(0, mark.fields["ranks"] or 1), "last": mark.last_for(plan)}
        return history._replace(left=attributes(plan) | then)


def attributes(plan: "Plan") -> dict[str, Any]:
    return {**plan.__dict__, "history": None}


def _times_chosen(plan: "Plan") -> int:
    weights = plan.timeline.without_echo().live_weights
    return 0 if weights is None else weights.chosen[0]


def fields_of(plan: "Plan") -> dict[str, Any]:
    """Return all that decides a plan's steps, beyond the arguments of its loader."""
    fields = counters.save(plan)
    if plan.sizing.is_users:
        # A user's schedule may not give the same sizes again.
        fields["size"] = {
            "per_rank": plan.sizing.per_rank,
            "value": plan.given_size(),
            "users": True,
        }
    ranks_matter = plan.grouped or plan.sizing.per_rank
    return fields | {
        "drop": plan.last == "drop",
        "layout": plan.save_layout(),
        "weights": plan.timeline.without_echo().save_weights(),
        "ranks": plan.shard.world_size if ranks_matter else None,
    }


def mark_after(before: Mark | None, since: int, fields: dict[str, Any]) -> Mark:
    import json

    known = _USUAL if before is None else before.fields
    # Compared as they will be loaded, with lists for tuples.
    new = json.loads(
        json.dumps({key: own for key, own in fields.items() if known.get(key, ()) != own})
    )
    new = {key: own for key, own in new.items() if known.get(key, ()) != own}
    text = json.dumps({"since": since, **new}, separators=(",", ":"), sort_keys=True)
    total = len(text) + (0 if before is None else before.total)
    return Mark(fields["place"]["step"], since, known | new, text, total)


def _expected(plan: "Plan", left: dict[str, Any], last: Mark) -> dict[str, Any]:
    """Return the fields that the plan would have, had nobody steered it."""
    before = plan.copy()
    vars(before).update(left)
    if not before.sizing.is_users:
        return fields_of(before)
    # Do not ask a schedule that has been replaced, or ask this one twice.
    before.sizing = Sizing(1, per_rank=before.sizing.per_rank)
    return fields_of(before) | {"size": last.fields["size"]}


def _checksum(texts: list[str]) -> int:
    return zlib.crc32("\n".join(texts).encode())
