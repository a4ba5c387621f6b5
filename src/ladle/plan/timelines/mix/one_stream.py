"""Shows the plan of a mix as one of its streams sees it, so that it is read as any stream is."""

from math import gcd

from ladle.plan.plan import Plan
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.mix.named import NamedMixTimeline
from ladle.plan.timelines.stream import UNKNOWN


class OneStream(Timeline):
    """Tells which items of one stream the positions of a mix need. It gives no ids itself.

    Attributes:
        paused: whether the stream has no turns to come.
    """

    sized = False

    def __init__(self, mix: NamedMixTimeline, source: int) -> None:
        super().__init__(None, UNKNOWN, mix.seed)
        self._mix, self._source, self._stream = mix, source, mix.stream(source)
        changes = mix.changes_with(source)
        self.paused = not changes
        self.stripes = gcd(*(change.stripes or 1 for change in changes or mix.changes[-1:]))

    # Both bounds are rounded to a whole turn of every stripe, so that steps can share the counting.

    def oldest_id(self, pass_index: int, position: int) -> int:
        positions = self._mix.next_positions(self._source, position - position % self.stripes)
        return self._stream.oldest_id(pass_index, int(positions.min()))

    def horizon(self, pass_index: int, position: int) -> int:
        end = position - position % self.stripes + self.stripes
        positions = self._mix.next_positions(self._source, end)
        return self._stream.horizon(pass_index, int(positions.max()) - len(positions))


def as_seen_by(plan: Plan, source: int) -> tuple[Plan, bool]:
    """Return a copy of a mix's plan for the stream with that number, and whether it is paused."""
    mix, own = plan.timeline.without_echo(), plan.copy()
    assert isinstance(mix, NamedMixTimeline)
    stream = OneStream(mix.in_lap(plan.place.pass_index), source)
    own.timeline = plan.timeline.with_loads(stream)
    return own, stream.paused
