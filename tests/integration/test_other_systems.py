"""Under spawn, and without the calls and modules that macOS and Windows lack. Run on Linux."""

import os
import sys

import pytest
from support import TESTS, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="takes away from Linux")


def run_as_on(system, folder, code):
    path = [TESTS / "integration/other_systems", TESTS, os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(map(str, filter(None, path)))
    return run(folder, code, OTHER_SYSTEM=system, PYTHONPATH=path)


def test_every_source_inline_and_on_threads_without_posix(tmp_path):
    program = """
        import ladle, pytest
        from ladle import *
        from laws.kit import SOURCES, augment

        for name, make in SOURCES.items():
            for workers in () if name == "tensors" else (0, Threads(2)):
                with Loader(make(20), 3, augment=augment, workers=workers) as loader:
                    assert sorted(one for data in loader for one in data["id"]) == list(range(20))
                    loader.load_state_dict(loader.state_dict())

        Ledger(3).save("ledger.npz")
        assert Ledger.load("ledger.npz").times_seen.tolist() == [0, 0, 0]
        with pytest.raises(WorkerError, match="Use Threads"):
            Loader(range(4), 2, workers=1).peek()
        with pytest.raises(ValueError, match="needs Linux or macOS"):
            Cache("1MB")
        print("ok")
    """
    assert run_as_on("win32", tmp_path, program) == "ok"


def test_processes_and_caches_without_linux(tmp_path):
    program = """
        import numpy as np, ladle
        from ladle.fetch.transport import arena
        from laws.rows import arrays

        np.save("x.npy", arrays(40)["x"])
        source = np.load("x.npy", mmap_mode="r"), arrays(40)["x"]
        look = lambda row: (*row, hasattr(arena.os, "memfd_create"))
        for cache in (ladle.Cache("9MB"), ladle.Cache("9MB", "cache")):
            with ladle.Loader(source, 8, prepare=look, cache=cache, workers=2) as loader:
                for batch in [*loader.batches(), *loader.batches()]:
                    *columns, on_linux = batch.data
                    assert (np.array(columns) == batch.ids[:, None]).all() and not on_linux.any()
                print(loader.stats.cache_hits > 0)
    """
    assert run_as_on("darwin", tmp_path, program).split() == ["True", "True"]


def test_the_drop_in_loader_under_spawn(tmp_path):
    program = """
        import multiprocessing, torch
        from ladle.torch import DataLoader

        if __name__ == "__main__":
            x = torch.rand(12, 5000)
            loader = DataLoader(x, 2, num_workers=1, persistent_workers=True)
            for size in (5, 3):
                batches = []
                for batch in loader:
                    batches.append(batch)
                    loader.batch_size = size
                assert torch.equal(torch.cat(batches), x)
                print(*map(len, batches))
            print(multiprocessing.get_start_method())
    """
    printed = run_as_on("darwin", tmp_path, program)
    assert printed.splitlines() == ["2 5 5", "5 3 3 1", "spawn"]
