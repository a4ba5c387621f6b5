"""Ramp(multiple_of=)."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ids_of

from ladle import Loader, Ramp


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 60), st.integers(1, 8))
def test_it_is_the_straight_line_rounded_towards_the_start(start, stop, samples, unit):
    start, stop = start * unit, stop * unit
    ramp, line = (
        Ramp(start, stop, samples=samples, multiple_of=unit),
        Ramp(start, stop, samples=samples),
    )
    sizes = list(map(ramp, range(samples + 2)))
    assert (sizes[0], sizes[samples]) == (start, stop)
    for at, size in enumerate(sizes):
        assert size % unit == 0 and 0 <= abs(line(at) - start) - abs(size - start) < unit
        later = (other for other in range(at, len(sizes)) if sizes[other] != size)
        assert ramp.next_change(at) == next(later, None)


def test_a_state_holds_the_multiple_and_is_as_before_without_one():
    loader, resumed = (
        Loader(range(500), Ramp(4, 32, samples=200, multiple_of=4)),
        Loader(range(500), 4),
    )
    steps, loop = len(loader), loader.batches()
    sizes = [len(next(loop)) for _ in range(9)]
    resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
    rest = [batch.ids.tolist() for batch in loop]
    assert ids_of(resumed) == rest and len(sizes + rest) == steps
    assert set(sizes) == {4, 8} and len(rest[-2]) == 32
    assert (state["version"], state["size"]["value"]) == (3, ["ramp", [4, 32, 200, 4]])
    plain = Loader(range(500), Ramp(4, 32, samples=200, multiple_of=1)).state_dict()
    assert (plain["version"], plain["size"]["value"]) == (2, ["ramp", [4, 32, 200]])


@pytest.mark.parametrize(
    ("ends", "unit", "message"),
    [
        ((3, 16), 8, r"start is 3, which is not a multiple of 8\. Use 8\."),
        ((8, 20), 8, "stop is 20, .* Use 16 or 24"),
        ((8, 16), 0, "multiple_of is 0"),
        ((8, 16), 8.0, "whole number"),
    ],
)
def test_refusals(ends, unit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Ramp(*ends, samples=10, multiple_of=unit)
