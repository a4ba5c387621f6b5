"""Samples that raise, hang or kill, and workers that cannot start."""

import os
import signal
import sys
import threading
import traceback

import pytest
from support import BulkCalls, Calls, both_pools, every_worker, flat, ship_by_value, until

from ladle import Loader, SampleError, WorkerError

ship_by_value(__name__)
replaces_workers = pytest.mark.filterwarnings("ignore:.*A new worker takes over")
both_datasets = pytest.mark.parametrize("dataset", [Calls, BulkCalls])


def broken_file(index):
    if index in (7, 42):
        raise OSError(f"cannot read {index}.jpg")
    return index


@every_worker
@both_datasets
def test_one_bad_file(workers, dataset):
    with Loader(dataset(100, broken_file), 10, workers=workers) as loader:
        before, loop = loader.state_dict(), iter(loader)
        for _ in range(2):
            with pytest.raises(SampleError, match=r"Sample 7 .* cannot read 7\.jpg") as caught:
                next(loop)
        assert loader.state_dict() == before
    assert caught.value.id == 7
    assert isinstance(caught.value.__cause__, OSError)
    assert "in broken_file" in "".join(traceback.format_exception(caught.value))


@every_worker
def test_a_bad_sample_that_is_dropped_does_no_harm(workers):
    with Loader(Calls(8, broken_file), 3, last="drop", workers=workers) as loader:
        assert flat(loader) == flat(loader) == list(range(6))


@every_worker
@pytest.mark.parametrize("stage", ["prepare", "augment", "collate", "batch_transform"])
def test_a_failing_callback_is_named(workers, stage):
    for callback, message in (
        (lambda *_: next(iter(())), "StopIteration"),
        (lambda *_: None, "returned None"),
    ):
        with (
            Loader(range(4), 2, workers=workers, **{stage: callback}) as loader,
            pytest.raises(
                SampleError, match=f"(Sample 0 failed in {stage}|{stage} .* 0, 1).*{message}"
            ),
        ):
            list(loader)


def test_an_exception_that_cannot_be_pickled_keeps_its_traceback():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__("awkward")

    def fail(index):
        raise Awkward(1, 2)

    with Loader(Calls(4, fail), 2, workers=1) as loader, pytest.raises(SampleError) as caught:
        loader.peek()
    assert "raise Awkward(1, 2)" in "".join(traceback.format_exception(caught.value))


def test_a_sample_that_cannot_be_pickled_is_named():
    with Loader(
        Calls(40, lambda i: (i, threading.Lock() if i == 33 else None)), 2, workers=1
    ) as loader:
        loop = iter(loader)
        assert flat(next(loop)[0] for _ in range(16)) == list(range(32))
        with pytest.raises(SampleError, match=r"Sample 33 .* transfer"):
            next(loop)


@both_pools
def test_sys_exit_in_a_sample(pool):
    with (
        Loader(Calls(4, sys.exit), 2, workers=pool(1)) as loader,
        pytest.raises(SampleError, match=r"Sample 0 .*SystemExit"),
    ):
        loader.peek()


@replaces_workers
@both_datasets
def test_a_sample_that_ends_its_process_is_named(dataset):
    with Loader(dataset(40, lambda i: os._exit(3) if i == 13 else i), 4, workers=2) as loader:
        loop = iter(loader)
        assert flat(next(loop) for _ in range(3)) == list(range(12))
        with pytest.raises(
            WorkerError, match="exited with code 3 while reading sample 13"
        ) as caught:
            next(loop)
    assert caught.value.id == 13


@replaces_workers
def test_a_collate_that_ends_its_process_is_named():
    with (
        Loader(range(4), 2, collate=lambda rows: os._exit(3), workers=1) as loader,
        pytest.raises(WorkerError, match="assembling samples 0, 1"),
    ):
        loader.peek()


def test_a_worker_killed_once_is_replaced(tmp_path):
    def read(index):
        if index == 13 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    with (
        Loader(Calls(40, read), 4, workers=2) as loader,
        pytest.warns(RuntimeWarning, match="signal 9"),
    ):
        assert flat(loader) == list(range(40))


def blocked_until(path):
    def read(index):
        if index == 13:
            until(path.exists)
        return index

    return read


@replaces_workers
@both_pools
@both_datasets
def test_a_timeout_names_the_sample(pool, dataset, tmp_path):
    cure = tmp_path / "cure"
    with Loader(dataset(40, blocked_until(cure)), 4, workers=pool(2, timeout=2)) as loader:
        loop = iter(loader)
        assert flat(next(loop) for _ in range(3)) == list(range(12))
        with pytest.raises(WorkerError, match="timed out after 2 s while reading sample 13"):
            next(loop)
        cure.touch()
        assert flat(loop) == list(range(12, 40))


@both_pools
def test_without_a_timeout_a_warning_names_the_sample(pool, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr("ladle.fetch.workers.pool.PATIENCE", 0.2)

    def cure_once_warned():
        until(lambda: any("reading sample 13" in str(warning.message) for warning in recwarn))
        (tmp_path / "cure").touch()

    threading.Thread(target=cure_once_warned, daemon=True).start()
    with Loader(Calls(40, blocked_until(tmp_path / "cure")), 4, workers=pool(2)) as loader:
        assert flat(loader) == list(range(40))


@every_worker
def test_a_failing_open_hook_is_named_and_tried_again(workers, tmp_path):
    class Mounted(Calls):
        def open_worker(self, worker):
            (tmp_path / "mount").read_text()

    with Loader(Mounted(4), 2, workers=workers) as loader:
        with pytest.raises(WorkerError, match=r"FileNotFoundError.*open_worker"):
            list(loader)
        (tmp_path / "mount").touch()
        assert flat(loader) == [0, 1, 2, 3]


def test_a_source_that_cannot_reach_the_workers():
    lock = threading.Lock()
    with pytest.raises(WorkerError, match=r"cannot pickle.*Threads"):
        Loader(Calls(4, lambda index: lock), 2, workers=1).peek()

    class Fragile(Calls):
        def __setstate__(self, state):
            raise ImportError("no such module")

    with pytest.raises(WorkerError, match=r"could not load.*no such module"):
        Loader(Fragile(4), 2, workers=1).peek()

    class Fatal(Calls):
        def open_worker(self, worker):
            os._exit(5)

    with pytest.raises(WorkerError, match="code 5 while starting"):
        Loader(Fatal(4), 2, workers=1).peek()
