"""The manual's faults that no other file tests: retries, Ctrl-C, damage, a soak."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import TESTS, BulkCalls, Calls, Log, every_worker, flat, ids_of, script, until

import ladle
from ladle import Loader, SampleError, StateError
from ladle.sources.reader import reader_of


def fails_at_first(log, times, error=lambda: OSError(errno.ESTALE, "Stale file handle")):
    """Samples 3 and 12 draw from a global generator, and raise the first `times` times."""

    def read(index):
        drawn = random.random()
        if index in (3, 12) and log.numbers().count(log(index)) < times:
            raise error()
        return index, drawn

    return read


@every_worker
@pytest.mark.parametrize("where", ["source", "bulk", "prepare", "stream", "draws"])
def test_passing_io_errors_are_retried(workers, where, tmp_path):
    read = fails_at_first(Log(tmp_path / "tries"), 2)
    options = {
        "source": {"source": Calls(20, read)},
        "bulk": {"source": BulkCalls(20, read)},
        "prepare": {"source": range(20), "prepare": read, "on_error": "skip"},
        "stream": {"source": ladle.Stream(lambda: iter(range(20))), "prepare": read},
        "draws": {
            "source": [(i,) for i in range(20)],
            "draws": ladle.Draws(9, source=Calls(20, read)),
        },
    }[where]
    with Loader(batch_size=5, workers=workers, **options) as loader:
        assert flat(batch.data[0] for batch in loader.batches()) == list(range(20))
        assert not loader.stats.skipped
    assert len((tmp_path / "tries").read_text().split()) >= 6


def test_a_retry_repeats_the_global_draws(tmp_path):
    def epoch(times):
        read = fails_at_first(Log(tmp_path / "tries"), times)
        with Loader(Calls(20, read), 5, workers=1) as loader:
            return flat(drawn for _, drawn in loader)

    assert epoch(2) == epoch(0)


def test_a_reader_by_column_is_retried(tmp_path, monkeypatch):
    np.save(tmp_path / "rows.npy", np.arange(20))
    source, pauses, errors = ladle.Npy(tmp_path / "rows.npy"), [], [TimeoutError()] * 3
    gather = reader_of(source).gatherer()

    def flaky(ids):
        if errors:
            raise errors.pop()
        return gather(ids)

    monkeypatch.setattr(reader_of(source), "gatherer", lambda: flaky)
    monkeypatch.setattr("ladle._retries.pause", pauses.append)
    assert flat(Loader(source, 5)) == list(range(20)) and pauses == [0.02, 0.08]


@pytest.mark.parametrize(
    ("error", "retries", "pauses"),
    [
        (ConnectionResetError, 3, [0.02, 0.08, 0.32]),
        (OSError, 8, [0.02, 0.08, 0.32, 1.28, 5.12, 20.48, 30, 30]),
        (OSError, 0, []),
        (FileNotFoundError, 3, []),
        (ValueError, 3, []),
    ],
)
def test_the_pauses_grow_and_end(error, retries, pauses, tmp_path, monkeypatch):
    log, paused = Log(tmp_path / "tries"), []
    monkeypatch.setattr("ladle._retries.pause", paused.append)
    with pytest.raises(SampleError, match="Sample 3 failed") as caught:
        Loader(Calls(20, fails_at_first(log, 99, error)), 20, retries=retries).peek()
    assert type(caught.value.__cause__) is error
    assert paused == pauses and log.numbers().count(3) == 1 + len(pauses)


def test_a_worker_killed_while_it_starts_is_replaced(tmp_path):
    log = Log(tmp_path / "starts")

    class Unlucky(Calls):
        def open_worker(self, worker):
            if len(log.lines()) < 2:
                os.kill(log(os.getpid()), signal.SIGKILL)

    with Loader(Unlucky(8), 4, workers=1) as loader:
        assert flat(loader) == list(range(8)) and len(log.lines()) == 2


STUCK = """
    import os, signal, time, numpy as np, ladle, ladle.fetch.workers.pool
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Whoever waits as patiently as at an ordinary close will outlast the test.
    ladle.fetch.workers.pool.CLOSING_SECONDS = 10_000

    def stuck(index):
        if index == 5:
            if os.environ.get("LADLE_WORKER"):
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            open("stuck", "w").close()
            while True:
                time.sleep(0.1)
        return np.full(100_000, index)

    loader = ladle.Loader(range(100), 4, prepare=stuck, workers={workers})
    {block}:
        list(loader)
"""


@pytest.mark.parametrize("block", ["with loader", "if True"])
@pytest.mark.parametrize("workers", ["0", "ladle.Threads(2)", "2"])
def test_ctrl_c_does_not_wait_for_a_stuck_sample(tmp_path, workers, block):
    command = script(tmp_path, STUCK.format(workers=workers, block=block))
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as trainer:
        until((tmp_path / "stuck").exists)
        process = psutil.Process(trainer.pid)
        children = process.children()
        mapped = [one.path for one in process.memory_maps()]
        trainer.send_signal(signal.SIGINT)
        errors = trainer.stderr.read()
    assert "KeyboardInterrupt" in errors and errors.count("Traceback") == 1
    assert ("Ladle was reading sample 5." in errors) == (workers == "0")
    assert not any(child.is_running() for child in children)
    assert not any(Path(path).exists() for path in mapped if path.startswith("/dev/shm"))


@pytest.mark.parametrize(
    "options", [{}, {"echo": ladle.Echo(2, buffer=64)}, {"order": ladle.Runs()}]
)
def test_no_damage_to_a_state_file_goes_unnoticed(options):
    def make():
        return Loader(np.arange(200), 12, **options or {"shuffle": True})

    loader = make()
    list(loader)
    next(loop := loader.batches())
    text, rest = json.dumps(loader.state_dict()), [batch.ids.tolist() for batch in loop]
    refused = 0
    for at, letter in enumerate(text):
        try:
            state = json.loads(text[:at] + chr(ord(letter) ^ 1) + text[at + 1 :])
            (resumed := make()).load_state_dict(state)
        except (json.JSONDecodeError, StateError) as error:
            refused += isinstance(error, StateError)
        else:
            assert (resumed.epoch, ids_of(resumed)) == (1, rest), state
    assert refused > 100


def test_a_deliberate_edit_can_waive_the_checksum():
    state = Loader(range(99), 4).state_dict()
    state["size"]["value"], loader = 5, Loader(range(99), 4)
    with pytest.raises(StateError, match=r"checksum.* state\['checksum'\] = None"):
        loader.load_state_dict(state)
    loader.load_state_dict(state | {"checksum": None})
    assert loader.batch_size == 5


def test_a_short_soak():
    soak = [sys.executable, TESTS / "tools/soak.py", "--rounds=2", "--events=3"]
    done = subprocess.run([*soak, "--seed=1"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    events = json.loads(done.stdout.split("Passed:")[1])
    assert len(events) == 5 and all(events.values())


def test_a_state_goes_from_each_kind_of_worker_to_the_next():
    def make(workers):
        return Loader(
            Calls(60), 4, shuffle=True, augment=lambda i, rng: i + rng.random(), workers=workers
        )

    state, values = make(0).state_dict(), []
    for workers in (2, ladle.Threads(3), 0, ladle.Processes(1, threads=2), "auto"):
        with make(workers) as loader:
            loader.load_state_dict(json.loads(json.dumps(state)))
            values += flat(islice(loader, 3))
            state = loader.state_dict()
    assert values == flat(make(0))
