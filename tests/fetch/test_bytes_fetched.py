"""`stats.bytes_fetched`, held against what a server has sent."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Calls, until
from support.range_server import range_server
from support.remote_formats import READERS, serve

import ladle


@pytest.fixture
def web():
    with range_server() as server:
        yield server


def fetched_by(web, make_loader):
    """Run a pass, and return the loader's count and the server's."""
    web.ranges.clear()
    with make_loader() as loader:
        for _ in loader:
            pass
    until(lambda: not any(one.name == "ladle-prefetch" for one in threading.enumerate()))
    return loader.stats.bytes_fetched, web.sent()


def check(web, source, **options):
    counted, sent = fetched_by(web, lambda: ladle.Loader(source, 4, **options))
    assert counted == sent > 0


@pytest.mark.parametrize("workers", [0, ladle.Threads(3)], ids=["inline", "threads"])
@pytest.mark.parametrize("kind", READERS)
def test_every_reader(web, kind, workers):
    check(web, serve(web, kind)(), workers=workers, shuffle=True)


@pytest.mark.parametrize("workers", [ladle.Processes(1), ladle.Processes(1, threads=3)], ids=repr)
def test_worker_processes(web, tmp_path, workers):
    # So that reading ahead into the next pass, which closing cuts short, fetches nothing.
    cache = ladle.Cache("10MB", path=tmp_path)
    columns = tuple(serve(web, kind)(local_cache=cache) for kind in ("png", "npy"))
    check(web, columns, workers=workers)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2), "auto"], ids=repr)
def test_blocks_that_are_prefetched(web, workers):
    for part in range(12):
        np.save(file := io.BytesIO(), np.zeros((40, 1000)))
        web.files[f"/{part}.npy"] = file.getvalue()
    source = ladle.Npy([web.url + path for path in web.files], shuffle_window="640KB")
    check(web, source, workers=workers, shuffle=True)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)], ids=["inline", "threads"])
def test_wrappers_streams_and_a_users_dataset(web, workers):
    make = serve(web, "npy")
    check(web, ladle.Concat([make(), np.arange(8), make()]), workers=workers)
    check(web, ladle.Mix([make(), make()], [1, 3]), workers=workers)
    check(web, Calls(40, make().__getitem__), workers=workers)
    check(web, make(), workers=workers, echo=ladle.Echo(2, buffer="1MiB"))
    rows = make()
    check(web, ladle.Stream(lambda: (rows[index] for index in range(40))), workers=workers)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)], ids=["inline", "threads"])
def test_loaders_that_share_a_reader_keep_their_own_counts(web, workers):
    images = serve(web, "png")()
    loaders = [ladle.Loader(part, 2, workers=workers) for part in ladle.split(images, [30, 10])]

    def paths_read_by(loader):
        with loader:
            reds = [red for images, _ in loader for red in images[:, 0, 0, 0].tolist()]
        return {f"/png/all/{red % 2}/{red}.png" for red in reds}

    with ThreadPoolExecutor(2) as pool:
        paths = list(pool.map(paths_read_by, loaders))
    sent = [sum(length for path, _, length in web.ranges if path in own) for own in paths]
    assert [loader.stats.bytes_fetched for loader in loaders] == sent and all(sent)


def test_the_local_cache_and_local_data_do_not_count(web, tmp_path):
    make, cache = serve(web, "parquet"), ladle.Cache("10MB", path=tmp_path)
    check(web, make(local_cache=cache))
    for source in (make(local_cache=cache), np.arange(8)):
        assert fetched_by(web, lambda source=source: ladle.Loader(source, 4)) == (0, 0)


def test_the_count_is_shown(web, tmp_path):
    loader = ladle.Loader(serve(web, "npy")(), 4)
    report = ladle.Report(loader)
    for _ in loader:
        report.record()
    report.save(tmp_path / "run.html")
    assert "bytes_fetched=320" in repr(loader.stats)
    assert "with 320 bytes fetched" in (tmp_path / "run.html").read_text()
