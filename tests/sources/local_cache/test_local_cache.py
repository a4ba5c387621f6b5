"""The local cache within one process: what it serves, what it keeps, and what it evicts."""

import os
import pickle
import random
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from support import GOLDEN, until
from support.cached_ranges import BLOCK, DATA, budget_for, cached, check, disk_use, entries
from support.range_server import range_server

import ladle
from ladle.fetch.cache.key import content_key
from ladle.sources import traffic
from ladle.sources.io.files import File, identities
from ladle.sources.io.paths import find
from ladle.sources.local_cache import folder as folder_module
from ladle.sources.local_cache import ranges, through
from ladle.sources.remote.file_system import Remote


@pytest.fixture
def web():
    with range_server() as server:
        server.files["/a"], server.a = DATA, f"{server.url}/a"
        yield server


@pytest.fixture
def in_memory(tmp_path):
    """The URL of a file that is quick to fetch from."""
    url = f"memory://{tmp_path.name}/a"
    fsspec.filesystem("memory").pipe(url, DATA)
    yield url
    fsspec.filesystem("memory").rm(url)


def misses(file, numbers, block=BLOCK):
    meter = traffic.Meter()
    traffic.metered(meter, check)(file, numbers, block)
    return meter.nbytes // block


def test_the_argument_is_checked_and_local_files_are_left_alone(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    files = find(tmp_path / "a")
    with pytest.raises(TypeError, match=r"local_cache is a str\. Give a Cache"):
        through(files, "500GB")
    with pytest.raises(ValueError, match=r"Cache\(5\), which has no path"):
        through(files, ladle.Cache(5))
    (file,) = through(files, ladle.Cache("1GB", path=tmp_path / "cache"))
    assert file.read() == b"abc" and not (tmp_path / "cache").exists()


def test_a_range_is_fetched_once_for_all_runs_and_copies(web, tmp_path):
    file = cached(web.a, tmp_path)
    for one in (file, file, cached(web.a, tmp_path), pickle.loads(pickle.dumps(file))):
        check(one, [3, 0, 63])
    assert len(web.ranges) == 3
    assert identities([file]) == identities(find(web.a))
    check(file.uncached(), [3, 4])
    assert len(web.ranges) == 5 and len(entries(tmp_path)) == 3


def test_a_file_that_has_changed_is_fetched_again(web, tmp_path):
    old = cached(web.a, tmp_path)
    check(old, [0])
    web.files["/a"] = bytes(len(DATA))
    with pytest.raises(ladle.FormatError, match="has changed"):
        old.read(BLOCK, BLOCK)
    new = cached(web.a, tmp_path)
    assert new.read(0, BLOCK) == new.read(BLOCK, BLOCK) == bytes(BLOCK)


def test_a_file_without_a_version_is_kept_only_for_its_own_reader(web, tmp_path):
    web.versions = False
    file = cached(web.a, tmp_path)
    check(file, [0, 0])
    check(pickle.loads(pickle.dumps(file)), [0])
    assert len(web.ranges) == 1
    web.files["/a"] = bytes(len(DATA))
    assert cached(web.a, tmp_path).read(0, BLOCK) == bytes(BLOCK)


def test_a_member_of_a_replaced_archive_is_fetched_again(tmp_path):
    for text in (b"old", b"new"):
        (tmp_path / "a").write_bytes(text)
        os.utime(tmp_path / "a", (10**9, 10**9))
        with tarfile.open(tmp_path / "all.tar", "w") as archive:
            archive.add(tmp_path / "a", "a")
        assert cached(f"tar://a::{tmp_path}/all.tar", tmp_path / "cache").read() == text


def test_no_secret_is_stored_and_a_new_signature_finds_the_blocks(web, tmp_path):
    for secret in ("hush" * 2, "quiet" * 2):
        check(cached(f"{web.a}?sig={secret}".replace("//", f"//me:{secret}@"), tmp_path), [1])
    assert len(web.ranges) == 1
    for path in tmp_path.rglob("*"):
        assert "hush" not in path.name
        if path.is_file():
            assert b"hush" not in path.read_bytes() and path.stat().st_mode & 0o077 == 0


def test_a_damaged_entry_is_fetched_again_and_mended(web, tmp_path):
    file = cached(web.a, tmp_path)
    check(file, [1])
    other = entries(tmp_path)[0].read_bytes()
    shutil.rmtree(tmp_path / "ladle-blocks-1")
    check(file, [0])
    (path,) = entries(tmp_path)
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 9, 41, 49, 999)]
    for damaged in (*flipped, b"", whole[:-1], whole + b"!", bytes(len(whole)), other):
        path.write_bytes(damaged)
        web.ranges.clear()
        check(file, [0, 0])
        assert len(web.ranges) == 1 and path.read_bytes() == whole


def test_threads_wait_for_one_fetch_and_take_over_if_it_fails(web, tmp_path):
    file = cached(web.a, tmp_path)
    web.before = lambda number: None if number else web.released.wait() and 403
    with ThreadPoolExecutor(8) as pool:
        first = pool.submit(check, file, [5])
        until(lambda: web.ranges)
        others = [pool.submit(check, file, [5]) for _ in range(7)]
        until(lambda: all(other.running() for other in others))
        web.released.set()
    assert isinstance(first.exception(), PermissionError)
    assert [other.exception() for other in others] == [None] * 7 and len(web.ranges) == 2


def test_a_stalled_fetch_holds_nobody_up_for_good(web, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "PATIENCE", 0.05)
    file = cached(web.a, tmp_path)
    web.stall_first()
    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(check, file, [5])
        until(lambda: web.ranges)
        check(file, [5, 6])
        assert not stalled.done()
        web.released.set()
    check(file, [5, 6])
    assert stalled.exception() is None and len(web.ranges) == 3


def test_what_is_larger_than_the_budget_is_not_kept_and_evicts_nothing(in_memory, tmp_path):
    file = cached(in_memory, tmp_path, budget_for(3))
    check(file, range(3))
    assert file.read() == DATA and misses(file, range(3)) == 0
    check(cached(in_memory, tmp_path / "tiny", 1000), [0])
    assert not (tmp_path / "tiny").exists()


def test_ranges_of_any_size_keep_to_the_budget_and_to_a_smaller_one_later(in_memory, tmp_path):
    draw = random.Random(1).randrange
    for budget in (900_000, 200_000):
        file = cached(in_memory, tmp_path, budget)
        for _ in range(60):
            offset, length = draw(len(DATA)), 1 + draw(10 ** draw(1, 6))
            assert file.read(offset, length) == DATA[offset : offset + length]
            assert disk_use(tmp_path) <= budget
        assert disk_use(tmp_path) > budget / 3


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize(("room", "most"), [(58, 11), (32, 42)])
def test_a_pass_larger_than_the_budget_still_hits(in_memory, tmp_path, shuffles, room, most):
    file, order, counts = cached(in_memory, tmp_path, budget_for(room)), [*range(64)], []
    for number in range(5):
        if shuffles:
            random.Random(number).shuffle(order)
        counts.append(misses(file, order))
    assert counts[0] == 64 and sum(counts[1:]) <= 4 * most


def test_runs_of_one_pass_that_is_larger_than_the_budget_still_hit(in_memory, tmp_path):
    counts = [misses(cached(in_memory, tmp_path, budget_for(58)), range(64)) for _ in range(6)]
    assert sum(counts[1:]) < 5 * 32


def test_a_full_cache_keeps_new_blocks_for_a_rank_that_lags(in_memory, tmp_path):
    leader, follower = (cached(in_memory, tmp_path, budget_for(24)) for _ in range(2))
    for number in range(64):
        assert misses(leader, [number]) == 1
        assert misses(follower, [max(0, number - 2)]) == 0


def test_blocks_of_an_earlier_run_make_way_for_this_one(in_memory, tmp_path):
    check(cached(in_memory, tmp_path, budget_for(24)), range(32))
    file = cached(in_memory, tmp_path, budget_for(24))
    assert [misses(file, range(40, 60)) for _ in range(2)] == [20, 0]


def test_blocks_that_a_run_has_stopped_reading_leave_in_time(in_memory, tmp_path):
    file = cached(in_memory, tmp_path, budget_for(8))
    check(file, range(8))
    counts = [misses(file, range(20, 26)) for _ in range(40)]
    assert counts[-1] == 0


def test_eviction_looks_at_a_few_entries_however_many_there_are(in_memory, tmp_path, monkeypatch):
    budget = 256 * 4096 + 1500 * (4096 + 256)
    file, listed, listdir = cached(in_memory, tmp_path, budget), [], os.listdir
    check(file, range(1500), 100)
    monkeypatch.setattr(os, "listdir", lambda path: listed.extend(listdir(path)) or listdir(path))
    check(file, range(1500, 1700), 100)
    assert 0 < len(listed) < 200 * 20 and 1490 < len(entries(tmp_path)) < 1510


def test_files_of_others_stay_and_removed_ones_give_their_room_back(in_memory, tmp_path):
    file = cached(in_memory, tmp_path, budget_for(4))
    check(file, range(4))
    folders = tmp_path, tmp_path / "ladle-blocks-1", entries(tmp_path)[0].parent
    others = [folder / name for folder in folders for name in ("notes", "0" * 32 + "-2.block~")]
    for path in others:
        path.write_text("mine")
    usage = tmp_path / "ladle-blocks-1" / "usage"
    for start, harm in enumerate((usage.unlink, lambda: usage.write_bytes(bytes(2060)))):
        harm()
        check(file, range(10 + 10 * start, 20 + 10 * start))
        assert len(entries(tmp_path)) == 4
    for path in entries(tmp_path):
        path.unlink()
    assert [misses(file, range(4)) for _ in range(2)] == [4, 0]
    assert [path.read_text() for path in others] == ["mine"] * 6


def test_a_folder_that_cannot_be_made_warns_once_and_is_tried_again(web, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_module, "REST", 0)
    file = cached(web.a, tmp_path / "disk" / "cache")
    (tmp_path / "disk").write_text("")
    with pytest.warns(UserWarning, match="cannot write to .*Not a directory") as caught:
        check(file, [0, 0, 1])
    (tmp_path / "disk").unlink()
    check(file, [0, 0])
    assert len(caught) == 1 and len(web.ranges) == 4


def test_blocks_under_a_folder_that_a_dataset_names_leave_its_key_alone(in_memory, tmp_path):
    before = content_key(str(tmp_path), "elsewhere")
    check(cached(in_memory, tmp_path), [0])
    assert content_key(str(tmp_path), "elsewhere") == before


def test_version_1_is_read_and_written_as_it_was_stored(tmp_path):
    url, golden = "memory://golden/a", GOLDEN / "local-cache-v1"
    stamp, text = '"etag"/2026-01-01 00:00:00+00:00', b"twenty bytes of data"
    files = [File(url, 100, stamp, Remote(url, {}), "/golden/a")]
    shutil.copytree(golden, tmp_path / "old")
    (file,) = through(files, ladle.Cache("1MB", path=tmp_path / "old"))
    assert file.read(10, 20) == text
    (file,) = through(files, ladle.Cache("1MB", path=tmp_path / "new"))
    file.cache.read(file, 10, 20, lambda: text)

    def contents(folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder): path.read_bytes() for path in paths}

    assert contents(tmp_path / "new") == contents(golden)
