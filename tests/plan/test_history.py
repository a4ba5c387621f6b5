"""ids_at, seek and skip. The law of history tries them on every source and order."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Calls
from support.effort import examples

import ladle
from ladle import Loader, Shard, StateError

GOLDEN = Path(__file__).parents[1] / "compatibility" / "golden" / "history-1.json"
DATA = np.arange(50)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def take(loader, steps):
    """Return the ids of some steps by their numbers. A later loop goes on from there."""
    taken = {}
    while len(taken) < steps:
        for batch in islice(loader.batches(), steps - len(taken)):
            taken[batch.step] = batch.ids.tolist()
    return taken


def make(source=DATA, size=4, **options):
    return Loader(source, size, **{"shuffle": True, "on_break": "continue"} | options)


def steered_mix():
    mix = ladle.Mix({"a": DATA, "b": 100 + DATA[:20]}, {"a": 1, "b": 1})
    loader = make(mix, ladle.Ramp(2, 6, samples=40))
    taken = take(loader, 4)
    mix.weights = {"a": 3, "b": 1}
    taken |= take(loader, 3)
    loader.skip(2)
    loader.batch_size = 7
    return loader, taken | take(loader, 12)


CALLS = st.lists(
    st.tuples(
        st.sampled_from(["take", "size", "skip", "break", "resume", "seek", "epoch"]),
        st.integers(1, 9),
    ),
    max_size=14,
)


@settings(max_examples=examples(150))
@given(CALLS, st.sampled_from(["keep", "drop"]), st.booleans(), st.booleans())
def test_the_steps_that_stand_are_named_and_replayed(calls, last, in_memory, own_schedule):
    def new():
        size = (lambda samples: 3 + samples // 30 % 3) if own_schedule else 4
        return Loader(DATA if in_memory else Calls(50, int), size, shuffle=True, last=last)

    def go(loader, steps, breaks=False):
        taken = {}
        while len(taken) < steps:
            loops.append(loops.pop() if loops else loader.batches())
            for batch in islice(loops[0], steps - len(taken)):
                taken[batch.step] = batch.epoch, batch.ids.tolist()
            if breaks or len(taken) < steps:
                loops.clear()
        return taken

    loader, loops, run = new(), [], {}
    for call, number in [*calls, ("take", 3)]:
        if call in ("take", "break"):
            taken = go(loader, number, call == "break")
            run = {step: own for step, own in run.items() if step < min(taken)} | taken
        elif call == "size":
            loader.batch_size = number
        elif call == "skip":
            start = loader._cursor.next_plan().place.step
            expected = loader.ids_at(start + number).tolist()
            run = {step: own for step, own in run.items() if step < start}
            loader.skip(number)
            assert loader.peek().tolist() == expected
        elif call == "resume":
            state, loader, loops = saved(loader), new(), []
            loader.load_state_dict(state)
        elif call == "seek" and run:
            loader.seek(sorted(run)[number % len(run)])
        elif call == "epoch":
            loops.clear()
            loader.set_epoch(number % 3)
            start = loader._cursor.next_plan().place.step
            run = {step: own for step, own in run.items() if step < start}
    state, loader, loops = saved(loader), new(), []
    loader.load_state_dict(state)
    assert {step: loader.ids_at(step).tolist() for step in run} == {
        step: ids for step, (_, ids) in run.items()
    }
    if not any(call in ("seek", "epoch") for call, _ in calls):
        loader.seek(min(run))
        assert go(loader, len(run)) == run


def test_nothing_is_read_and_a_far_step_is_found_at_once():
    def refuse(index):
        raise AssertionError

    loader = make(Calls(50, refuse), 8)
    loader.skip(10**11)
    assert loader.epoch == 10**11 // 7
    assert loader.ids_at(7 * 10**9 + 6).tolist() == make(DATA, 50).ids_at(10**9).tolist()[48:]
    loader.seek(3)
    assert (loader.epoch, loader.stats.reads) == (0, 0)


def test_any_steering_ends_a_replay_and_a_skip_does_not():
    loader, taken = steered_mix()
    state = saved(loader)
    loader.seek(1)
    loader.skip(4)
    assert take(loader, 4) == {step: taken[step] for step in (5, 6, 9, 10)}
    for steer in ("size", "weights"):
        mix = ladle.Mix({"a": DATA, "b": 100 + DATA[:20]})
        (loader := make(mix)).load_state_dict(state)
        loader.seek(2)
        assert mix.weights == {"a": 0.5, "b": 0.5}
        if steer == "size":
            loader.batch_size = loader.batch_size
        else:
            mix.weights = dict(mix.weights)
        assert list(take(loader, 8)) == list(range(2, 10))
        assert mix.weights == {"a": 0.5, "b": 0.5} and loader.batch_size != 7


def test_a_skip_past_the_epoch_ends_the_loop():
    loader, steps = make(size=10), []
    for batch in loader.batches():
        steps.append(batch.step)
        loader.skip(2)
    assert (steps, loader.epoch) == ([0, 3], 1)


def test_one_process_replays_the_steps_of_several_ranks():
    ranks = [make(shard=Shard(rank, 3)) for rank in range(3)]
    taken = [take(loader, 2) for loader in ranks]
    for loader, own in zip(ranks, taken, strict=True):
        loader.batch_size = 2
        own |= take(loader, 2)
    expected = {step: sorted(np.concatenate([own[step] for own in taken])) for step in range(4)}
    (alone := make()).load_state_dict(saved(ranks[1]))
    alone.seek(0)
    assert {step: sorted(ids) for step, ids in take(alone, 4).items()} == expected
    assert alone.batch_size == 2
    take(ramped := make(size=ladle.Ramp(2, 4, samples=9), shard=Shard(0, 2)), 3)
    alone.load_state_dict(saved(ramped))
    assert len(alone.ids_at(0)) == 4
    with pytest.raises(StateError, match="had 2 rank"):
        alone.seek(0)


def test_the_steps_before_a_mix_was_edited():
    loader, taken = steered_mix()
    grown = ladle.Mix({"c": DATA[:5] - 9, "a": DATA, "b": 100 + DATA[:20]})
    (later := make(grown)).load_state_dict(saved(loader))
    after = take(later, 3)
    assert (later.ids_at(2) - 5).tolist() == taken[2]
    later.seek(20)
    assert take(later, 4) == {20: [own + 5 for own in taken[20]]} | after
    (shrunk := make(ladle.Mix({"a": DATA}))).load_state_dict(saved(later))
    assert shrunk.ids_at(2).tolist() == [own if own < 50 else -1 for own in taken[2]]
    with pytest.raises(StateError, match="samples of 'b'"):
        shrunk.seek(2)


def test_buckets_refuse_the_steps_of_other_sources():
    def bucketed(*names):
        mix = ladle.Mix(dict.fromkeys(names, DATA))
        return make(mix, order=ladle.Buckets(dict.fromkeys(names, DATA % 7)), shuffle=False)

    before = take(first := bucketed("a", "b"), 3)
    (second := bucketed("a")).load_state_dict(saved(first))
    after = take(second, 3)
    assert second.ids_at(4).tolist() == after[4]
    with pytest.raises(StateError, match="had other sources"):
        second.ids_at(1)
    first.load_state_dict(saved(second))
    assert first.ids_at(1).tolist() == before[1]


def test_a_history_keeps_the_latest_thousand_changes():
    loader, taken = make(), {}
    for step in range(1010):
        loader.batch_size = 3 + step % 2
        taken |= take(loader, 1)
    loader.load_state_dict(state := saved(loader))
    assert len(state["history"]) == 1001 and len(json.dumps(state)) < 250_000
    assert loader.ids_at(10).tolist() == taken[10]
    with pytest.raises(StateError, match="before step 10, "):
        loader.ids_at(9)


def test_a_state_without_a_history_has_none_before_it():
    taken = take(loader := make(), 5)
    state = saved(loader)
    assert len(state["history"]) == 2
    with pytest.raises(StateError, match="history is damaged"):
        loader.load_state_dict(state | {"history": state["history"][:1]})
    loader.load_state_dict(state | {"history": []})
    taken |= take(loader, 2)
    assert loader.ids_at(5).tolist() == taken[5]
    with pytest.raises(StateError, match="before step 5"):
        loader.seek(4)


def test_what_cannot_be_found_is_refused():
    with pytest.raises(TypeError, match="only reading tells"):
        Loader(ladle.Stream(range(9)), 2).ids_at(1)
    for bad in (-1, 1.5, 2**41):
        with pytest.raises((TypeError, ValueError), match="step"):
            make().seek(bad)
    ledger = ladle.Ledger(50)
    loader, taken = make(order=ladle.Hardest(ledger), shuffle=False), {}
    for _ in range(2):
        for batch in islice(loader.batches(), 20 - len(taken)):
            ledger.record(batch, batch.ids / 9)
            taken[batch.step] = batch.ids.tolist()
    assert loader.ids_at(15).tolist() == taken[15]
    loader.seek(14)
    assert take(loader, 1) == {14: taken[14]}
    for call, step in ((loader.ids_at, 3), (loader.ids_at, 40), (loader.seek, 3)):
        with pytest.raises(StateError, match="not in the present epoch"):
            call(step)


def test_version_1_of_a_history_opens():
    golden = json.loads(GOLDEN.read_text())
    loader = make(ladle.Mix({"a": DATA, "b": 100 + DATA[:20]}))
    loader.load_state_dict(golden["state"])
    loader.seek(0)
    assert list(map(list, take(loader, 19).items())) == golden["steps"]
    assert saved(steered_mix()[0]) == golden["state"]
