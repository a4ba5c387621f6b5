"""`workers="auto"`: the decision on given costs, and the handover with the decision given."""

import os
import pickle
import random
import threading
from functools import partial

import numpy as np
import pytest
from support import Calls, Log, flat, ids_of
from support.forced_choice import AwaitedProcesses, choose_after, force

import ladle
from ladle.fetch.auto.cost_meter import Cost, CostMeter
from ladle.fetch.auto.user_code import is_declared
from ladle.steering import machine
from ladle.steering.auto_echo import EchoPolicy
from ladle.steering.auto_workers import ranked
from ladle.steering.machine import Resources

PYTHON, DECODING = Cost(200e-6, 200e-6, 190e-6), Cost(1e-3, 1e-3, 0.1e-3)
LATENCY, ARRAYS = Cost(5.2e-3, 200e-6, 50e-6), Cost(0.5e-6, 0.5e-6, 0.5e-6)


def choice(cost, rows=64, cores=2, memory=64e9, **facts):
    facts = {"ours": False, "safe": False, "drawn": False, "can_use_read_threads": False} | facts
    return ", ".join(map(str, ranked(cost, rows, Resources(cores, memory), **facts)))


@pytest.mark.parametrize(
    ("cost", "options", "expected"),
    [
        (ARRAYS, {"ours": True, "safe": True}, ""),
        (ARRAYS, {"rows": 65_536, "ours": True, "safe": True}, ""),
        (Cost(5e-6, 5e-6, 5e-6), {}, ""),
        (Cost(5e-6, 5e-6, 5e-6), {"rows": 1024}, "Processes(2)"),
        (Cost(0, 0, 0), {}, ""),
        (PYTHON, {}, "Processes(2)"),
        (PYTHON, {"cores": 1}, "Processes(1)"),
        (PYTHON, {"cores": 128}, "Processes(32)"),
        (PYTHON, {"cores": 16, "memory": 4e9}, "Processes(5)"),
        (PYTHON, {"safe": True}, "Processes(2), Threads(1)"),
        (DECODING, {}, "Processes(2)"),
        (DECODING, {"safe": True}, "Threads(2)"),
        (DECODING, {"safe": True, "cores": 24}, "Processes(24), Threads(10)"),
        (DECODING, {"safe": True, "ours": True, "cores": 24}, "Threads(24)"),
        (LATENCY, {}, "Processes(16)"),
        (LATENCY, {"safe": True}, "Threads(256)"),
        (
            LATENCY,
            {"safe": True, "can_use_read_threads": True},
            "Processes(2, threads=256), Threads(256)",
        ),
        (LATENCY, {"safe": True, "can_use_read_threads": True, "cores": 1}, "Threads(256)"),
        (Cost(0.1, 200e-6, 50e-6), {"safe": True, "can_use_read_threads": True}, "Threads(256)"),
        (Cost(5.5e-3, 0.5e-3, 0.5e-3), {"safe": True}, "Threads(128)"),
        (Cost(6e-3, 1e-3, 1e-3), {"safe": True}, "Processes(12), Threads(64)"),
        (Cost(5e-3, 0, 0), {"safe": True}, "Threads(256)"),
        (Cost(3e-3, 1e-3, 0.1e-3), {"safe": True}, "Threads(32)"),
        (LATENCY, {"safe": True, "drawn": True}, "Processes(16)"),
        (ARRAYS, {"drawn": True}, "Processes(1)"),
    ],
)
def test_choice(cost, options, expected):
    assert choice(cost, **options) == expected


def test_gauge_leaves_out_the_first_piece_and_a_hiccup():
    cost_meter = CostMeter()
    for rows, seconds in [(1, 3.0), (2, 0.2)]:
        cost_meter.add("read", rows, Cost(seconds, seconds, 0))
    assert not cost_meter.has_seen(0.05)
    for rows in (4, 60):
        cost_meter.add("read", rows, Cost(rows * 1e-3, rows * 0.5e-3, 0))
    cost_meter.add("assemble", 10, Cost(0.02, 0.02, 0.02))
    assert cost_meter.has_seen(0.05)
    assert cost_meter.row_cost() == pytest.approx((3e-3, 2.5e-3, 2e-3))


def test_gauge_trusts_one_very_slow_piece():
    cost_meter = CostMeter()
    cost_meter.add("read", 1, Cost(2, 0, 0))
    assert not cost_meter.has_seen(0.05)
    cost_meter.add("read", 1, Cost(1, 0, 0))
    assert cost_meter.has_seen(0.05)


@pytest.mark.parametrize(
    ("files", "variables", "own", "expected"),
    [
        ({}, {}, 16, 16),
        ({}, {"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "64"}, 16, 4),
        ({}, {"SLURM_STEP_TASKS_PER_NODE": "2(x3)"}, 16, 8),
        ({}, {"WORLD_SIZE": "64"}, 16, 2),
        ({}, {"LOCAL_WORLD_SIZE": "64"}, 16, 1),
        ({}, {"LOCAL_WORLD_SIZE": "4"}, 4, 4),  # pinned to its own quarter
        ({"job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000"}, {}, 16, 6),
        ({"cpu.max": "600000 100000"}, {"LOCAL_WORLD_SIZE": "2"}, 16, 3),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, {}, 16, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 16, 16),
    ],
)
def test_share_of_the_machine(monkeypatch, tmp_path, files, variables, own, expected):
    files = {"self": "2:cpu,cpuacct:/docker/1\n0::/job/step", "job/memory.max": "1024"} | files
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "self")
    affinity = {0: set(range(own)), os.getppid(): set(range(16))}
    monkeypatch.setattr(os, "sched_getaffinity", affinity.get, raising=False)
    for name in machine._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.own_resources() == (expected, 1024 / machine._local_ranks())


def declared(code):
    code.thread_safe = True
    return code


def test_declarations():
    class Safe(Calls):
        thread_safe = True

    class Forwarding:
        def __getattr__(self, name):
            return getattr(Safe(1), name)

    function = declared(lambda sample, extra: sample)
    assert all(map(is_declared, [Safe(1), Safe(1).__getitem__, function, partial(function, 1)]))
    withdrawn = Safe(1)
    withdrawn.thread_safe = False
    assert not any(map(is_declared, [Calls(1), withdrawn, Forwarding(), dict, len, partial(len)]))


@pytest.mark.parametrize(
    ("source", "options", "ours", "safe"),
    [
        ((np.arange(9), list(range(9))), {}, True, True),
        ([[1, 2]] * 9, {"collate": ladle.Pad()}, True, True),
        (declared(Calls(9)), {"prepare": declared(lambda sample: sample)}, False, True),
        (declared(Calls(9)), {"prepare": lambda sample: sample}, False, False),
        (np.arange(9), {"batch_transform": lambda data, rng: data}, False, False),
        (ladle.split(ladle.Concat([range(5), Calls(5)]), [9, 1])[0], {}, False, False),
        (np.arange(9), {"draws": ladle.Draws(1, Calls(3))}, False, False),
    ],
)
def test_all_of_the_users_code_must_be_declared(monkeypatch, source, options, ours, safe):
    seen = force(monkeypatch)
    list(ladle.Loader(source, 2, workers="auto", **options))
    assert [(one["ours"], one["safe"], one["drawn"]) for one in seen] == [(ours, safe, False)]


def test_staying_inline_is_the_plain_inline_path(monkeypatch):
    force(monkeypatch)
    loader = ladle.Loader(np.arange(100), 5, workers="auto")
    assert flat(ids_of(loader)) == list(range(100))
    assert loader._fetcher.gatherers()
    assert loader.stats.reads == 100
    assert repr(loader).endswith("workers='auto' (now 0))")


def test_workers_share_the_rest_of_the_first_batch(monkeypatch, tmp_path):
    force(monkeypatch, ladle.Threads(2))
    log, here = Log(tmp_path / "reads"), threading.get_ident()
    dataset = Calls(64, lambda index: (log(index), threading.get_ident() == here))
    with ladle.Loader(dataset, 32, workers="auto") as loader:
        ids, inline = next(iter(loader))
        assert repr(loader).endswith("workers='auto' (now Threads(2)))")
    assert ids.tolist() == list(range(32))
    assert inline.tolist() == [True] * 2 + [False] * 30
    assert log.numbers()[:2] == [0, 1]


def test_copies_and_a_closed_loader_choose_anew(monkeypatch):
    seen = force(monkeypatch, ladle.Threads(2))
    with ladle.Loader(np.arange(40), 4, workers="auto", on_break="continue") as loader:
        ids_of(loader, 5)
        for other in (loader.copy(), pickle.loads(pickle.dumps(loader)), loader):
            other.close()
            with other:
                assert flat(ids_of(other)) == list(range(20, 40))
    assert len(seen) == 4


def test_the_loop_goes_on_while_processes_start(monkeypatch, tmp_path):
    force(monkeypatch, ladle.Processes(1))
    here, gate = os.getpid(), tmp_path / "gate"

    class Gated(Calls):
        def open_worker(self, worker):
            import time

            while os.getpid() != here and not gate.exists():
                time.sleep(0.01)

    dataset = Gated(50, lambda index: (index, os.getpid()))
    with ladle.Loader(dataset, 5, workers="auto") as loader:
        assert set(flat(pids for _, pids in loader)) == {here}
        gate.touch()
        pids = {here}
        while pids == {here}:
            ids, pids = zip(*loader, strict=True)
            assert flat(ids) == list(range(50))
            pids = set(flat(pids))


def test_global_draws_are_those_of_processes(monkeypatch):
    choose_after(monkeypatch, 9)
    monkeypatch.setattr("ladle.steering.auto_workers.Processes", lambda _: AwaitedProcesses(1))
    dataset = Calls(40, lambda index: (random.random(), np.random.random()))

    def draws(workers):
        with ladle.Loader(dataset, 4, workers=workers) as loader:
            return np.concatenate(list(loader), axis=1).tolist(), repr(loader)

    before = random.getstate(), np.random.get_state()[1:3]
    found, description = draws("auto")
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), before)
    assert "Processes(1)" in description
    assert found == draws(1)[0]


def test_a_draw_from_torch_is_noticed_and_taken_back(monkeypatch):
    import torch

    seen, state = force(monkeypatch, tasks=5), torch.get_rng_state()
    dataset = Calls(4, lambda index: torch.rand(()).item())
    loader = ladle.Loader(dataset, 4, workers="auto")
    assert len({*loader.peek().tolist()}) == 4
    assert torch.equal(torch.get_rng_state(), state)
    for _ in range(5):
        list(loader)
    assert seen[0]["drawn"]


def unloadable():
    class Unloadable(Calls):
        def __setstate__(self, state):
            raise ImportError("not here")

    return Unloadable(20)


@pytest.mark.parametrize(
    ("dataset", "options", "reason"),
    [
        (Calls(20, partial(lambda lock, index: index, threading.Lock())), {}, "cannot be sent"),
        (Calls(20, lambda index: threading.Lock()), {"collate": len}, "cannot be pickled"),
        (unloadable(), {}, "not here"),
    ],
    ids=["dataset", "samples", "in the worker"],
)
def test_what_processes_cannot_take_stays_inline(monkeypatch, dataset, options, reason):
    force(monkeypatch, AwaitedProcesses(1), tasks=1)
    loader = ladle.Loader(dataset, 4, workers="auto", **options)
    with pytest.warns(UserWarning, match=f"reads inline.*{reason}"):
        assert flat(ids_of(loader)) == list(range(20))
    assert loader.stats.reads == 20


def test_the_second_choice_is_taken_in_silence(monkeypatch):
    force(monkeypatch, ladle.Processes(1), ladle.Threads(2))
    dataset = Calls(20, partial(lambda lock, index: index, threading.Lock()))
    with ladle.Loader(dataset, 4, workers="auto") as loader:
        assert flat(ids_of(loader)) == list(range(20))
        assert "Threads(2)" in repr(loader)


def test_a_handle_opened_at_the_first_read_does_not_keep_processes_away(monkeypatch):
    force(monkeypatch, AwaitedProcesses(1))

    class Lazy(Calls):
        handle = None

        def __getitem__(self, index):
            import threading

            self.handle = self.handle or threading.Lock()
            return os.getpid()

    dataset = Lazy(20)
    with ladle.Loader(dataset, 10, workers="auto") as loader:
        assert len(set(flat(loader))) == 2
    assert dataset.handle is None


@pytest.mark.parametrize("safe", [False, True])
def test_a_stream_is_read_once_and_stays_on_its_thread(monkeypatch, safe):
    force(monkeypatch, ladle.Threads(2))
    items, threads = iter(range(100)), set()

    def make():
        for item in items:
            threads.add(threading.current_thread())
            yield item

    make.thread_safe = safe
    with ladle.Loader(ladle.Stream(make), 5, workers="auto", prepare=np.int64) as loader:
        assert flat(loader) == list(range(100))
        assert "Threads(2)" in repr(loader)
    assert [thread is threading.current_thread() for thread in threads] == [not safe]


def test_automatic_echo_learns_of_the_workers(monkeypatch):
    force(monkeypatch, ladle.Threads(3))
    told = []

    def choose(policy, stats, rows, workers, current):
        told.append(workers)
        return current

    monkeypatch.setattr(EchoPolicy, "choose", choose)
    echo = ladle.Echo("auto", buffer=16)
    with ladle.Loader(np.arange(64), 4, workers="auto", echo=echo) as loader:
        assert set(flat(ids_of(loader))) == set(range(64))
    assert (told[0], told[-1]) == (0, 3)


def test_a_source_read_by_blocks_keeps_its_own_best(monkeypatch, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    seen = force(monkeypatch, ladle.Threads(2))
    pq.write_table(pa.table({"x": range(40)}), tmp_path / "x.parquet", row_group_size=10)
    assert len(list(ladle.Loader(ladle.Parquet(tmp_path), 4, workers="auto"))) == 10
    assert seen == []
