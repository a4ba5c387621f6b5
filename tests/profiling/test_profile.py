"""`ladle.profile`: the diagnosis of given measurements, and real runs that assert no speed."""

import dataclasses
import json
import random
import sqlite3
import threading
from itertools import count

import numpy as np
import pytest
from support import Calls, Counting, ids_of

import ladle
from ladle.fetch.auto.cost_meter import Cost, CostMeter
from ladle.fetch.samples.stats import STAGES, Progress, StatsCollector
from ladle.profiling import diagnosis, session, timing, torch_baseline
from ladle.profiling.clones import LoaderClones
from ladle.profiling.diagnosis import LoopTimes
from ladle.profiling.result import Profile, Trial
from ladle.steering.machine import Resources

THREADS, MANY_THREADS, PROCESSES = ladle.Threads(2), ladle.Threads(64), ladle.Processes(2)


@pytest.mark.parametrize(
    ("stage", "cost", "facts", "expected"),
    [
        ("read", Cost(1, 1, 1), {"copies": True, "ours": True}, "memory"),
        ("read", Cost(1, 0.1, 0), {"copies": True, "ours": True}, "latency"),
        ("augment", Cost(1, 1, 0.9), {}, "python"),
        ("read", Cost(1, 1, 0.1), {}, "native"),
        ("read", Cost(1, 1, 1), {"ours": True}, "native"),
        ("to", Cost(1, 0.1, 0), {}, "transfer"),
    ],
)
def test_kind_of_work(stage, cost, facts, expected):
    assert (
        diagnosis.kind_of_work(stage, cost, **{"copies": False, "ours": False} | facts) == expected
    )


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (None, "python"),
        (LoopTimes(1, None), "python"),
        (LoopTimes(1, 0.5), "python"),
        (LoopTimes(1, 0), "step"),
    ],
)
def test_the_step_is_the_bottleneck_of_a_loop_that_hardly_waits(loop, expected):
    name, summary = diagnosis.bottleneck("python", "augment", 2e-4, loop)
    assert name == expected
    assert "augment (200 us a sample)" in summary


@pytest.mark.parametrize(
    ("present", "step", "expected"),
    [
        (None, None, MANY_THREADS),
        (PROCESSES, None, PROCESSES),
        (None, 0.1, THREADS),
        (None, 0.05, MANY_THREADS),
        (None, 10, None),
    ],
)
def test_best_setting_is_the_lightest_that_keeps_up(present, step, expected):
    seconds = {None: 0.1, THREADS: 0.05, PROCESSES: 0.01, MANY_THREADS: 0.0105}
    assert diagnosis.best(seconds, present, step) is expected


@pytest.mark.parametrize("threads", [False, True])
@pytest.mark.parametrize("processes", [False, True])
def test_each_allowed_setting_is_tried_once(threads, processes):
    def tried(expected, present):
        return session.candidate_workers(
            Cost(1, 1, 1),
            Resources(4, 1e12),
            expected,
            present,
            threads=threads,
            processes=processes,
        )

    allowed = ["Threads(4)"] * threads + ["Processes(4)"] * processes
    assert list(map(str, tried(None, None))) == allowed
    present = ladle.Processes(4, timeout=5)
    first, fewer, *rest = tried(ladle.Processes(4), present)
    assert first is present
    assert list(map(str, [fewer, *rest])) == ["Processes(2)"] + ["Threads(4)"] * threads


def test_wait_of_the_loop_so_far():
    collector = StatsCollector()
    assert diagnosis.loop_so_far(collector, 10) is None
    collector.first_progress, collector.last_progress = Progress(100, 5, 10), Progress(108, 7, 50)
    assert diagnosis.loop_so_far(collector, 10) == (1.5, 0.5)


def test_text():
    trials = [Trial("ladle", "0", 4100.4, 0.016), Trial("torch", "num_workers=2", note="no time.")]
    stages = {"read": 150e-6, "prepare": 0.0, "augment": 50e-6}
    result = Profile("python", "read", "Slow.", stages, 64, 2, 0.03, 0.01, trials, THREADS, ["So."])
    assert str(result).splitlines() == [
        "Slow.",
        "",
        "Stage, inline   a sample   a batch of 64   share",
        "read              150 us          9.6 ms     75%",
        "augment            50 us          3.2 ms     25%",
        "",
        "For each step of 30 ms the loop waits 10 ms: 25% of its time.",
        "",
        "Workers, on 2 cores    samples/s   first batch",
        "ladle, 0                   4,100         16 ms",
        "torch, num_workers=2           -             -",
        "- torch, num_workers=2: no time.",
        "",
        "Use workers=ladle.Threads(2).",
        "- So.",
    ]


@pytest.fixture
def profile(monkeypatch):
    """Profile with a deadline that is never met, and with trials of a few batches each."""
    rate = timing.steady_rate
    monkeypatch.setattr(timing, "steady_rate", lambda take, _, *ready: rate(take, 0, *ready))
    monkeypatch.setattr(timing, "MEASURED_BATCHES", 2)
    monkeypatch.setattr(CostMeter, "row_cost", lambda cost_meter: Cost(1e-6, 1e-6, 1e-6))

    def run(loader, step=None, *, peers=False, seconds=9000):
        with monkeypatch.context() as patch:
            if not peers:
                patch.setattr(torch_baseline, "load", lambda: None)
                patch.setattr(session, "candidate_workers", lambda *_, **__: [THREADS])
            return ladle.profile(loader, step, seconds=seconds)

    return run


def timed(result):
    return [(trial.loader, trial.workers) for trial in result.trials if trial.samples_per_second]


def test_every_stage_and_both_loaders_are_timed(profile, monkeypatch):
    monkeypatch.setattr(session, "own_resources", lambda: Resources(1, 1e10))
    steps = []
    loader = ladle.Loader(
        Calls(64, lambda index: np.full(3, index)),
        8,
        prepare=lambda row: row + 1,
        augment=lambda row, rng: row + rng.random(),
        batch_transform=lambda data, rng: data.astype(np.float32),
        workers=THREADS,
        to="torch",
    )
    result = profile(loader, steps.append, peers=True)
    assert timed(result) == [
        *(("ladle", workers) for workers in ("0", "Threads(2)", "Threads(1)", "Processes(1)")),
        *(("torch", f"num_workers={count}") for count in torch_baseline.worker_counts(1)),
    ]
    assert [stage for stage in STAGES if not result.stages[stage]] == ["cache"]
    assert {tuple(data.shape) for data in steps} == {(8, 3)}
    assert result.step_seconds > 0
    assert result.wait_seconds >= 0
    plain = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert plain == result.to_dict()
    assert plain["workers"] in {workers for _, workers in timed(result)}
    assert loader.stats.reads == 0


def lengths(samples):
    return np.array(list(map(len, samples)))


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True, "shard": ladle.Shard(1, 2), "last": "pad"},
        lambda: {"echo": ladle.Echo("auto", buffer=16), "cache": ladle.Cache("1MiB")},
        lambda: {"order": ladle.ShuffleBatches(), "workers": "auto"},
        lambda: {"order": ladle.Buckets(np.full(64, 2)), "batch_size": ladle.Tokens(8)},
        lambda: {"batch_size": ladle.Milestones({0: 4, 32: 8}), "collate": lengths},
    ],
    ids=["a rank", "echo and cache", "groups", "tokens", "schedule"],
)
def test_nothing_moves(profile, options):
    def make():
        data = np.arange(128).reshape(64, 2)
        return ladle.Loader(data, **{"batch_size": 4} | options())

    with make() as loader, make() as untouched:
        batches = loader.batches()
        taken = [next(batches).ids.tolist() for _ in range(3)]
        before = loader.state_dict(), loader.stats.samples
        result = profile(loader)
        assert (loader.state_dict(), loader.stats.samples) == before
        assert taken + [next(batches).ids.tolist() for _ in range(4)] == ids_of(untouched, 7)
    assert result.batch_size == 4
    assert result.step_seconds is not None
    assert timed(result) == [("ladle", "0"), ("ladle", "Threads(2)")]


def test_batches_are_as_full_as_the_loaders_own(profile):
    def transform(data, rng):
        return data.reshape(2, 16)

    loader = ladle.Loader(np.arange(20), 32, epoch_length=ladle.Steps(5), batch_transform=transform)
    assert len(timed(profile(loader))) == 2


def test_a_ledger_is_not_frozen(profile):
    def ids(profiled):
        ledger = ladle.Ledger(32)
        order, draws = ladle.Hardest(ledger), ladle.Draws(1, hard=ledger)
        loader = ladle.Loader(np.arange(32), 8, order=order, draws=draws)
        found = []
        for batch in loader.batches():
            if profiled:
                profile(loader)
            ledger.record(batch, batch.ids.astype(float))
        for batch in loader.batches():
            found.append((batch.ids.tolist(), batch.draw_ids.tolist()))
        return found

    assert ids(profiled=True) == ids(profiled=False)


def test_the_generators_and_the_dataset_are_left_as_they_were(profile):
    class Lazy(Calls):
        def __getitem__(self, index):
            self.handle = threading.Lock()
            return random.random()

    dataset, state = Lazy(16), random.getstate()
    result = profile(ladle.Loader(dataset, 4))
    assert random.getstate() == state
    assert not hasattr(dataset, "handle")
    assert "global generator" in result.advice[0]


def test_a_stream_is_not_used_up(profile):
    shared = Counting(10_000)
    for stream in (shared, lambda: shared, lambda: iter(range(99))):
        assert len(timed(profile(ladle.Loader(ladle.Stream(stream, shuffle_buffer=5), 4)))) == 2
    assert shared.next == 0
    items = count()
    with pytest.raises(ValueError, match="would use up its items"):
        profile(ladle.Loader(ladle.Stream(lambda: items), 4))
    assert next(items) == 0


def test_a_handle_that_is_bound_to_its_thread(profile):
    database = sqlite3.connect(":memory:")
    dataset = Calls(16, lambda index: database.execute("select ?", (index,)).fetchone()[0])
    result = profile(ladle.Loader(dataset, 4))
    database.close()
    assert timed(result) == [("ladle", "0")]
    assert "same thread" in result.trials[1].note
    assert result.workers == 0


def test_slow_samples_get_small_batches(profile, monkeypatch):
    monkeypatch.setattr(CostMeter, "row_cost", lambda cost_meter: Cost(100, 100, 0))

    def transform(data, rng):
        return data.reshape(32, 1)

    transform.thread_safe, sizes = True, []
    loader = ladle.Loader(range(64), 32, batch_transform=transform)
    result = profile(loader, lambda data: sizes.append(data.shape))
    assert any("took 3 rows at once" in line for line in result.advice)
    assert set(sizes) == {(32, 1)}
    assert (result.batch_size, len(timed(result))) == (32, 2)


def test_very_slow_samples_get_an_estimate(profile, monkeypatch):
    monkeypatch.setattr(CostMeter, "row_cost", lambda cost_meter: Cost(5000, 1, 1))
    loader = ladle.Loader(Calls(64), 32)
    result = profile(loader)
    assert (result.bottleneck, result.trials) == ("latency", [])
    assert isinstance(result.workers, ladle.Processes)
    assert "several at once: Calls." in result.advice[0]


def test_a_sample_that_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(timing, "PATIENCE", 0)
    released = threading.Event()
    try:
        with pytest.raises(ladle.LadleError, match=r"too long to be timed in 0\.01 s"):
            ladle.profile(ladle.Loader(Calls(8, lambda _: released.wait()), 4), seconds=0.01)
    finally:
        released.set()


def test_workers_that_never_deliver_are_given_up():
    released = threading.Event()
    clone = LoaderClones(ladle.Loader(Calls(8, lambda _: released.wait()), 4)).whole(THREADS)
    try:
        with pytest.raises(timing.OutOfTime):
            timing.TimeLimit(0.01).run(clone.next, clone)
    finally:
        released.set()


def test_errors(profile):
    loader = ladle.Loader(Calls(8, lambda index: 1 // 0), 4)
    with pytest.raises(ladle.SampleError, match="ZeroDivisionError"):
        profile(loader)
    with pytest.raises(TypeError, match=r"given a list\. Pass a ladle\.Loader"):
        ladle.profile([1, 2])
    with pytest.raises(TypeError, match="step is '30ms'"):
        ladle.profile(loader, "30ms")
    with pytest.raises(ValueError, match="seconds is 0"):
        ladle.profile(loader, seconds=0)


def test_the_default_threads_of_a_crop_vouch_for_no_code(profile, monkeypatch):
    monkeypatch.setattr(torch_baseline, "load", lambda: None)
    monkeypatch.setattr(session.auto_workers, "processes_for", lambda *_: PROCESSES)
    monkeypatch.setattr(session.Trials, "try_workers", lambda _, workers: tried.append(workers))
    tried, images = [], np.zeros((64, 8, 8, 3), np.uint8)
    loader = ladle.Loader(images, 8, prepare=lambda image: image, augment=ladle.RandomCrop(4))
    result = profile(loader, peers=True)
    (own,) = (workers for workers in tried if isinstance(workers, ladle.Threads))
    assert "Use workers=None." in str(dataclasses.replace(result, workers=own))
