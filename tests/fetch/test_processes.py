"""Worker processes as the operating system sees them."""

import os
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import Calls, Log, both_pools, run, script, ship_by_value, until

import ladle
from ladle import Loader

ship_by_value(__name__)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_script_needs_no_main_guard(tmp_path):
    program = """
        import dataclasses, ladle
        print("started")
        scale = 2

        @dataclasses.dataclass
        class Row:
            value: int
            def scaled(self):
                return self.value * scale

        for options in ({}, {"collate": list}):
            loader = ladle.Loader(range(4), 4, prepare=lambda i: Row(i), workers=2, **options)
            batch = loader.peek()
            scale += 1
            row = batch[3] if options else batch
            print(type(row) is Row, row.scaled())
    """
    assert run(tmp_path, program).splitlines() == ["started", "True [0 3 6 9]", "True 12"]


def test_a_notebook(tmp_path):
    from jupyter_client.manager import KernelManager

    cells = [
        "import ladle\nclass Squares:\n  __len__ = lambda s: 4\n  __getitem__ = lambda s, i: i * i",
        "offset = 1\nloader = ladle.Loader(Squares(), 2, prepare=lambda x: x + offset, workers=2)",
        "assert [batch.tolist() for batch in loader] == [[1, 2], [5, 10]]",
    ]
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready()
        for cell in cells:
            reply = client.execute_interactive(cell)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_module_that_trains_on_import_cannot_multiply(tmp_path):
    (tmp_path / "train.py").write_text(
        "import ladle\n"
        "def double(index): return 2 * index\n"
        "def go(): ladle.Loader(range(4), 2, prepare=double, workers=1).peek()\n"
        "ladle.Loader(range(4), 2, workers=1).peek()\n"
    )
    program = """
        import ladle, train
        try:
            train.go()
        except ladle.WorkerError as error:
            print(error)
    """
    assert "if __name__ == '__main__'" in run(tmp_path, program)


def private_megabytes():
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1000


@linux_only
@pytest.mark.parametrize("kind", ["arrays", "paths"])
def test_workers_do_not_copy_the_dataset(kind):
    def largest_worker(samples, steps):
        if kind == "arrays":
            source = ladle.Concat([(np.ones((samples, 1000), np.uint8),)])
        else:
            source = ladle.Concat([[f"{index:01000}" for index in range(samples)]])
        options = {"collate": lambda rows: private_megabytes(), "shuffle": True}
        with Loader(source, 500, workers=4, epoch_length=ladle.Steps(steps), **options) as loader:
            return max(loader)

    assert largest_worker(200_000, 400) - largest_worker(100, 40) < 20


def arenas():
    """The bytes behind each of this process's arenas, by inode."""
    found = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:ladle" in os.readlink(path):
                found[path.stat().st_ino] = path.stat().st_blocks * 512
    return found


@pytest.fixture
def shared_megabytes():
    earlier = arenas()
    return lambda: sum(size for inode, size in arenas().items() if inode not in earlier) / 1e6


@linux_only
@pytest.mark.parametrize("collate", [None, np.stack])
def test_shared_memory_is_reused_and_given_back(collate, shared_megabytes):
    dataset = Calls(4000, lambda index: np.full(50_000, index, np.int32))
    with Loader(dataset, 10, collate=collate, workers=2) as loader:
        for _ in loader:
            assert 0 < shared_megabytes() < 100
        kept = [batch for batch, _ in zip(loader, range(150), strict=False)]
        assert shared_megabytes() > 280
        del kept
        batch = deque(loader, maxlen=1).pop()
        assert shared_megabytes() < 150
    assert shared_megabytes() < 10
    assert (batch == np.arange(3990, 4000)[:, None]).all()


@linux_only
def test_keeping_a_small_column_does_not_keep_the_large_one(shared_megabytes):
    dataset = Calls(2000, lambda index: (np.zeros(200_000, np.uint8), np.full(4, index)))
    with Loader(dataset, 10, workers=2) as loader:
        labels = [label for _, label in loader]
        assert shared_megabytes() < 100
    assert np.concatenate(labels)[:, 0].tolist() == list(range(2000))


BATCHES_OF_4_MB = """
    import numpy as np, ladle
    data = np.arange(40 * 250_000, dtype=np.int32).reshape(40, -1)
    for options in ({}, {"prepare": np.array}, {"collate": np.stack}):
        with ladle.Loader(data, 4, workers=2, **options) as loader:
            assert (np.concatenate(list(loader)) == data).all()
    print("all arrived")
"""


@linux_only
def test_a_tiny_dev_shm(tmp_path):
    mount = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*unshare, mount], capture_output=True, check=False).returncode:
        pytest.skip("this system does not allow a private mount")
    prefix = [*unshare, f'{mount} && "$0" "$1" && ls -A /dev/shm']
    assert run(tmp_path, BATCHES_OF_4_MB, prefix=prefix) == "all arrived"


@pytest.mark.parametrize("limit", [0, 1_000_000, 50_000_000])
def test_when_shared_memory_runs_out(tmp_path, limit):
    refuse = f"\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2)"
    assert run(tmp_path, refuse + BATCHES_OF_4_MB, PYTHONDONTWRITEBYTECODE="1") == "all arrived"


def test_without_memfd_a_temporary_file_serves(tmp_path):
    program = "\n    import os; vars(os).pop('memfd_create', None)" + BATCHES_OF_4_MB
    assert run(tmp_path, program, TMPDIR=str(tmp_path)) == "all arrived"
    assert os.listdir(tmp_path) == ["program.py"]


def test_5000_batches_kept_under_256_open_files(tmp_path):
    program = """
        import resource, numpy as np, ladle
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        row = lambda index: np.full(5000, index)
        with ladle.Loader(range(10_000), 2, prepare=row, workers=2) as loader:
            kept = list(loader)
        print(sum((batch.T == [2 * step, 2 * step + 1]).all() for step, batch in enumerate(kept)))
    """
    assert run(tmp_path, program) == "5000"


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_orphans(tmp_path, how):
    log = Log(tmp_path / "pids")
    program = """
        import os, signal, time, ladle
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stuck(index):
            with open("pids", "a") as file:
                print(os.getpid(), file=file)
            time.sleep(1000)

        list(ladle.Loader(range(100), 4, prepare=stuck, workers=2))
    """
    with subprocess.Popen(
        script(tmp_path, program), cwd=tmp_path, stderr=subprocess.PIPE
    ) as trainer:
        until(log.lines)
        workers = [child.pid for child in psutil.Process(trainer.pid).children()]
        trainer.send_signal(how)
        errors = trainer.stderr.read().decode()
    assert len(workers) == 2
    until(lambda: not any(map(alive, workers)))
    assert errors.count("Traceback") == (how == signal.SIGINT)


def resources():
    """As a set, since what earlier tests have left may go at any time."""
    files = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            files.add((name, os.fstat(int(name)).st_ino))
    return {*threading.enumerate(), *files, *psutil.Process().children()}


@both_pools
def test_breaks_and_dropped_loaders_leave_nothing_behind(pool):
    before = resources()
    loader = Loader(Calls(100, lambda index: np.full(5000, index)), 4, workers=pool(2))
    next(iter(loader))
    running = resources() - before
    for _ in range(100):
        for batch in loader:
            assert batch[:, 0].tolist() == [0, 1, 2, 3]
            break
    assert resources() - before == running != set()
    del loader, batch
    assert not resources() - before


def test_a_long_command_line_path_and_environment(monkeypatch):
    monkeypatch.setattr(sys, "argv", [f"shards/{number:06}-\udcff.tar" for number in range(20_000)])
    monkeypatch.setattr(sys, "path", [*sys.path, *(f"/{'x' * 200}/{n}" for n in range(700))])
    # One is too long by itself, and the others are too long together.
    variables = {"LONG": "é" * 70_000} | {f"PART_{n}": "x" * 100_000 for n in range(70)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    names = list(variables)

    def settings(index):
        return sys.argv, sys.path, {name: os.environ[name] for name in names}

    with Loader(Calls(1, settings), 1, collate=list, workers=1) as loader:
        assert loader.peek() == [settings(0)]
