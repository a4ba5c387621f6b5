"""Read-ahead, hooks and randomness, on threads and on processes."""

import os
import random
import signal
import threading
import warnings

import numpy as np
import pytest
from support import (
    BulkCalls,
    Calls,
    Log,
    both_pools,
    every_worker,
    flat,
    ids_of,
    ship_by_value,
    until,
)

import ladle
from ladle import Loader

ship_by_value(__name__)


@both_pools
def test_workers_stay_alive_and_read_across_the_end_of_an_epoch(pool, tmp_path):
    log = Log(tmp_path / "reads")
    dataset = Calls(12, lambda index: (log(index), threading.get_native_id()))
    with Loader(dataset, 4, workers=pool(2)) as loader:
        workers = set(flat(worker for _, worker in loader))
        until(lambda: len(log.lines()) >= 12 + 4)
        for _ in range(5):
            workers.update(flat(worker for _, worker in loader))
    assert len(workers) <= 2 and threading.get_native_id() not in workers


@both_pools
@pytest.mark.parametrize("rows", [0, 7, 50])
def test_read_ahead_is_bounded_in_bytes(pool, rows, tmp_path):
    log = Log(tmp_path / "reads")
    dataset = Calls(1000, lambda index: np.full(100_000, log(index), np.int32))
    with Loader(dataset, 2, workers=pool(2, prefetch=rows * 400_000)) as loader:
        for step, _ in zip(range(1, 40), loader, strict=False):
            until(lambda step=step: len(log.lines()) >= 2 * step + rows // 2)
            assert len(log.lines()) <= 2 * step + rows


@both_pools
def test_samples_that_grow_do_not_burst_the_bound(pool, tmp_path):
    log = Log(tmp_path / "reads")
    dataset = Calls(5000, lambda index: bytes(10 if log(index) < 40 else 1_000_000))
    with Loader(dataset, 4, collate=len, workers=pool(2, prefetch="8MB")) as loader:
        for step, _ in zip(range(1, 60), loader, strict=False):
            # Beyond the bound of 8 large samples, each worker may finish two tasks of a batch.
            assert len(log.lines()) <= max(40, 4 * step) + 8 + 2 * 2 * 4 + 4


@both_pools
def test_batch_callbacks_run_ahead_in_the_workers(pool, tmp_path):
    log = Log(tmp_path / "assemblies")

    def collate(rows):
        log(rows[0])
        return rows, threading.get_native_id()

    with Loader(Calls(100), 2, collate=collate, workers=pool(2)) as loader:
        loop = iter(loader)
        assert next(loop)[1] != threading.get_native_id()
        until(lambda: {2, 4} <= set(log.numbers()))
        loader.batch_size = 3
        assert next(loop)[0] == [2, 3, 4]


class Table:
    """Reads an HDF5 file through a handle of each worker's own."""

    def __init__(self, path, log):
        self.path, self.log = path, log

    def open_worker(self, worker):
        import h5py

        self.worker, self.file = worker, h5py.File(self.path)
        self.log(f"open {worker}")

    def close_worker(self):
        self.file.close()
        self.log(f"close {self.worker}")

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.file["rows"][index]


@pytest.mark.parametrize("workers", [0, ladle.Threads(4), ladle.Processes(4)], ids=repr)
def test_open_and_close_hooks(workers, tmp_path):
    import h5py

    rows = np.random.default_rng(0).random((200, 50))
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file.create_dataset("rows", data=rows, chunks=(7, 50), compression="gzip")
    table = Table(tmp_path / "rows.h5", Log(tmp_path / "hooks"))
    (part,) = ladle.split(ladle.Concat([{"rows": table}]), [1.0])
    count = 4 if workers else 1
    with Loader(part, 8, shuffle=True, workers=workers) as loader:
        for batch in [*loader.batches(), *loader.batches()]:
            assert (batch.data["rows"] == rows[part.ids[batch.ids]]).all()
        until(lambda: len(table.log.lines()) == count)
    expected = [f"{hook} {worker}" for hook in ("close", "open") for worker in range(count)]
    assert sorted(table.log.lines()) == expected
    assert not hasattr(table, "file")


class StoppedWhileOpening(Table):
    def open_worker(self, worker):
        self.log("open")
        os.kill(os.getpid(), signal.SIGTERM)

    def close_worker(self):
        self.log("close")


def test_a_worker_that_is_stopped_while_it_opens_still_closes(tmp_path):
    table = StoppedWhileOpening(None, Log(tmp_path / "hooks"))
    with (
        warnings.catch_warnings(action="ignore"),
        Loader(table, 8, workers=ladle.Processes(1)) as loader,
        pytest.raises(ladle.WorkerError),
    ):
        next(iter(loader))
    assert table.log.lines() == ["open", "close"] * 3


def global_draws(index):
    import torch

    return (
        np.random.random(),
        np.random.normal(),
        random.random(),
        random.gauss(),
        torch.rand(1).item(),
    )


def test_global_generators_differ_by_position_and_not_by_process():
    def two_epochs(dataset, workers):
        with Loader(dataset, 8, workers=workers) as loader:
            return np.hstack([np.stack(batch) for _ in range(2) for batch in loader])

    draws = two_epochs(Calls(64, global_draws), 2)
    assert len(np.unique(draws)) == 5 * 128
    assert (two_epochs(Calls(64, global_draws), 1) == draws).all()
    assert (two_epochs(BulkCalls(64, global_draws), 2) == draws).all()


@pytest.mark.parametrize("draw", [lambda: random.random(), lambda: np.random.normal()])
def test_a_late_and_rare_global_draw_is_seeded_too(draw):
    def values(workers, rare):
        dataset = Calls(2000, lambda index: draw() if index in rare else 0.0)
        with Loader(dataset, 50, workers=workers) as loader:
            return np.concatenate(list(loader))[[1500, 1900]].tolist()

    assert values(1, (1500, 1900)) == values(2, (1500, 1900)) == values(2, range(2000))


def test_global_generators_differ_by_rank_and_seed_in_callbacks_too():
    def draws(rank=0, seed=0, workers=1):
        with Loader(
            BulkCalls(16),
            2,
            prepare=lambda index: np.random.random(),
            collate=lambda rows: [*rows, random.random()],
            shard=ladle.Shard(rank, 2),
            seed=seed,
            workers=workers,
        ) as loader:
            return flat(loader)

    first = draws()
    assert draws(workers=3) == first
    assert len({*first, *draws(rank=1), *draws(seed=1)}) == 3 * 12


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_the_callers_generators_are_left_alone(workers):
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert (
        len(
            list(
                Loader(
                    Calls(9),
                    2,
                    shuffle=True,
                    augment=lambda row, rng: rng.random(),
                    workers=workers,
                )
            )
        )
        == 5
    )
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_augment_draws_differ_by_sample_epoch_and_seed():
    draws = []
    for seed in range(2):
        loader = Loader(range(50), 50, seed=seed, augment=lambda _, rng: rng.random(5, np.float32))
        draws += [*loader, *loader]
    assert len(np.unique(draws)) == 1000


@every_worker
def test_a_closed_loader_goes_on_from_its_place(workers):
    with Loader(Calls(6), 2, on_break="continue", workers=workers) as loader:
        assert ids_of(loader, 1) == [[0, 1]]
        loader.close()
        assert ids_of(loader) == [[2, 3], [4, 5]]


@both_pools
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_its_own_workers(pool):
    dataset = Calls(40, lambda index: np.full(10_000, index))
    with Loader(dataset, 4, on_break="continue", workers=pool(1)) as loader:
        kept = next(iter(loader))
        if (child := os.fork()) == 0:
            try:
                del kept
                with loader:
                    os._exit(flat(batch[:, 0] for batch in loader) != list(range(4, 40)))
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert flat(batch[:, -1] for batch in [kept, *loader]) == list(range(40))


@pytest.mark.filterwarnings("ignore:.*(A new worker takes over|The loader goes on)")
def test_threads_within_a_process_read_side_by_side_and_blame_the_right_samples():
    class Meeting(Calls):
        def open_worker(self, worker):
            self.barrier = threading.Barrier(4)

        def __getitem__(self, index):
            if index < 4:
                self.barrier.wait()
            if index == 50:
                os._exit(1)
            return index, 1 / (index - 30), len(getattr(os, "sched_getaffinity", str)(0))

    workers = ladle.Processes(1, threads=4, prefetch=1)
    with Loader(Meeting(60), 4, workers=workers, on_error="skip") as loader:
        ids, _, cores = map(flat, zip(*loader, strict=True))
        assert "Processes(1, threads=4, prefetch=1)" in repr(loader)
    assert ids == [index for index in range(60) if index not in (30, 50)] and set(cores) == {1}


def test_threads_within_a_process_give_way_to_global_generators():
    def epoch(threads):
        dataset = Calls(40, lambda index: random.random())
        with Loader(dataset, 8, workers=ladle.Processes(1, threads=threads)) as loader:
            return flat(loader)

    with pytest.warns(UserWarning, match="reads on one thread"):
        assert epoch(4) == epoch(1)
