"""Kills, resizes, breaks and resumes at random, checked batch by batch against an inline run.

    python tests/tools/soak.py --seconds 1800 --seed 0

It fails on the first batch that differs, on an orphan, and if memory or descriptors have grown.
"""

import argparse
import ctypes
import gc
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import ladle

LIBC, M_ARENA_MAX = ctypes.CDLL(None), -8
SAMPLES = 1500
WORKERS = [ladle.Processes(1), ladle.Processes(2), ladle.Threads(3), ladle.Threads(2, prefetch=1)]


def setups(flaky):
    """Return a function for each kind of loader. Their classes are local, and so sent by value."""

    class Rows:
        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            if flaky and int.from_bytes(os.urandom(2)) < 8:
                raise ConnectionResetError("a passing fault")
            if index == 700:
                raise ValueError("a lasting fault")
            return {"x": np.full(4000, index, np.float32), "name": f"row {index}"}

    class Counting:
        next = 0

        def __iter__(self):
            while self.next < SAMPLES:
                self.next += 1
                yield {"x": np.full(50, self.next, np.float32)}

        def state_dict(self):
            return self.next

        def load_state_dict(self, state):
            self.next = state

    def noisy(row, rng):
        return row | {"x": row["x"] + np.float32(rng.random())}

    def striped():
        source = ladle.Jsonl(f"{os.environ['SOAK_FOLDER']}/*.jsonl", shuffle_window="16KiB")
        shard = ladle.Shard(1, 2)
        return {"source": source, "order": ladle.Stripes(4), "shard": shard, "prepare": as_array}

    def as_array(row):
        return {"x": np.array(row["x"], np.float32)}

    rows = {"shuffle": True, "augment": noisy}
    lengths, table = 1 + np.arange(SAMPLES) % 37, np.arange(SAMPLES * 64.0).reshape(-1, 64)
    texts = [np.arange(length) for length in lengths]
    return {
        "shares": lambda: {"source": Rows(), "on_error": "skip", "shard": ladle.Shard(1, 3)} | rows,
        "draws": lambda: (
            rows
            | {"source": Rows(), "on_error": "replace", "draws": ladle.Draws(2)}
            | {"cache": ladle.Cache("8MiB"), "batch_transform": noisy, "last": "pad"}
        ),
        "echo": lambda: (
            rows | {"source": Rows(), "on_error": "skip", "echo": ladle.Echo(2, buffer=256)}
        ),
        "stream": lambda: {"source": ladle.Stream(Counting, shuffle_buffer=64), "augment": noisy},
        "stripes": lambda: striped() | {"augment": noisy},
        "buckets": lambda: {
            "source": texts,
            "order": ladle.Buckets(lengths),
            "collate": ladle.Pad(),
        },
        "mix": lambda: {
            "source": ladle.Mix([table, -table[:200]], [3, 1]),
            "shuffle": True,
            "epoch_length": ladle.Steps(70),
        },
    }


def write_shards(folder):
    for shard in range(50):
        rows = ({"x": [shard, row]} for row in range(20 + shard % 21))
        Path(folder, f"{shard:02}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def build(name, workers):
    return ladle.Loader(batch_size=8, workers=workers, **setups(workers != 0)[name]())


def digest(value):
    if isinstance(value, ladle.Batch):
        value = value.data, value.ids, value.loss_weights, value.draws, value.step, value.epoch
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, (list, tuple)):
        return zlib.crc32(repr(list(map(digest, value))).encode())
    return zlib.crc32(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())


def endless(loader):
    while True:
        yield from loader.batches()


class Pair:
    """A loader that is maltreated, and an inline one that is only steered alike."""

    def __init__(self, name, rng):
        self.name, self.rng = name, rng
        self.reference, self.subject = build(name, 0), None
        self.expected, self.kept, self.steps, self.struck_early = endless(self.reference), [], 0, 0
        self.resume(self.reference.state_dict())

    def run(self, steps):
        for _ in range(steps):
            self.check(digest(batch := next(self.found)))
            if self.steps % 53 == 0:
                self.kept = [(batch, digest(batch)), *self.kept[:7]]
        assert all(digest(batch) == then for batch, then in self.kept), "A kept batch has changed."

    def check(self, found):
        self.steps += 1
        assert found == digest(next(self.expected)), f"Batch {self.steps} of {self.name} differs."

    def resize(self):
        size, factor = self.rng.randint(2, 16), self.rng.choice([1, 1.5, 4])
        shares = self.rng.choice([None, [self.rng.randint(1, 9) for _ in range(3)]])
        for loader in (self.subject, self.reference):
            if self.name == "shares":
                loader.shares = shares
            if self.name == "echo":
                loader.echo_factor, size = factor, min(size, 8)
            if self.name != "buckets":
                loader.batch_size = size

    def leave_the_loop(self):
        self.found, self.expected = endless(self.subject), endless(self.reference)
        self.run(1)

    def resume(self, state=None):
        state = json.loads(json.dumps(state or self.subject.state_dict()))
        if self.subject is not None and self.rng.random() < 0.5:
            self.subject.close()  # or else it is just dropped
        self.subject = build(self.name, self.rng.choice(WORKERS))
        self.subject.load_state_dict(state)
        self.found = endless(self.subject)
        self.run(1)

    def kill_a_worker(self):
        pool = self.subject._fetcher._engine.pool
        workers = [worker for worker in pool._workers if hasattr(worker, "process")]
        # Three deaths in a row on one start, or on one task, are rightly an error.
        if workers and self.struck_early < 2:
            self.struck_early += 1
            with suppress(ProcessLookupError):
                os.kill(workers[self.steps % len(workers)].process.pid, signal.SIGKILL)
            return True
        if all(worker.ready for worker in workers):
            self.run(200)
            self.struck_early *= not all(worker.ready for worker in pool._workers)
        return False

    def kill_the_trainer(self):
        """Go on in another process, kill that, and resume from the last state that it saved."""
        command = [sys.executable, __file__, "--train", self.name]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(command, text=True, stderr=subprocess.DEVNULL, **pipes) as trainer:
            print(json.dumps(self.subject.state_dict()), file=trainer.stdin, flush=True)
            for _ in range(self.rng.randint(1, 60)):
                found, state = json.loads(trainer.stdout.readline())
                self.check(found)
            workers = psutil.Process(trainer.pid).children()
            trainer.send_signal(self.rng.choice([signal.SIGKILL, signal.SIGINT]))
            trainer.stdout.read()  # Its workers hold this pipe too.
        assert workers and not any(map(outlives, workers)), "A worker has outlived its trainer."
        self.resume(state)


def outlives(process):
    with suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            time.sleep(0.01)
        return True
    return False


def train(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = build(name, ladle.Processes(2))
    loader.load_state_dict(json.loads(input()))
    for batch in endless(loader):
        print(json.dumps([digest(batch), loader.state_dict()]), flush=True)


def held(pairs):
    """Return the descriptors, threads, children and megabytes of this process, with no workers."""
    for pair in pairs:
        pair.subject.close()
        pair.kept.clear()
    gc.collect()
    getattr(LIBC, "malloc_trim", int)(0)
    process = psutil.Process()
    counts = process.num_fds(), threading.active_count(), len(process.children())
    return counts, process.memory_info().rss / 1e6


EVENTS = {
    Pair.resize: 8,
    Pair.leave_the_loop: 3,
    Pair.kill_a_worker: 4,
    Pair.resume: 1,
    Pair.kill_the_trainer: 0.5,
}


def soak(seed, rounds, events):
    """Run each of `rounds` with `events` on every kind of loader, and return what was done."""
    rng, done, readings = random.Random(seed), Counter(), []
    pairs = [Pair(name, rng) for name in setups(False)]
    for _ in rounds:
        for pair in pairs:
            # Each kind of event comes to one loader at least.
            sure = list(EVENTS)[pairs.index(pair) :][:1]
            for event in sure + rng.choices(list(EVENTS), list(EVENTS.values()), k=events):
                pair.run(rng.randint(1, 40))
                done[event.__name__] += event(pair) is not False
            pair.run(1)
        readings.append(held(pairs))
        print(f"{sum(pair.steps for pair in pairs)} batches, {readings[-1]}", flush=True)
    counts, memory = zip(*readings, strict=True)
    assert len(set(counts)) == 1, f"Descriptors, threads or children are not flat: {counts}"
    half = (len(memory) + 1) // 2
    assert max(memory[half:], default=0) < max(memory[:half]) + 32, f"Memory has grown: {memory}"
    return done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1800)
    parser.add_argument("--rounds", type=int, help="run this many rounds, whatever the time")
    parser.add_argument("--events", type=int, default=40, help="for each loader, in each round")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(A new worker takes over|The loader goes on)")
    if args.train:
        return train(args.train)
    # glibc keeps free memory in an arena for each thread, in amounts that would hide a leak.
    getattr(LIBC, "mallopt", max)(M_ARENA_MAX, 1)
    end = time.monotonic() + args.seconds
    rounds = range(args.rounds) if args.rounds else iter(lambda: time.monotonic() < end, False)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(SOAK_FOLDER=folder, LADLE_CACHE_DIR=folder)
        write_shards(folder)
        print("Passed:", json.dumps(soak(args.seed, rounds, args.events)))


if __name__ == "__main__":
    main()
