import os
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
from support import (
    GOLDEN,
    BulkCalls,
    Calls,
    Log,
    assert_same,
    every_worker,
    flat,
    run,
    script,
    ship_by_value,
    until,
)

from ladle import Cache, Loader

ship_by_value(__name__)


def image(index):
    return np.full((28, 28), index % 251, np.uint8), index


def assert_right(loader):
    for batch in loader.batches():
        assert batch.data[1].tolist() == batch.ids.tolist()
        assert (batch.data[0] == (batch.ids % 251)[:, None, None]).all()


@pytest.mark.parametrize("on_disk", [False, True])
def test_30_percent_of_the_data_serves_29_percent_of_the_reads(on_disk, tmp_path):
    budget = int(0.3 * 10_000 * (28 * 28 + 8))
    loader = Loader(
        Calls(10_000, image), 100, shuffle=True, cache=Cache(budget, tmp_path if on_disk else None)
    )
    assert_right(loader)
    assert loader.stats.cache_hits == 0
    for passes in (1, 2):
        assert_right(loader)
        assert 0.29 <= loader.stats.cache_hits / 10_000 / passes <= 0.3
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= budget


@every_worker
@pytest.mark.parametrize("dataset", [Calls, BulkCalls])
def test_one_copy_serves_all_workers(workers, dataset, tmp_path):
    log = Log(tmp_path / "reads")
    source = dataset(300, lambda index: image(log(index)))
    with Loader(source, 10, shuffle=True, cache=Cache("1MB"), workers=workers) as loader:
        assert_right(loader)
        loader.close()
        before = len(log.lines())
        assert_right(loader), assert_right(loader)
    # The one more read is the check for frozen randomness.
    assert len(log.lines()) - before <= 1 and loader.stats.cache_hits >= 600


@every_worker
def test_samples_come_back_as_they_were_prepared(workers):
    import torch

    class Local:
        def __init__(self, index):
            self.tensor = torch.full((index % 3, 2), index)

    def prepare(index):
        return {"local": Local(index), "text": "é" * 30 * index, "flipped": np.arange(index)[::-1]}

    def collate(rows):
        assert all(type(row["local"]) is Local for row in rows)
        return [(row["local"].tensor.numpy(), row["text"], row["flipped"]) for row in rows]

    with Loader(
        range(20), 4, prepare=prepare, collate=collate, cache=Cache("1MB"), workers=workers
    ) as loader:
        first = list(loader)
        loader.close()
        assert_same(list(loader), first)
        assert loader.stats.cache_hits >= 20


PROGRAM = """
    import sys, numpy as np, ladle, helper
    SCALE = 2

    class Rows:
        def __init__(self, folder, offset):
            self.folder, self.offset, self.names = folder, offset, {"a", "b", "c"}
        def __len__(self):
            return 4
        def __getitem__(self, index):
            with open(f"{self.folder}/{index}.txt") as file:
                return int(file.read()) + self.offset

    def make(shift):
        return lambda row: helper.adjust(row * SCALE + shift)

    source = Rows("data", 0), np.load("map.npy", mmap_mode="r"), np.array([0, 0, 0, 0])
    prepare = make(0)
    cache = ladle.Cache("1MB", "data/cache")
    total = lambda row: prepare(sum(row))
    loader = ladle.Loader(source, 4, prepare=total, cache=cache, workers=int(sys.argv[1]))
    print(loader.peek().tolist(), loader.stats.cache_hits > 0)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(4):
        (tmp_path / "data" / f"{index}.txt").write_text(str(index))
    (tmp_path / "helper.py").write_text("def adjust(value): return value\n")
    np.save(tmp_path / "map.npy", np.zeros(4, int))
    assert run(tmp_path, PROGRAM, 0) == "[0, 2, 4, 6] False"
    return tmp_path


def test_a_disk_cache_outlives_its_process(project):
    assert run(project, "\n    # moved down a line" + PROGRAM, 0) == "[0, 2, 4, 6] True"
    assert run(project, PROGRAM, 2) == "[0, 2, 4, 6] True"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE = 2", "SCALE = 3", [0, 3, 6, 9]),
        ("make(0)", "make(1)", [1, 3, 5, 7]),
        ("row * SCALE", "row + SCALE", [2, 3, 4, 5]),
        ('"data", 0', '"data", 1', [2, 4, 6, 8]),
        (") + self.offset", ") * self.offset", [0, 0, 0, 0]),
        ("[0, 0, 0, 0]", "[0, 0, 1, 0]", [0, 2, 6, 6]),
    ],
)
def test_changed_code_or_values_are_never_served_stale(project, old, new, expected):
    assert run(project, PROGRAM.replace(old, new), 0) == f"{expected} False"


def test_changed_files_are_never_served_stale(project):
    (project / "data" / "1.txt").write_text("5")
    assert run(project, PROGRAM, 0) == "[0, 10, 4, 6] False"
    np.save(project / "map.npy", np.ones(4, int))
    assert run(project, PROGRAM, 0) == "[2, 12, 6, 8] False"
    (project / "helper.py").write_text("def adjust(value): return -value\n")
    assert run(project, PROGRAM, 0) == "[-2, -12, -6, -8] False"


def test_a_dataset_may_say_what_it_depends_on(tmp_path):
    class Remote(Calls):
        def __init__(self, version):
            super().__init__(4)
            self.version, self.lock, self.session = version, threading.Lock(), os.urandom(8)

        def cache_key(self):
            return self.version

    def hits(version):
        loader = Loader(Remote(version), 4, cache=Cache("1MB", tmp_path))
        assert flat(loader) == [0, 1, 2, 3]
        return loader.stats.cache_hits

    assert [hits(1), hits(1), hits(2), hits(1)] == [0, 4, 0, 4]


WRITER = """
    import sys, numpy as np, ladle
    row = lambda index: np.full(20_000, index)
    shard = ladle.Shard(int(sys.argv[1]), int(sys.argv[2]))
    cache = ladle.Cache("1GB", sys.argv[3])
    loader = ladle.Loader(range(1200), 10, prepare=row, shuffle=True, cache=cache, shard=shard)
    for batch in loader.batches():
        assert (batch.data == batch.ids[:, None]).all()
    print(loader.stats.cache_hits)
"""


def test_ranks_share_a_disk_cache(tmp_path):
    command = script(tmp_path, WRITER)
    ranks = [subprocess.Popen([*command, str(rank), "3", tmp_path / "c"]) for rank in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert run(tmp_path, WRITER, 0, 1, tmp_path / "c") == "1200"


def test_kills_in_mid_write(tmp_path):
    folder, command = tmp_path / "c", script(tmp_path, WRITER)
    for megabytes in (0, 5, 20, 40):
        with subprocess.Popen([*command, "0", "1", folder]) as writer:
            until(
                lambda least=megabytes * 1e6: any(
                    f.stat().st_size >= least for f in folder.glob("*")
                )
            )
            writer.send_signal(signal.SIGKILL)
    assert int(run(tmp_path, WRITER, 0, 1, folder)) >= 200
    assert run(tmp_path, WRITER, 0, 1, folder) == "1200"


def test_any_damage_is_only_a_miss(tmp_path):
    def loader():
        return Loader(Calls(40, image), 10, cache=Cache("1MB", tmp_path))

    assert_right(loader())
    (file,) = tmp_path.iterdir()
    whole, rng = file.read_bytes(), np.random.default_rng(0)
    for place in [*range(0, 330, 3), *rng.integers(len(whole), size=40)]:
        flipped = whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :]
        for damaged in (whole[:place], flipped):
            file.write_bytes(damaged)
            assert_right(loader())


def test_a_full_disk(tmp_path):
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**7, -1))"
    warned = "\n    import warnings; warnings.showwarning = lambda text, *_: print(text)"
    printed = run(tmp_path, limit + warned + WRITER, 0, 1, tmp_path / "c").splitlines()
    assert len(printed) == 2 and printed[0].startswith("The cache cannot grow")
    assert run(tmp_path, WRITER, 0, 1, tmp_path / "c") == "62"


def test_a_sample_that_cannot_be_pickled_is_still_delivered():
    loader = Loader(Calls(4, lambda index: threading.Lock()), 2, collate=len, cache=Cache("1MB"))
    with pytest.warns(UserWarning, match="Sample 0 cannot be pickled"):
        assert list(loader) == [2, 2]


def golden_sample(index):
    return {"image": np.full((2, 3), index, np.float32), "name": "n" * 100 * index, "id": index}


def golden_loader(folder):
    source = [golden_sample(index) for index in range(6)], np.arange(6, dtype=np.int64)
    return Loader(source, 2, collate=list, cache=Cache("1MB", folder))


def test_version_1_opens(tmp_path):
    """The name of the golden file pins the digest, and its contents pin the layout."""
    (golden,) = GOLDEN.glob("ladle-1-*.cache")
    shutil.copy(golden, tmp_path)
    for hits in (4, 6):
        loader = golden_loader(tmp_path)
        assert_same(flat(loader), [(golden_sample(index), np.int64(index)) for index in range(6)])
        assert loader.stats.cache_hits == hits


def test_bad_cache(tmp_path):
    (tmp_path / "file").touch()
    for message, build in {
        "is 0": lambda: Cache(0),
        "is 'big'": lambda: Cache("big"),
        "is a file": lambda: Cache(10, tmp_path / "file"),
        "cache is '8GiB'": lambda: Loader(range(4), 2, cache="8GiB"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            build()


@every_worker
@pytest.mark.parametrize("budget", [10, 700])
def test_a_budget_too_small_for_one_sample_warns_once(workers, budget):
    with (
        Loader(Calls(8, image), 2, cache=Cache(budget), workers=workers) as loader,
        pytest.warns(UserWarning, match=f"{budget} bytes.*in bytes, not in samples") as warned,
    ):
        assert_right(loader)
        assert_right(loader)
    assert len(warned) == 1 and loader.stats.cache_hits == 0


def test_a_budget_that_holds_one_sample_gives_no_warning():
    loader = Loader(Calls(8, image), 2, cache=Cache(1500))
    assert_right(loader)
    assert_right(loader)
    assert loader.stats.cache_hits == 1
