"""`ladle.torch.DataLoader` beside torch's own, and what it adds."""

import collections
import copy
import gc
import json
import multiprocessing
import os
import random
import threading
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch
from support import GOLDEN, Calls, Log, flat
from torch.utils import data

import ladle
from ladle.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:os.fork", "ignore:.*use of fork"
)
SAVED = GOLDEN / "torch-state-v1.json"
Pair = collections.namedtuple("Pair", "left right")
N = 23
some_workers = pytest.mark.parametrize("workers", [0, 2])


def rich(index):
    info = data.get_worker_info()
    return {
        "large": torch.full((3, 4096), float(index)),
        "array": np.full((2, 3), index, np.int16),
        "half": torch.full((20_000,), index, dtype=torch.bfloat16),
        "plain": (index, index / 2, f"s{index}", [index, np.float32(index)]),
        "pair": Pair(index % 2 == 0, b"x"),
        "noise": [torch.rand(()), random.random(), np.random.rand()],
        "worker": -1 if info is None else info.id + 10 * info.num_workers + info.seed % 97 * 100,
        "init": os.environ.get("LADLE_TEST_INIT", ""),
    }


class Bulk(Calls):
    def __getitems__(self, keys):
        return [(key, len(keys)) for key in keys]


class Parts(data.IterableDataset):
    """Each worker gives its own part, and the parts are unequal."""

    def __init__(self, function=int):
        self.function = function

    def __iter__(self):
        info = data.get_worker_info()
        parts = [range(N)] if info is None else [range(5), range(5, N), range(0)]
        return map(self.function, parts[info.id if info else 0])


class Eager:
    """A sampler that draws as its iterator is made."""

    def __iter__(self):
        return iter(np.random.permutation(N).tolist())


def tensors():
    return data.TensorDataset(torch.arange(N * 3.0).view(N, 3), torch.arange(N))


def init(number):
    os.environ["LADLE_TEST_INIT"] = f"{number} {random.random()}"


def seeded():
    return torch.Generator().manual_seed(5)


ARGUMENTS = {
    "defaults": lambda: {"dataset": Calls(5, rich)},
    "shuffle": lambda: {"dataset": Calls(N, rich), "batch_size": 4, "shuffle": True},
    "generator": lambda: {"batch_size": 5, "shuffle": True, "generator": seeded()},
    "drop_last": lambda: {"batch_size": 5, "shuffle": True, "drop_last": True},
    "tensors": lambda: {"dataset": tensors(), "batch_size": 6, "shuffle": True},
    "subset": lambda: {"dataset": data.Subset(tensors(), [4, -1, 7, 9, 0]), "batch_size": 2},
    "unbatched": lambda: {"dataset": Calls(7, rich), "batch_size": None, "shuffle": True},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(N), 30)},
    "replacement": lambda: {"batch_size": 4, "sampler": data.RandomSampler(range(N), True, 70)},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(N), 3, 1)},
    "eager": lambda: {"batch_size": 4, "sampler": Eager()},
    "eager, unbatched": lambda: {"batch_size": None, "sampler": Eager()},
    "text keys": lambda: {"dataset": {"a": 1, "b": 2}, "batch_size": 2, "sampler": list("bab")},
    "batch_sampler": lambda: {
        "batch_sampler": data.BatchSampler(data.RandomSampler(range(N)), 5, False)
    },
    "ragged batches": lambda: {"dataset": tensors(), "batch_sampler": [[3], [1, 2, 2], [0, 9]]},
    "collate_fn": lambda: {
        "dataset": Calls(N, rich),
        "batch_size": 4,
        "collate_fn": lambda rows: (rows.pop()["array"], data.default_collate(rows), torch.rand(2)),
    },
    "getitems": lambda: {"dataset": Bulk(N), "batch_size": 5},
    "init": lambda: {"dataset": Calls(6, rich), "batch_size": 2, "worker_init_fn": init},
    "iterable": lambda: {"dataset": Parts(rich), "batch_size": 4},
    "iterable, drop_last": lambda: {"dataset": Parts(), "batch_size": 4, "drop_last": True},
    "iterable, unbatched": lambda: {"dataset": Parts(), "batch_size": None},
    "empty": lambda: {"dataset": [], "batch_size": 4},
}
WORKERS = {
    "inline": {},
    "workers": {"num_workers": 3, "prefetch_factor": 1, "timeout": 200},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def build(kind, name, **more):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return kind(**{"dataset": range(N)} | ARGUMENTS[name]() | more)


def assert_equal(left, right):
    assert type(left) is type(right)
    if isinstance(left, torch.Tensor):
        assert left.dtype == right.dtype and torch.equal(left, right)
    elif isinstance(left, dict):
        assert_equal(list(left.items()), list(right.items()))
    elif isinstance(left, (tuple, list)):
        for pair in zip(left, right, strict=True):
            assert_equal(*pair)
    else:
        assert np.array_equal(left, right)


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_same_batches_and_generators_as_torch(name, workers):
    def run(kind):
        loader = build(kind, name, **WORKERS[workers])
        sized = not name.startswith(("iterable", "eager"))
        epochs = [(list(loader), sized and len(loader)) for _ in range(2)]
        return epochs, torch.rand(()), random.random(), np.random.rand()

    assert_equal(run(DataLoader), run(data.DataLoader))


def raising(index):
    return [0][index == 5]


def errors(kind, dataset, **options):
    """Return the length of each batch, or the kind of its error, going on after each."""
    try:
        loop, found = iter(kind(dataset, **options)), []
    except Exception as error:
        return type(error)
    while True:
        try:
            found.append(len(next(loop)))
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


@some_workers
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Calls(9, raising), {"batch_size": 2}),
        (Calls(4, lambda index: torch.zeros(9000 + index // 3)), {"batch_size": 2}),
        (Calls(2, lambda index: None), {}),
        (tensors(), {"batch_sampler": [[0], [99], [1]]}),
        (Parts(raising), {"batch_size": 2}),
        (Parts(), {"shuffle": True}),
        (range(3), {"batch_size": 0}),
        (range(3), {"shuffle": True, "sampler": [0]}),
        (range(3), {"timeout": 200}),
        (range(3), {"prefetch_factor": -1}),
        (range(3), {"colate_fn": list}),
    ],
)
def test_the_same_errors_as_torch(dataset, options, workers):
    ours, theirs = (
        errors(kind, dataset, num_workers=workers, **options)
        for kind in (DataLoader, data.DataLoader)
    )
    assert ours == theirs


def test_workers_that_fail_die_or_hang():
    with pytest.raises(ZeroDivisionError, match="in DataLoader worker process 0"):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / 0))
    dying = Calls(20, lambda index: os._exit(3) if index == 13 else index)
    with pytest.raises(RuntimeError, match=r"exited unexpectedly with code 3 .* keys \[12, 13\]"):
        list(DataLoader(dying, 2, num_workers=2))
    stop = multiprocessing.Event()
    loop = iter(DataLoader(Calls(4, lambda index: stop.wait()), 2, num_workers=1, timeout=0.2))
    with pytest.raises(RuntimeError, match=r"timed out after 0.2 seconds .* keys \[0, 1\]"):
        next(loop)
    stop.set()


def test_spawned_workers_and_out_of_order_batches():
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "batch_size": 3}
    dataset = data.TensorDataset(torch.rand(12, 5000))
    assert_equal(list(DataLoader(dataset, **options)), list(data.DataLoader(dataset, 3)))
    gate = multiprocessing.Event()
    held = Calls(8, lambda index: index if index or gate.wait() else None)
    loader = DataLoader(held, num_workers=2, in_order=False)
    loop = iter(loader)
    early = listed(islice(loop, 6))
    resumed = DataLoader(range(8))
    resumed.load_state_dict(loader.state_dict())
    gate.set()
    assert len(resumed) == 8 and listed(resumed) == [[0], [2]]
    assert early + listed(loop) == [[1], [3], [4], [5], [6], [7], [0], [2]]


def test_a_pipe_is_left_to_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(5))
    loader = DataLoader(pipe, 2)
    assert listed(loader) == [[0, 1], [2, 3], [4]]
    with pytest.warns(UserWarning, match="holds no place"):
        loader.load_state_dict(loader.state_dict())


def test_kept_batches_stay_intact_and_nothing_is_left_behind():
    loader = DataLoader(Calls(60, lambda index: torch.full((9000,), index)), 2, num_workers=2)
    list(loader)
    gc.collect()
    before = len(os.listdir("/dev/fd")), threading.active_count()
    kept = [batch for step, batch in enumerate(loader) if step % 3 == 0]
    assert [batch.unique().tolist() for batch in kept] == [[i, i + 1] for i in range(0, 60, 6)]
    del kept
    for _ in range(3):
        next(iter(loader))
    assert not multiprocessing.active_children()
    assert len(os.listdir("/dev/fd")) <= before[0] and threading.active_count() <= before[1]


def test_persistent_workers_after_a_break():
    loader = DataLoader(range(40), 4, num_workers=2, persistent_workers=True)
    old = iter(loader)
    next(old)
    assert flat(listed(loader)) == flat(listed(copy.deepcopy(loader))) == list(range(40))
    with pytest.raises(ladle.StateError, match="newer loop"):
        next(old)


def pop_all(rows):
    return data.default_collate([{name: row.pop(name) for name in list(row)} for row in rows])


@pytest.mark.parametrize("to", [None, "meta"])
@some_workers
@pytest.mark.parametrize("collate", [None, pop_all])
@pytest.mark.parametrize("iterable", [False, True])
def test_a_new_size_holds_at_once(iterable, collate, workers, to, tmp_path):
    log = Log(tmp_path / "reads")

    def read(index):
        return {"id": str(log(index)), "x": torch.zeros(2)}

    dataset = Parts(read) if iterable else Calls(N, read)
    loader, batches = DataLoader(dataset, 2, num_workers=workers, collate_fn=collate, to=to), []
    for batch in loader:
        assert batch["x"].device.type == (to or "cpu")
        batches.append(list(map(int, batch["id"])))
        loader.batch_size = [2, 3, 1, 4][min(len(batches) - 1, 3)]
    assert list(map(len, batches[:5])) == [2, 2, 3, 1, 4]
    assert sorted(flat(batches)) == list(range(N))
    assert (collate and not iterable) or sorted(log.numbers()) == list(range(N))
    assert iterable or flat(batches) == list(range(N))


@some_workers
def test_len_and_drop_last_follow_the_size(workers):
    loader = DataLoader(range(11), 4, drop_last=True, num_workers=workers)
    loop = iter(loader)
    next(loop)
    loader.batch_size = 3
    assert len(loader) == 3 and listed(loop) == [[4, 5, 6], [7, 8, 9]]
    assert len(loader) == len(list(loader)) == 3
    with pytest.raises(ValueError, match="cuts its own batches"):
        DataLoader(range(4), batch_sampler=[[0]]).batch_size = 2


RESUMED = ["generator", "drop_last", "weighted", "distributed", "eager", "eager, unbatched"]
RESUMED += ["batch_sampler", "text keys", "iterable, drop_last", "iterable, unbatched"]


@some_workers
@pytest.mark.parametrize("name", RESUMED)
def test_resume_at_any_step(name, workers):
    def values(batches):
        return [np.asarray(batch).tolist() for batch in batches]

    loader, whole, states = build(DataLoader, name, num_workers=workers), [], []
    list(loader)
    getattr(loader.sampler, "set_epoch", int)(1)
    for batch in loader:
        whole += values([batch])
        states.append(json.dumps(loader.state_dict()))
    for stop in sorted({1, len(whole) // 2, len(whole) - 1}):
        resumed = build(
            DataLoader, name, num_workers=workers if "iterable" in name else 2 - workers
        )
        before = torch.manual_seed(stop).get_state()
        resumed.load_state_dict(json.loads(states[stop - 1]))
        assert resumed.state_dict() == json.loads(states[stop - 1])
        assert values(resumed) == whole[stop:]
        assert torch.equal(torch.get_rng_state(), before)


@some_workers
@pytest.mark.parametrize("stop", [0, 2, 5, "after the loop", 7])
def test_with_a_generator_later_epochs_resume_too(stop, workers):
    def steps(loader):
        for batch in chain.from_iterable(repeat(loader)):
            if stop == 7:
                loader.batch_size = 4 + int(batch[0]) % 2
            yield batch.tolist()

    first, second, whole = (build(DataLoader, "generator", num_workers=workers) for _ in range(3))
    before = listed(first) if stop == "after the loop" else list(islice(steps(first), stop))
    second.load_state_dict(first.state_dict())
    assert before + list(islice(steps(second), 16 - len(before))) == list(islice(steps(whole), 16))


def test_resume_reads_only_what_is_left(tmp_path):
    log = Log(tmp_path / "reads")
    first, second = DataLoader(range(1000), 10, True), DataLoader(Calls(1000, log), 3, True)
    rest = listed(islice(first, 90))
    second.load_state_dict(first.state_dict())
    iter(second)  # Trainers make iterators that they never use.
    assert len(second) == 100
    assert sorted(flat(rest) + flat(listed(second))) == list(range(1000))
    assert len(log.numbers()) == 100


def test_states_that_do_not_fit():
    class Fickle:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(10**6)[:9].tolist())

    first = DataLoader(range(10**6), 2, sampler=Fickle())
    next(iter(first))
    state = first.state_dict()
    first.load_state_dict(state)
    with pytest.raises(ladle.StateError, match="does not give the 2 keys"):
        iter(first)
    for loader, saved, message in [
        (DataLoader(range(9), 2, sampler=Fickle()), state, "samples was 1000000 and is now 9"),
        (DataLoader(range(10**6), 2), state, "Fickle"),
        (first, state | {"version": 3}, "format version 3"),
        (first, state | {"marks": [[1]]}, "does not fit"),
        (first, ladle.Loader(range(9), 2).state_dict(), "it has no 'seed'|it has no 'loader'"),
    ]:
        with pytest.raises(ladle.StateError, match=message):
            loader.load_state_dict(saved)


def echoing(dataset, workers=0, **options):
    shuffle = None if isinstance(dataset, data.IterableDataset) else True
    echo = ladle.Echo(3, buffer=44)
    return DataLoader(dataset, 4, shuffle, num_workers=workers, echo=echo, **options)


@some_workers
def test_echo(workers, tmp_path):
    log = Log(tmp_path / "reads")
    loader = echoing(Calls(200, log), workers)
    assert len(loader) == 150
    first, second = listed(loader), []
    assert all(len(set(ids)) == 4 for ids in first) and len(first) == 150
    for batch in loader:
        second.append(batch.tolist())
        loader.batch_size = 2
    assert sorted(flat(first)) == sorted(flat(second)) == sorted(list(range(200)) * 3)
    assert len(second) == 299 and sorted(log.numbers()) == sorted(list(range(200)) * 2)
    with pytest.raises(IndexError):
        list(echoing(Calls(200, raising), workers))
    with pytest.raises(ValueError, match="too small"):
        DataLoader(range(9), 32, echo=ladle.Echo(2, buffer=40))


class Halves(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(301) if info is None else range(info.id, 301, 2))


@some_workers
@pytest.mark.parametrize("dataset", [range(301), Halves()], ids=["map", "iterable"])
@pytest.mark.parametrize("stop", [3, 150])
def test_resume_under_echo(stop, dataset, workers):
    first, second = echoing(dataset, workers), echoing(dataset, workers)
    loop = iter(first)
    list(islice(loop, stop))
    first.batch_size = 3
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    iter(second)
    assert listed(second) == listed(loop)


def golden_loader(name):
    """The loaders that saved the golden states. Neither they nor the file may ever change."""
    return {
        "shuffle": lambda: DataLoader(range(30), 4, shuffle=True),
        "iterable": lambda: DataLoader(Parts(), 2, num_workers=2),
        "echo": lambda: echoing(range(150), generator=seeded()),
    }[name]()


@pytest.mark.parametrize("name", ["shuffle", "iterable", "echo"])
def test_version_1_opens(name):
    golden, loader = json.loads(SAVED.read_text())[name], golden_loader(name)
    loader.load_state_dict(golden["state"])
    assert listed(islice(loader, 3)) == golden["next"]
