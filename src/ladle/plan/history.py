"""Remembers how a run was steered, so that any of its steps can be found again.

Left alone, a plan's steps follow from where it stands. So a history needs a *mark* only where a
step did not follow from the one before: the plan's settings and place, just before that step.
"""

import math
import zlib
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


class History(NamedTuple):
    """The marks of a run. A plan holds one, and replaces it as it moves.

    Attributes:
        past: the marks up to the plan's place, oldest first.
        future: those that a replay has yet to reach.
        left: the plan's attributes as the last step left them. Any difference is steering.
        due: the step at which the replay next has something to do.
        chosen: how often the user had set the weights when the replay began.
        schedule: a user's own schedule, which takes over again when the replay ends.
    """

    past: tuple[Mark, ...] = ()
    future: tuple[Mark, ...] = ()
    left: dict[str, Any] | None = None
    due: float = math.inf
    chosen: int = 0
    schedule: Sizing | None = None

    def noting(self, plan: "Plan") -> "History":
        """Return this history with a mark for `plan`, if it was steered since its last step."""
        step, left, last = plan.place.step, self.left, self.past[-1] if self.past else None
        if self.future and times_chosen(plan) != self.chosen:
            return History(self.past, (), left).noting(plan)
        if last is None or left is None:
            return self.with_mark(plan, step)
        is_new = last.step == step
        if is_new or attributes(plan) != left or plan.sizing.is_users:
            if fields_of(plan) != _expected(plan, left, last):
                return self.with_mark(plan, min(step, left["place"].step))
            if is_new and not self.future:
                # The mark is of a saved state or a skip. Its order may have been settled since.
                return self.with_mark(plan, step)
        return self

    def with_mark(self, plan: "Plan", since: int) -> "History":
        """Return the marks before the plan's step, and one for it. A replay ends."""
        past, step = self.past, plan.place.step
        while past and (past[-1].step >= step or past[-1].step == since):
            if past[-1].step in (step, since):
                since = min(since, past[-1].since)
            if past[-1].step < step:
                break
            past = past[:-1]
        past = (*past, mark_after(past[-1] if past else None, since, fields_of(plan)))
        while len(past) > MOST_MARKS or past[-1].total - past[0].total > MOST_CHARACTERS:
            past = past[1:]
        return History(past, (), attributes(plan))

    def leaving(self, plan: "Plan") -> "History":
        """Return this history for a plan that has moved without being steered."""
        past, future, _, *rest = self
        return History(past, future, attributes(plan), *rest)  # type: ignore[arg-type]

    def with_future(self, marks: tuple[Mark, ...]) -> "History":
        """Return this history with some later marks after its last."""
        chain = [self.past[-1]]
        for mark in marks:
            chain.append(mark_after(chain[-1], mark.since, mark.fields))
        return self._replace(future=tuple(chain[1:]))

    def without_future(self) -> "History":
        return History(self.past, (), self.left) if self.future else self

    def divided(self, plan: "Plan", schedule: Sizing | None) -> "History":
        """Return this history for a plan that has come to stand anywhere among its marks."""
        step, marks = plan.place.step, self.past + self.future
        past = tuple(mark for mark in marks if mark.step <= step)
        future = marks[len(past) :]
        dues = (mark.since if mark.since > step else mark.step for mark in future)
        due = min(dues, default=math.inf)
        return History(past, future, attributes(plan), due, times_chosen(plan), schedule)

    def save(self) -> list[str]:
        """Return texts, since `torch.distributed.checkpoint` would take any dicts apart."""
        if not (marks := self.past + self.future):
            return []
        first = mark_after(None, marks[0].since, marks[0].fields)
        texts = [mark.changes for mark in (first, *marks[1:])]
        return [f"{VERSION}:{_checksum(texts)}", *texts]

    @classmethod
    def loaded(cls, saved: Any, plan: "Plan", schedule: Sizing | None) -> "History":
        """Return the history of a state, for the plan that stands where that was saved."""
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
            fields = (marks[-1].fields if marks else {}) | changes
            marks.append(Mark(fields["place"]["step"], since, fields, text, total))
        history = cls(tuple(marks)).divided(plan, schedule)
        # The next step is steered if it has other ranks, and they matter.
        ranks = history.past[-1].fields["ranks"] if history.past else None
        return history._replace(left=attributes(plan) | {"shard": Shard(0, ranks or 1)})


def attributes(plan: "Plan") -> dict[str, Any]:
    return {**plan.__dict__, "history": None}


def times_chosen(plan: "Plan") -> int:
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
        "layout": plan.save_layout(),
        "weights": plan.timeline.without_echo().save_weights(),
        "ranks": plan.shard.world_size if ranks_matter else None,
    }


def mark_after(before: Mark | None, since: int, fields: dict[str, Any]) -> Mark:
    import json

    known = {} if before is None else before.fields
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
