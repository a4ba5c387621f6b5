"""What the laws do not reach: actors that die, hang or cannot start, and their end."""

import ctypes
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import traceback
from collections import Counter, namedtuple
from itertools import islice

import numpy as np
import psutil
import pytest
import ray
from support import BulkCalls, Calls, Log, assert_same, flat, script, until
from support.range_server import range_server
from support.served import parquet

import ladle
from ladle import Loader, SampleError, WorkerError
from ladle.ray import Actors

recycled = pytest.mark.usefixtures("_recycled")
replaces_workers = pytest.mark.filterwarnings("ignore:.*A new worker takes over")


def actors(count, **options):
    return Actors(count, num_cpus=0, **options)


def test_the_command_tokenises_on_actors(tmp_path):
    from support.commands import facts
    from support.json_lines import lines
    from support.tokens import by_byte, texts, whole_documents

    for number, text in enumerate(given := texts(4)):
        (tmp_path / f"{number}.jsonl").write_bytes(lines([{"text": text}]))
    folder = tmp_path / "tokens"
    line = f"tokenize {tmp_path} --tokenizer support.tokens:by_byte --token-dir {folder} --ray 1"
    assert facts(line)["made"] == 4
    pack = ladle.Pack(ladle.Jsonl(tmp_path), 8, tokenize=by_byte, token_dir=folder)
    assert whole_documents(pack) == dict(enumerate(by_byte(given)))
    assert len(list(folder.iterdir())) == 4


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hooked(log):
    """A dataset of process ids, whose hooks must run on the thread that reads."""

    class Hooked(Calls):
        def open_worker(self, worker):
            self.thread = threading.get_ident()
            log(f"open {worker}")

        def close_worker(self):
            log(f"close {self.thread == threading.get_ident()}")

        def __getitem__(self, index):
            assert self.thread == threading.get_ident()
            return os.getpid()

    return Hooked(8)


def test_bad_arguments():
    for option in ("lifetime", "max_restarts", "name", "cpus"):
        with pytest.raises(TypeError, match=f"does not take {option}.*num_cpus"):
            Actors(2, **{option: 1})
    with pytest.raises(ValueError, match="num_cpus"):
        Actors(2, num_cpus=-1)
    with pytest.raises(ValueError, match="number of Actors is 0"):
        Actors(0)
    with pytest.raises(ValueError, match="Cache lies on the trainer's machine"):
        Loader(Calls(4), 2, cache=ladle.Cache("1MiB"), workers=actors(1)).peek()
    lock = threading.Lock()
    with pytest.raises(WorkerError, match=r"cannot be sent to worker.*open_worker"):
        Loader(Calls(4, lambda index: lock), 2, workers=actors(1)).peek()
    secret = Actors(2, timeout=5, num_gpus=0.5, runtime_env={"env_vars": {"KEY": "secret"}})
    assert repr(secret) == "Actors(2, timeout=5, num_gpus=0.5, runtime_env=...)"


@recycled
def test_global_generators_are_seeded_as_in_processes():
    def draws(workers):
        source = Calls(32, lambda index: (random.random(), np.random.random()))
        with Loader(source, 8, workers=workers) as loader:
            return np.array([*loader, *loader]).ravel().tolist()

    found = draws(actors(2))
    assert found == draws(ladle.Processes(1))
    assert len(set(found)) == 128


@recycled
def test_large_samples_pass_through_the_object_store_and_are_the_callers():
    Row = namedtuple("Row", "pixels shared")
    images = np.random.default_rng(0).integers(0, 255, (64, 200_000), np.uint8)
    source = Calls(64, lambda index: Row(images[index], not images.flags.writeable))
    workers = ladle.ray.Actors(2, num_cpus=0.5)
    with ladle.Loader(source, 8, shuffle=True, workers=workers) as loader:
        # Far more than the store holds, so nothing may stay pinned there.
        kept = [batch for _ in range(12) for batch in loader.batches()]
    for batch in kept:
        assert type(batch.data) is Row and batch.data.shared.all()
        assert_same(batch.data.pixels, images[batch.ids])
        batch.data.pixels[:] = 0


@recycled
def test_under_stripes_a_rank_fetches_its_blocks_once_for_all_its_actors():
    def prepare(row):
        return row["id"], os.getpid()

    def build(workers):
        source, order = (
            ladle.Parquet(f"{web.url}/{{00..23}}"),
            ladle.Stripes(12, reshuffle="within"),
        )
        web.ranges.clear()
        return Loader(
            source, 10, order=order, shard=ladle.Shard(1, 4), prepare=prepare, workers=workers
        )

    with range_server() as web:
        for number, ids in enumerate(np.arange(1200).reshape(24, 50)):
            web.files[f"/{number:02}"] = parquet({"id": ids})
        with build(0) as loader:
            expected = [batch.ids.tolist() for batch in loader.batches()]
        with build(actors(2)) as loader:
            readers = set()
            # The second actor may be the slower to start.
            while len(readers) < 2:
                loader.set_epoch(0)
                batches = list(loader)
                assert [ids.tolist() for ids, _ in batches] == expected
                readers |= set(flat(pids for _, pids in batches))
    assert os.getpid() not in readers
    own = {f"/{index // 50:02}" for index in flat(expected)}
    assert len(own) == 6 and Counter(path for path, _, _ in web.ranges) == dict.fromkeys(own, 1)


@recycled
def test_errors_name_their_samples_and_keep_their_tracebacks():
    def broken(index):
        if index == 7:
            raise OSError("cannot read 7.jpg")
        return sys.exit(1) if index == 12 else (index, threading.Lock() if index == 17 else None)

    with Loader(Calls(8, broken), 4, workers=actors(1)) as loader:
        with pytest.raises(SampleError, match=r"Sample 7 .* 7\.jpg") as caught:
            list(loader)
        assert "in broken" in "".join(traceback.format_exception(caught.value))
    for index, reason in ((12, "SystemExit"), (17, "transfer")):
        with (
            Loader(Calls(1, lambda _, i=index: broken(i)), 1, workers=actors(1)) as loader,
            pytest.raises(SampleError, match=f"Sample 0 .*{reason}"),
        ):
            loader.peek()


@recycled
def test_a_memory_map_may_be_a_copy_but_not_another_file(tmp_path):
    path, other = tmp_path / "x.npy", tmp_path / "other.npy"

    def swapped_for(values):
        """The file is replaced on the way, as an actor would find it on another machine."""
        np.save(path, np.arange(1000))
        np.save(other, values)

        class Swap:
            def __reduce__(self):
                return os.replace, (str(other), str(path))

        both = Swap(), np.load(path, mmap_mode="r")
        return Loader(Calls(4, lambda index: both[1][index]), 4, workers=actors(1))

    with swapped_for(np.arange(1000)) as loader:
        assert loader.peek().tolist() == [0, 1, 2, 3]
    with pytest.raises(WorkerError, match=r"x\.npy differs.*actor's machine"):
        swapped_for(-np.arange(1000)).peek()


@recycled
def test_an_actor_killed_in_mid_epoch_loses_and_repeats_nothing(tmp_path):
    reads, release = Log(tmp_path / "reads"), tmp_path / "release"

    def read(index):
        if index == 150:
            reads(os.getpid())
            until(release.exists)
        return index

    def kill_the_reader():
        until(reads.lines)
        [pid] = reads.numbers()
        os.kill(pid, signal.SIGKILL)
        until(lambda: has_ended(pid))
        release.touch()

    def augment(index, rng):
        return index, rng.random()

    def start(loader):
        return list(islice(loader, 30))

    threading.Thread(target=kill_the_reader, daemon=True).start()
    with (
        Loader(Calls(10**6, read), 10, augment=augment, workers=actors(2)) as loader,
        pytest.warns(RuntimeWarning, match="was lost .* A new worker takes over"),
    ):
        assert_same(start(loader), start(Loader(range(300), 10, augment=augment)))
    assert len(set(reads.lines())) == 2


@recycled
@replaces_workers
def test_a_sample_that_kills_every_actor_is_named_and_can_be_skipped():
    source = BulkCalls(16, lambda index: os._exit(3) if index == 13 else index)
    workers = actors(1, prefetch=0)
    with (
        Loader(source, 4, workers=workers, on_error="skip") as loader,
        pytest.warns(UserWarning, match="was lost .* while reading sample 13"),
    ):
        assert flat(loader) == [*range(13), 14, 15]
    assert loader.stats.skipped == [13]


@recycled
@replaces_workers
@pytest.mark.parametrize("holds_gil", [False, True])
def test_a_timeout_names_the_sample(holds_gil, tmp_path):
    cure = tmp_path / "cure"

    def read(index):
        if index == 13 and not cure.exists():
            (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None).sleep(1000)
        return index

    with Loader(Calls(16, read), 4, workers=actors(1, timeout=2, prefetch=0)) as loader:
        loop = iter(loader)
        assert flat(next(loop) for _ in range(3)) == list(range(12))
        with pytest.raises(WorkerError, match="after 2 s while reading sample 13") as caught:
            next(loop)
        assert caught.value.id == 13
        cure.touch()
        assert flat(loop) == [12, 13, 14, 15]


def test_an_actor_that_ray_cannot_place_is_named(monkeypatch):
    monkeypatch.setattr("ladle.fetch.workers.pool.PATIENCE", 0.1)
    with pytest.raises(WorkerError, match="waiting for Ray's resources"):
        Loader(Calls(4), 2, workers=Actors(1, resources={"none": 1}, timeout=0.1)).peek()
    elsewhere = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.NodeID.from_random().hex(), soft=False
    )
    monkeypatch.undo()
    with pytest.raises(WorkerError, match=r"could not start\. Ray says"):
        Loader(Calls(4), 2, workers=actors(1, scheduling_strategy=elsewhere)).peek()


def test_options_reach_ray_and_actors_that_fit_do_the_work(monkeypatch):
    monkeypatch.undo()

    def facts(index):
        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        return os.environ["PYTHONHASHSEED"], os.environ["MARK"], cpus, os.getpid()

    workers = Actors(3, num_cpus=2, runtime_env={"env_vars": {"MARK": "given"}})
    with Loader(Calls(8, facts), 8, workers=workers) as loader:
        [(seeds, marks, cpus, pids)] = loader
    assert (set(seeds), set(marks), set(cpus), len(set(pids))) == ({"0"}, {"given"}, {2}, 1)
    until(lambda: has_ended(pids[0]) and ray.available_resources().get("CPU") == 2)


def test_actors_end_with_a_loader_that_is_garbage(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle.fetch.workers.pool.CLOSING_SECONDS", 100)
    monkeypatch.setattr("ladle.fetch.workers.feeder.CLOSING_SECONDS", 100)
    log = Log(tmp_path / "hooks")
    loader = Loader(hooked(log), 2, workers=actors(1))
    [pid] = set(flat(loader))
    del loader
    gc.collect()
    assert log.lines() == ["open 0", "close True"]
    until(lambda: has_ended(pid))
    assert "ladle-feeder" not in [thread.name for thread in threading.enumerate()]


DRIVER = """
    import os, sys, ray, ladle, ladle.ray

    class Pids:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return os.getpid()

        def close_worker(self, path=sys.argv[2]):
            open(path, "w").close()

    ladle.fetch.workers.pool.CLOSING_SECONDS = ladle.fetch.workers.feeder.CLOSING_SECONDS = 100
    ray.init(address=sys.argv[1], log_to_driver=False)
    loader = ladle.Loader(Pids(), 2, workers=ladle.ray.Actors(1, num_cpus=0))
    print("actor", loader.peek()[0], flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [True, False])
def test_actors_end_with_their_driver(killed, tmp_path):
    command = [*script(tmp_path, DRIVER), ray.get_runtime_context().gcs_address, tmp_path / "shut"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        pid = next(int(line.split()[1]) for line in driver.stdout if line.startswith(b"actor "))
        driver.kill() if killed else driver.stdin.close()
        assert driver.wait() == (-signal.SIGKILL if killed else 0)
    until(lambda: has_ended(pid))
    assert killed or (tmp_path / "shut").exists()


@recycled
def test_a_loader_that_outlasts_ray_says_so_and_starts_no_cluster():
    loader = Loader(Calls(4), 4, workers=actors(1, prefetch=0))
    assert flat(loader) == [0, 1, 2, 3]
    ray.shutdown()
    for _ in range(2):
        with pytest.raises(WorkerError, match=r"Ray has been shut down|Call ray\.init"):
            list(loader)
    loader.close()
    assert not ray.is_initialized()
