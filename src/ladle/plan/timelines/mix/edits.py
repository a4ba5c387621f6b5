"""Fits a loaded plan to a named mix that has gained or lost sources, or has another length."""

from collections.abc import Mapping
from typing import Any

from ladle._errors import StateError
from ladle.plan.history import History
from ladle.plan.plan import Plan
from ladle.plan.span import RunPosition
from ladle.plan.timelines.mix.bucketed import BucketedMixTimeline
from ladle.plan.timelines.mix.leavers import Leavers
from ladle.plan.timelines.mix.named import NamedMixTimeline, PassLength


def follow_edits(plan: Plan, state: Mapping[str, Any]) -> None:
    """Adapt `plan`, just loaded from `state`, to the sources that the mix has now."""
    mix = _mix_of(plan)
    bucketed = plan.timeline if isinstance(plan.timeline, BucketedMixTimeline) else None
    if state["order"]["fingerprint"] is not None:
        _refuse_other_orders(mix)
        if bucketed is not None:
            bucketed.refuse_other_lengths(state["order"]["layout"])
    had = {member.name for member in mix.members if member.present}
    edited = had != set(mix.sources)
    if edited and not mix.order.names:
        raise StateError(
            f"The Mix had {len(had)} sources and now has {len(mix.sources)}. Build it as it was. "
            "Only a Mix with names, as in Mix({'web': web}), can gain or lose sources at a resume."
        )
    mix = mix.with_present_sources()
    gained_or_lost_streams = mix.sized != (mix.order.length is not None)
    if plan.timeline.factor and gained_or_lost_streams:
        raise StateError(
            "Under echo, a Mix cannot gain its first stream or lose its last at a resume, since "
            "the buffer is laid out otherwise for streams. Build the Mix as it was. To stop "
            "reading a stream, give it a weight of 0."
        )
    if mix.order.length is None and mix.sized:
        start = plan.start if state["epoch_length"] == repr(plan.epoch_length) else plan.place
        plan.seek(plan.epoch, 0, _in_lap(mix, start), _in_lap(mix, plan.place))
        mix = mix.replaced(passes=())
    _set_mix(plan, mix)
    if edited or gained_or_lost_streams:
        plan.end_replay()
        # The next step gets a mark. Earlier steps with other kinds of passes cannot be found again.
        plan.history = History(() if gained_or_lost_streams else plan.history.past)
    if not plan.history.future:
        follow_length(plan)
    plan.leavers = Leavers.of(state, mix.sources)
    plan.shares = None if mix.in_parts else plan.shares
    plan.refresh()
    if edited and bucketed is None:
        # The saved weights are those of other sources, so the weights of the `Mix` take over.
        plan.sync_timeline()
        _refuse_buffered_leavers(plan)


def follow_length(plan: Plan) -> None:
    """Give the length of today's mix to the passes that have not begun."""
    mix = _mix_of(plan)
    if mix.order.length is not None:
        fitted = _with_length(mix, mix.order.length, plan.place)
        if fitted.passes != mix.passes:
            _set_mix(plan, fitted)
            plan.refresh()


def _set_mix(plan: Plan, mix: NamedMixTimeline) -> None:
    timeline = plan.timeline
    if isinstance(timeline, BucketedMixTimeline):
        plan.timeline = timeline.with_mix(mix)
    else:
        plan.timeline = timeline.with_loads(mix)


def _mix_of(plan: Plan) -> NamedMixTimeline:
    mix = plan.timeline.without_echo().without_groups()
    assert isinstance(mix, NamedMixTimeline)
    return mix


def _refuse_other_orders(mix: NamedMixTimeline) -> None:
    for name, fingerprint, _ in mix.members:
        if name in mix.sources and mix.sources[name].fingerprint != fingerprint:
            raise StateError(
                f"The source {name!r} gives other ids than when the state was saved, since its "
                "blocks, shuffle_window or shuffle_buffer differ. Build it as it was. If the "
                "change is deliberate, set state['order']['fingerprint'] = None."
            )


def _with_length(mix: NamedMixTimeline, length: int, place: RunPosition) -> NamedMixTimeline:
    passes, first = mix.passes, place.pass_index + (place.position > 0)
    if not passes:
        # The last stream has left, so the pass that had no end needs one.
        passes = (PassLength(place.pass_index, 0, (place.position // length + 1) * length),)
    turn = mix.replaced(passes=passes).turn(first, 0)
    passes = tuple(one for one in passes if one.pass_index < first)
    if not passes or passes[-1].length != length:
        passes += (PassLength(first, turn, length),)
    return mix.replaced(passes=passes)


def _in_lap(mix: NamedMixTimeline, place: RunPosition) -> RunPosition:
    """Return a place as a mix with streams counts it: by its turn, within one endless pass."""
    turn = max(0, mix.turn(*place.on_timeline))
    return RunPosition(place.step, place.samples, mix.lap, turn)


def _refuse_buffered_leavers(plan: Plan) -> None:
    """Refuse to remove a source whose samples echo has yet to use."""
    mix, (pass_index, position) = _mix_of(plan), plan.place.on_timeline
    oldest = mix.turn(pass_index, plan.timeline.oldest_load(pass_index, position))
    for change in mix.changes_from(oldest):
        for member, share in zip(mix.members, change.shares, strict=True):
            if share and not member.present:
                when = "the next pass has begun" if mix.sized else "the buffer has turned over"
                raise StateError(
                    f"The source {member.name!r} has left the Mix, and echo has yet to use some "
                    "of its samples. Resume with it, set its weight to 0, and remove it once "
                    f"{when}."
                )
