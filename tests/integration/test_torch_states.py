"""`ladle.torch.DataLoader` resumes datasets and samplers that have states, as torchdata does."""

import copy
import io
import json
import multiprocessing
import os
import sys
from itertools import islice

import pytest
import torch
from support import GOLDEN
from support.effort import THOROUGH
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import ladle
from ladle.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:os.fork",
    "ignore:.*use of fork",
    "ignore:.*set_vital",
)
SAVED = GOLDEN / "torch-state-v2.json"
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def share(count):
    """Return this worker's numbers. The second worker has twice as many as the first."""
    info = data.get_worker_info()
    return range(count) if info is None else [range(count // 3), range(count // 3, count)][info.id]


class Counting:
    """Gives other numbers in each epoch. Its state is one dict, which it changes in place."""

    def __init__(self, count=11):
        self.count, self.state = count, {"epoch": 0, "row": 0}

    def __iter__(self):
        rows, state = share(self.count), self.state
        while state["row"] < len(rows):
            state["row"] += 1
            yield 1000 * state["epoch"] + rows[state["row"] - 1]
        state.update(epoch=state["epoch"] + 1, row=0)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)


class Rows(Counting, data.IterableDataset):
    pass


class Pairs(Counting):
    def __iter__(self):
        return ([key, key + 500] for key in super().__iter__())


class Deferred(data.IterableDataset):
    """Puts a loaded state aside until its first read, and stays at its end after an epoch."""

    row, start = 0, 0

    def __iter__(self):
        self.row, self.start = self.start, 0
        for item in share(11)[self.row :]:
            self.row += 1
            yield item

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.start = state["row"]


class Cursor:
    def __init__(self):
        self.rows, self.row = share(11), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.row == len(self.rows):
            raise StopIteration
        self.row += 1
        return self.rows[self.row - 1]

    def state_dict(self):
        return {"row": torch.tensor(self.row)}

    def load_state_dict(self, state):
        self.row = int(state["row"])


class Cursors(data.IterableDataset):
    def __iter__(self):
        return Cursor()


class OwnCursor(Cursor, data.IterableDataset):
    def __iter__(self):
        self.rows, self.row = share(11), 0
        return self


class Noisy(data.Dataset):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(3)

    def __len__(self):
        return 11

    def __getitem__(self, key):
        return key, int(torch.randint(1000, (), generator=self.generator))

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class Epochs(data.IterableDataset):
    """Its state holds no position."""

    epoch = 0

    def __iter__(self):
        yield from (1000 * self.epoch + row for row in share(11))
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


KEYS = range(10**6)
ARGUMENTS = {
    "dataset": lambda: {"dataset": Rows()},
    "deferred": lambda: {"dataset": Deferred()},
    "iterator": lambda: {"dataset": Cursors()},
    "own iterator": lambda: {"dataset": OwnCursor(), "drop_last": True},
    "map": lambda: {"dataset": Noisy()},
    "sampler": lambda: {"sampler": Counting()},
    "sampler, drop_last": lambda: {"sampler": Counting(), "drop_last": True},
    "sampler's iterator": lambda: {
        "sampler": RandomSampler(range(11), generator=torch.Generator().manual_seed(1))
    },
    "distributed": lambda: {"sampler": StatefulDistributedSampler(range(22), 2, 1)},
    "batch sampler": lambda: {"batch_size": 1, "batch_sampler": Pairs(5)},
    "unbatched": lambda: {"batch_size": None, "sampler": Counting(5), "collate_fn": int},
    "no position": lambda: {"dataset": Epochs()},
}


def build(name, workers="inline", kind=DataLoader, **more):
    shared = {"dataset": KEYS, "batch_size": 2, "collate_fn": list}
    return kind(**shared | ARGUMENTS[name]() | WORKERS[workers] | more)


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def epochs(loader, count):
    return [[*iter(loader)] for _ in range(count)]


def saved_run(loader):
    """Return four epochs, and the states of the first two by epoch and step."""
    whole, states = [], {}
    for epoch in range(2):
        whole.append([])
        loop = iter(loader)
        states[epoch, 0] = stored(loader.state_dict())
        for batch in loop:
            whole[-1].append(batch)
            states[epoch, len(whole[-1])] = stored(loader.state_dict())
        states[epoch, None] = stored(loader.state_dict())
    return whole + epochs(loader, 2), states


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


def grid(names, **chosen):
    """Pair every name with "inline", and with the workers chosen for it, or under THOROUGH all."""
    return [
        (name, workers)
        for name in names
        for workers in WORKERS
        if THOROUGH or workers == "inline" or name in chosen.get(workers, ())
    ]


@pytest.mark.parametrize(
    ("name", "workers"),
    grid(
        ARGUMENTS,
        workers=["iterator", "sampler", "batch sampler", "no position"],
        persistent=["dataset", "deferred", "map", "sampler's iterator"],
    ),
)
def test_a_resume_goes_on_as_the_unbroken_run(name, workers):
    whole, states = saved_run(build(name, workers))
    last = len(whole[1])
    few = [(1, 1), (1, 4), (1, last), (0, None)] if workers == "persistent" else [(1, 3)]
    for epoch, step in states if THOROUGH or workers == "inline" else few:
        loader = resumed(build(name, workers), states[epoch, step])
        rest = [] if step is None else whole[epoch][step:]
        want = [rest, whole[epoch + 1]] if rest else whole[epoch + 1 : epoch + 3]
        assert epochs(loader, 2) == want, (epoch, step)


@pytest.mark.parametrize(
    ("name", "workers"),
    grid(list(ARGUMENTS)[:-1], workers=["own iterator", "distributed"], persistent=["map"]),
)
def test_the_same_resume_as_torchdata(name, workers, monkeypatch):
    # Torchdata does not copy a sampler's state before it reads ahead.
    monkeypatch.setattr(Counting, "state_dict", lambda self: dict(self.state))

    def run(kind, stop):
        first = build(name, workers, kind)
        if name == "sampler's iterator" and workers != "inline" and kind is DataLoader:
            iter(first.sampler)  # With workers, torchdata makes one more iterator than torch.
        before = list(islice(first, stop))
        second = resumed(build(name, workers, kind), copy.deepcopy(first.state_dict()))
        return before, epochs(second, 2 if workers == "inline" else 1)

    for stop in (1, 2, 3) if THOROUGH or workers == "inline" else (3,):
        # At its third batch one worker has ended and reset its state, and torchdata restarts it.
        if workers == "inline" or name != "dataset" or stop < 3:
            assert run(DataLoader, stop) == run(StatefulDataLoader, stop)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_state_can_be_saved_again_at_once_and_unused_loops_cost_nothing(name):
    whole, states = saved_run(build(name))
    fresh = build(name).state_dict()
    assert epochs(resumed(build(name), stored(fresh)), 2) == whole[:2]
    between = resumed(build(name), states[0, None]).state_dict()
    assert epochs(resumed(build(name), between), 2) == whole[1:3]
    second = resumed(build(name), states[1, 1])
    iter(second)
    third = resumed(build(name), second.state_dict())
    assert next(iter(third)) == whole[1][1] and [*iter(second)] == whole[1][1:]
    assert [*iter(resumed(build(name), third.state_dict()))] == whole[1][2:]


def test_a_loop_after_a_look_at_the_first_batch():
    loader = build("distributed")
    whole = list(loader)
    for _ in range(2):
        next(iter(loader))
    assert list(resumed(build("distributed"), loader.state_dict())) == whole[1:]


class Shuffled(data.DistributedSampler):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


@pytest.mark.parametrize("stop", [3, None], ids=["last batch", "between epochs"])
def test_set_epoch_after_a_load_holds(stop):
    first, second = (DataLoader(KEYS, 2, sampler=Shuffled(range(6), 1, 0)) for _ in range(2))
    list(islice(first, stop))
    second.load_state_dict(first.state_dict())
    first.sampler.set_epoch(1), second.sampler.set_epoch(1)
    assert torch.equal(torch.cat(list(second)), torch.cat(list(first)))


@pytest.mark.parametrize("workers", ["inline", "workers"])
@pytest.mark.parametrize("name", ["dataset", "sampler"])
def test_a_resume_after_a_new_size(name, workers):
    loader = build(name, workers, batch_size=3)
    loop = iter(loader)
    next(loop)
    loader.batch_size = 1
    states = [(next(loop), loader.state_dict())[1] for _ in range(2)]
    assert list(resumed(build(name, workers), states[1])) == list(loop)


@pytest.mark.parametrize(("where", "workers"), grid(["dataset", "sampler"], persistent=["dataset"]))
def test_a_resume_under_echo(where, workers):
    def echoing():
        source = {"dataset": Rows(200), "sampler": Counting(200)}[where]
        more = {where: source, "generator": torch.Generator().manual_seed(2)}
        return build(where, workers, echo=ladle.Echo(2, buffer=44), **more)

    whole, states = saved_run_sparsely(echoing())
    for step in (2, 150, None):
        rest = whole[1][step:] if step else whole[2]
        assert list(resumed(echoing(), states[step])) == rest


def saved_run_sparsely(loader):
    whole, states = [list(loader), []], {}
    for step, batch in enumerate(loader, 1):
        whole[1].append(batch)
        if step in (2, 150):
            states[step] = stored(loader.state_dict())
    states[None] = stored(loader.state_dict())
    return [*whole, list(loader)], states


class Gated:
    def __init__(self, gate):
        self.gate = gate

    def __getitem__(self, key):
        return key if key != 2 or self.gate.wait() else None


def test_batches_out_of_order_with_a_sampler_that_has_a_state():
    gate = multiprocessing.Event()
    first = build("sampler", "workers", dataset=Gated(gate), in_order=False)
    loop = iter(first)
    assert list(islice(loop, 3)) == [[0, 1], [4, 5], [8, 9]]
    second = resumed(build("sampler", dataset=Gated(gate)), first.state_dict())
    gate.set()
    second.batch_size = 1
    assert next(iter(second)) == [2]
    third = resumed(build("sampler", dataset=Gated(gate)), second.state_dict())
    assert list(third) == [[3], [6], [7], [10]]


@pytest.mark.parametrize(
    ("name", "workers"),
    [("dataset", "inline"), ("map", "inline"), ("batch sampler", "inline"), ("sampler", "workers")],
)
def test_a_state_holds_at_any_instant(name, workers):
    """A trace function stands for a signal handler, and takes a state before every line."""
    loader, got, states, pid = build(name, workers), [], {}, os.getpid()
    whole = [batch for epoch in epochs(build(name), 3) for batch in epoch]

    def trace(frame, event, _):
        path = frame.f_code.co_filename
        if os.getpid() != pid or ("/dataloader/" not in path and path != __file__):
            return None
        progress = loader._progress
        key = len(got), id(progress.place), progress.idle
        if event == "line" and (key not in states or path == __file__):
            states[key] = progress.place, loader.state_dict()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for batch in loader:
            got.append(batch)
    finally:
        sys.settrace(before)
    for (count, *_), (place, state) in states.items():
        # A batch counts from the moment at which the loader returns it.
        count = max(count, place.steps)
        rest = [batch for epoch in epochs(resumed(build(name), state), 2) for batch in epoch]
        assert rest[:6] == whole[count : count + 6]


def test_a_state_after_an_interrupt_within_a_read():
    class Interrupted(Rows):
        def __iter__(self):
            for row in super().__iter__():
                if row == 7:
                    raise KeyboardInterrupt
                yield row

    loader = build("dataset", dataset=Interrupted())
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    assert list(resumed(build("dataset"), loader.state_dict())) == [[6, 7], [8, 9], [10]]


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
@pytest.mark.parametrize("name", ["iterator", "sampler", "echo", "shuffle"])
def test_a_distributed_checkpoint_loads_into_a_fresh_loader(name, tmp_path):
    from torch.distributed import checkpoint

    def make():
        if name in ARGUMENTS:
            return build(name)
        echo = ladle.Echo(2, buffer=44) if name == "echo" else None
        return DataLoader(range(99), 2, True, collate_fn=list, echo=echo)

    first, second = make(), make()
    loop = iter(first)
    next(loop)
    checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
    checkpoint.load({"loader": second}, checkpoint_id=tmp_path)
    assert list(second) == list(loop)


@pytest.mark.parametrize("workers", ["inline", "workers"])
def test_a_state_dict_that_cannot_be_used_is_reported_and_the_resume_skips(workers):
    class Demanding(Rows):
        def state_dict(self, consumed):
            return {"consumed": consumed}

    first, second = (build("dataset", workers, dataset=Demanding()) for _ in range(2))
    loop = iter(first)
    next(loop)
    with pytest.warns(UserWarning, match="leaves out the state_dict of Demanding: TypeError"):
        state = first.state_dict()
    assert list(resumed(second, state)) == list(loop)


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_hugging_face_stream_loses_nothing(shuffled):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"id": range(30)}).to_iterable_dataset(2)
        stream = stream.shuffle(seed=1, buffer_size=8) if shuffled else stream
        return DataLoader(stream, 4, collate_fn=list)

    whole, states = saved_run(make())
    assert epochs(resumed(make(), states[1, 2]), 2) == [whole[1][2:], whole[2]]
    for step in (8, None):
        assert epochs(resumed(make(), states[0, step]), 2) == whole[1:3]


def test_states_of_other_workers_or_objects():
    first = build("map")
    next(iter(first))
    with pytest.warns(UserWarning, match="for num_workers=0, and this loader has num_workers=2"):
        second = resumed(build("map", "workers"), first.state_dict())
    assert [key for batch in second for key, _ in batch] == list(range(2, 11))
    first = build("dataset")
    next(iter(first))
    with pytest.raises(ladle.StateError, match="Cursors has no load_state_dict"):
        iter(resumed(build("iterator"), first.state_dict()))


def golden_loader(name):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    if name == "echo":
        return build("dataset", dataset=Rows(200), echo=ladle.Echo(2, buffer=44))
    return build(name, "workers")


@pytest.mark.parametrize("name", ["dataset", "sampler", "echo"])
def test_version_2_opens(name):
    golden = json.loads(SAVED.read_text())[name]
    assert list(islice(resumed(golden_loader(name), golden["state"]), 3)) == golden["next"]
