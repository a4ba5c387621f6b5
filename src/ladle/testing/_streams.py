"""Tests a stream against the guarantees, for `check_source`."""

from itertools import islice
from typing import Any

from ladle.fetch.copying import private_copy
from ladle.fetch.streams.item_checksum import checksum
from ladle.fetch.streams.stream_objects import forget_loaded_states
from ladle.sources.stream import SNAPSHOT_EVERY, Reading, Stream, part_of, stream_spec
from ladle.testing._values import Snapshot, require_same, snapshot
from ladle.testing._verdicts import blaming, broken
from ladle.testing._workers import check_workers, loader_on

_AFRESH = (
    "it is random without a seed, or goes on from where it stopped. Each iteration must start "
    "afresh, and only the pass that set_epoch is told may decide the items"
)
_STATE = (
    "state_dict is one item off, or leaves out something that decides the rest, such as a buffer "
    "or a generator; or __iter__ undoes load_state_dict"
)


def check_stream(stream: Stream, rebuilt: Stream | None, limit: int, workers: Any) -> None:
    """Try a stream, or its first and last part. `rebuilt` stands for another process's stream."""
    count = stream_spec(stream).parts or 1
    spec = stream_spec(first := part_of(stream, 0))
    loader = loader_on(workers, Stream(spec.make, keep=spec.keep))
    expected = _check_passes(first, rebuilt and part_of(rebuilt, 0), limit)
    if count > 1:
        last = part_of(stream, count - 1)
        _check_passes(last, rebuilt and part_of(rebuilt, count - 1), limit)
        _require_other_items(first, last, limit)
    check_workers(loader, range(len(expected)), expected)


def _require_other_items(first: Stream, last: Stream, limit: int) -> None:
    ours, theirs = (
        list(map(checksum, islice(Reading(part, stream_spec(part).iterable(), 0), limit)))
        for part in (first, last)
    )
    # Items that are all alike, or that a checksum cannot see into, prove nothing.
    if ours == theirs and len(set(ours)) > 1:
        cause = "make_iterator ignores the part that it is given"
        raise broken("Coverage", f"{last!r} has the same items as part 0", cause)


def _check_passes(stream: Stream, rebuilt: Stream | None, limit: int) -> list[Snapshot]:
    """Try the first `limit` items of two passes, and return those of the first."""
    passes = [_first_reading(stream, pass_index, limit) for pass_index in (0, 1)]
    for pass_index, expected in enumerate(passes):
        how = f"when pass {pass_index} is read again"
        _require_rest("Invariance", how, _AFRESH, stream, pass_index, 0, None, expected)
        if rebuilt is not None:
            how = f"in pass {pass_index} of another build"
            _require_rest("Resume", how, _AFRESH, rebuilt, pass_index, 0, None, expected)
        for cut, state in _states(stream, pass_index, len(expected)).items():
            how = f"after loading the state from before item {cut} of pass {pass_index}"
            _require_rest(
                "Resume", how, _STATE, rebuilt or stream, pass_index, cut, state, expected
            )
    return passes[0]


def _first_reading(stream: Stream, pass_index: int, limit: int) -> list[Snapshot]:
    items, expected = [], []
    with blaming("Coverage", f"reading pass {pass_index}", "an item is damaged, or `keep` fails"):
        for item in islice(Reading(stream, stream_spec(stream).iterable(), pass_index), limit):
            items.append(private_copy(item))
            expected.append(snapshot(item))
    if not items:
        cause = "`keep` refuses all, or the stream is not started anew for each pass"
        raise broken("Coverage", f"pass {pass_index} has no items", cause)
    require_same(
        "Ownership",
        "item {} changed when later items were read",
        "the stream yields one object again and again. Ladle copies only containers, arrays and "
        "tensors, so yield a new object each time",
        range(len(items)),
        expected,
        items,
    )
    return expected


def _states(stream: Stream, pass_index: int, count: int) -> dict[int, Any]:
    """Return the stream's own state before some of its first `count` items, if it has one."""
    cuts, states = {1, count // 2, count - 1, SNAPSHOT_EVERY}, {}
    with blaming("Resume", "saving a state", "the state holds something that cannot be copied"):
        reading = Reading(stream, stream_spec(stream).iterable(), pass_index)
        for _ in islice(reading, count - 1):
            if reading.number in cuts and (state := reading.state()) is not None:
                states[reading.number] = state
    return states


def _require_rest(
    law: str,
    how: str,
    cause: str,
    stream: Stream,
    pass_index: int,
    cut: int,
    state: Any,
    expected: list[Snapshot],
) -> None:
    numbers = range(cut, len(expected))
    with blaming(law, f"the stream, {how},", cause):
        made = stream_spec(stream).iterable()
        try:
            reading = Reading(stream, made, pass_index, cut, state)
            found = list(map(private_copy, islice(reading, len(numbers))))
        finally:
            if cut:
                forget_loaded_states(made)
    count = len(found)
    require_same(
        law, f"item {{}} differs {how}", cause, numbers[:count], expected[cut:][:count], found
    )
    if count < len(numbers):
        raise broken(law, f"the stream ends before item {numbers[count]} {how}", cause)
