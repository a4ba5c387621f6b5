import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import GOLDEN, Calls, Counting, Log, as_version_1, flat, ids_of, run

import ladle
from ladle import Loader, Milestones, Passes, Ramp, Shard, StateError, Steps

SAVED = json.loads((GOLDEN / "state-v1.json").read_text())


def doubling(samples):
    return 2 if samples < 6 else 4


def golden_loader(name):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    table = {
        "x": np.arange(150, dtype=np.float32).reshape(50, 3),
        "name": list(map(str, range(50))),
    }
    return {
        "int": lambda: Loader((np.arange(5000), np.ones(5000)), 4, shuffle=True, seed=3),
        "ramp": lambda: Loader(
            table, Ramp(2, 9, samples=70), shuffle=True, epoch_length=Passes(0.4)
        ),
        "milestones": lambda: Loader(
            ladle.Concat([range(4), range(7)]),
            global_batch_size=Milestones({0: 3, 20: 5}),
            epoch_length=Steps(4),
            shard=Shard(1, 2),
        ),
        "custom": lambda: Loader(ladle.split(range(60), [40, 20])[0], doubling, last="drop"),
        "echo": lambda: Loader(
            range(500), 4, shuffle=True, echo=ladle.Echo(2.5, buffer=64), epoch_length=Steps(200)
        ),
        "stream": lambda: Loader(
            ladle.Stream(lambda: Counting(300), shuffle_buffer=20),
            4,
            echo=ladle.Echo(2, buffer=100),
            epoch_length=Steps(100),
        ),
    }[name]()


@pytest.mark.parametrize("name", SAVED)
def test_version_1_opens(name):
    loader = golden_loader(name)
    loader.load_state_dict(SAVED[name]["state"])
    assert as_version_1(loader.state_dict()) == SAVED[name]["state"]
    assert ids_of(loader, len(SAVED[name]["next"])) == SAVED[name]["next"]


@pytest.mark.parametrize("name", SAVED)
def test_version_2_opens(name):
    loader, state = golden_loader(name), json.loads((GOLDEN / "state-v2.json").read_text())
    loader.load_state_dict(state[name])
    assert as_version_1(loader.state_dict()) == SAVED[name]["state"]
    assert ids_of(loader, len(SAVED[name]["next"])) == SAVED[name]["next"]


def key_paths(state, path=()):
    """The keys as torch.distributed.checkpoint sees them: it also enters lists that hold dicts."""
    if isinstance(state, dict):
        return {own for key, value in state.items() for own in key_paths(value, (*path, key))}
    for item in state if isinstance(state, list) else ():
        assert key_paths(item, path) == {path}
    return {path}


@pytest.mark.parametrize("name", SAVED)
def test_a_state_has_the_same_keys_throughout_a_run(name):
    loader = golden_loader(name)
    keys = key_paths(loader.state_dict())
    for size in (Ramp(2, 4, samples=50), 3, Milestones({0: 2, 9: 4}), doubling):
        loader.batch_size = size
        ids_of(loader, 40)
        assert key_paths(loader.state_dict()) == keys
    if name == "milestones":
        loader.shares = [1, 3]
        assert key_paths(loader.state_dict()) == keys


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", SAVED)
def test_a_state_goes_through_the_frameworks_distributed_checkpoint(name, version, tmp_path):
    import torch.distributed.checkpoint as dcp

    saved, loader = golden_loader(name), golden_loader(name)
    saved.load_state_dict(SAVED[name]["state"])
    old = SAVED[name]["state"] | {"checksum": saved.state_dict()["checksum"]}
    dcp.save({"loader": old if version == 1 else saved}, checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=version == 1)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path, planner=planner)
    assert ids_of(loader, len(SAVED[name]["next"])) == SAVED[name]["next"]


class CountingInArrays(Counting):
    def state_dict(self):
        return {"next": np.array(self.next), 1: (2, 3)}

    def load_state_dict(self, state):
        assert state[1] == (2, 3)
        self.next = state["next"].item()


def test_a_streams_own_state_need_not_be_json():
    first, second = (Loader(ladle.Stream(lambda: CountingInArrays(300)), 10) for _ in range(2))
    keys = key_paths(first.state_dict())
    ids_of(first, 20)
    assert key_paths(first.state_dict()) == keys
    second.load_state_dict(first.state_dict())
    assert flat(ids_of(second)) == list(range(200, 300))
    assert second.stats.reads < 200


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader(np.arange(24), 4, shuffle=True),
        lambda: Loader(np.arange(14), Ramp(2, 4, samples=9), epoch_length=Passes(0.5), last="drop"),
        lambda: Loader(np.arange(12), 4, order=ladle.ShuffleBatches()),
        lambda: Loader(ladle.Mix([np.arange(5), np.arange(7)]), 4),
        lambda: Loader(np.arange(16), 4, echo=ladle.Echo(1.5, buffer=16)),
        lambda: Loader(ladle.Stream(lambda: Counting(10)), 4),
    ],
    ids=["burst", "ramp", "groups", "mix", "echo", "stream"],
)
def test_a_state_can_be_taken_at_any_instant(make):
    """A signal handler may run between any two lines, and so does this trace function."""

    def train(loader):
        while loader.epoch < 2:
            yield from loader

    quiet = make()
    between_steps = [quiet.state_dict()]
    between_steps += [quiet.state_dict() for _ in train(quiet)]
    loader, steps, taken = make(), 0, {}
    package = str(Path(ladle.__file__).parent)

    def trace(frame, event, _):
        if frame.f_code.co_filename.startswith((f"{package}/plan/", f"{package}/fetch/")):
            state = loader.state_dict()
            assert state["place"]["step"] - steps in (0, 1)
            taken[state["checksum"]] = state
            return trace
        return None

    previous = sys.gettrace()
    while loader.epoch < 2:
        sys.settrace(trace)
        try:
            for _ in loader:
                steps += 1
        finally:
            sys.settrace(previous)
    assert steps == len(between_steps) - 1 <= len(taken)
    for state in taken.values():
        resumed, expected = make(), make()
        resumed.load_state_dict(state)
        expected.load_state_dict(between_steps[state["place"]["step"]])
        assert resumed.peek().tolist() == expected.peek().tolist()


def test_every_stop_point_of_three_epochs():
    def batches(loader):
        while loader.epoch < 3:
            yield from (batch.tolist() for batch in loader)

    whole = list(batches(Loader(np.arange(10), 4, shuffle=True)))
    assert len(whole) == 9
    for stop in range(10):
        first, second = (Loader(np.arange(10), 4, shuffle=True) for _ in range(2))
        before = [batch for _, batch in zip(range(stop), batches(first), strict=False)]
        second.load_state_dict(first.state_dict())
        assert before + list(batches(second)) == whole


def test_resume_in_a_new_process(tmp_path):
    program = """
        import json, sys, numpy as np, ladle
        loader = ladle.Loader(
            np.zeros(40), 3, shuffle=True, augment=lambda row, rng: rng.random(), workers=2
        )
        loader.load_state_dict(json.loads(sys.argv[1]))
        print(json.dumps([batch.tolist() for batch in loader]))
    """
    loader = Loader(np.zeros(40), 3, shuffle=True, augment=lambda row, rng: rng.random())
    loop = iter(loader)
    next(loop)
    loader.batch_size = 7
    rest = json.loads(run(tmp_path, program, json.dumps(loader.state_dict())))
    assert rest == [batch.tolist() for batch in loop]


def test_a_late_resume_reads_only_its_own_batch(tmp_path):
    early = Loader(Calls(10**7), 10, shuffle=True, epoch_length=Steps(660_000))
    early.set_epoch(1)
    log = Log(tmp_path / "reads")
    loader = Loader(Calls(10**7, log), 10, shuffle=True, epoch_length=Steps(660_000))
    loader.load_state_dict(early.state_dict())
    batch = next(loader.batches())
    assert batch.step == 660_000
    assert log.numbers() == batch.ids.tolist() == early.peek().tolist()


def test_fewer_ranks():
    def loader(rank, ranks):
        return Loader(range(96), global_batch_size=12, shuffle=True, shard=Shard(rank, ranks))

    before, after = loader(3, 4), [loader(rank, 3) for rank in range(3)]
    ids_of(before, 3)
    for one in after:
        one.load_state_dict(before.state_dict())
    steps = [sorted(flat(step)) for step in zip(*map(ids_of, after), strict=True)]
    assert steps == [sorted(batch) for batch in ids_of(loader(0, 1))[3:]]
    assert len(steps) == 5


def test_the_size_that_was_given_is_kept():
    loader = Loader(range(96), global_batch_size=24, shard=Shard(0, 3))
    loader.load_state_dict(Loader(range(96), 5, shard=Shard(0, 4)).state_dict())
    assert (loader.batch_size, loader.global_batch_size) == (5, 15)


def test_set_epoch_of_the_loaded_epoch_keeps_the_place():
    first, second = Loader(range(10), 2), Loader(range(10), 2)
    ids_of(first), ids_of(first, 3)
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert len(second) == 5
    assert ids_of(second) == [[6, 7], [8, 9]]


def test_schedules_are_restored():
    first, second = Loader(range(50), 2), Loader(range(50), 2)
    first.batch_size = Ramp(2, 8, samples=30)
    second.load_state_dict(first.state_dict())
    assert ids_of(second) == ids_of(first)
    saved = Loader(range(50), doubling).state_dict()
    with pytest.raises(StateError, match="schedule doubling"):
        second.load_state_dict(saved)
    third = Loader(range(50), doubling)
    third.batch_size = 9
    third.load_state_dict(saved)
    assert list(map(len, ids_of(third, 4))) == [2, 2, 2, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": np.arange(240)}, "samples was 200 and is now 240"),
        ({"source": np.arange(200) + 1}, "same length, but other contents"),
        ({"order": ladle.Sequential()}, "order was Shuffle and is now Sequential"),
        ({"order": ladle.Shuffle(reshuffle=False)}, "Shuffle gives other ids"),
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"epoch_length": Passes(0.5)}, r"was Passes\(1\) and is now Passes\(1/2\)"),
    ],
)
def test_foreign_state_is_refused(changes, message):
    options = {"source": np.arange(200), "batch_size": 4, "order": ladle.Shuffle()}
    loader = Loader(**options | changes)
    before = loader.state_dict()
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(Loader(**options).state_dict())
    assert loader.state_dict() == before


@pytest.mark.parametrize("count", [1, 4])
def test_a_mix_cannot_resume_into_or_out_of_stripes(count):
    mix = ladle.Mix([np.arange(20), np.arange(10)])
    plain, striped = Loader(mix, 4), Loader(mix, 4, order=ladle.Stripes(count))
    with pytest.raises(StateError, match="was Mixture and is now Mixture in Stripes"):
        striped.load_state_dict(plain.state_dict())
    with pytest.raises(StateError, match=r"was Mixture in Stripes and is now Mixture\."):
        plain.load_state_dict(striped.state_dict())


def test_the_same_data_in_another_form_is_accepted():
    values = np.arange(40.0).reshape(20, 2)
    saved = Loader(values, 4).state_dict()
    for source in (
        values.astype(">f4"),
        np.asfortranarray(values),
        ladle.Concat([values[:7], values[7:]]),
    ):
        loader = Loader(source, 4)
        loader.load_state_dict(saved)
        assert as_version_1(loader.state_dict()) == as_version_1(saved)
        Loader(values, 4).load_state_dict(loader.state_dict())


def test_the_other_half_of_a_split_is_refused_unless_the_check_is_waived():
    train, test = (Loader(part, 4) for part in ladle.split(Calls(40), [0.5, 0.5]))
    ids_of(train, 4)
    saved = train.state_dict()
    with pytest.raises(StateError, match=r"state\['data'\]\['fingerprint'\] = None"):
        test.load_state_dict(saved)
    saved["data"]["fingerprint"] = None
    test.load_state_dict(saved)
    assert ids_of(test) == [[16, 17, 18, 19]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "not a Ladle state"),
        (lambda state: {"loader": state}, r"not a Ladle state.*\['loader'\]"),
        (lambda state: state | {"version": 4}, "version 4"),
        (lambda state: {"version": 1}, "damaged: it has no 'data'"),
        (lambda state: state | {"epoch": -1}, "damaged: epoch is -1"),
        (lambda state: state | {"mark": 4}, "damaged.*contradict"),
        (lambda state: state | {"size": {"per_rank": True, "value": 0}}, "damaged: batch_size"),
        (lambda state: state | {"place": state["place"] | {"position": 9}}, "damaged.*contradict"),
        (lambda state: state | {"place": "start"}, "damaged"),
    ],
)
def test_damaged_state_is_refused(damage, message):
    loader = Loader(range(20), 4)
    ids_of(loader, 2)
    with pytest.raises(StateError, match=message):
        loader.load_state_dict(damage(loader.state_dict()))
