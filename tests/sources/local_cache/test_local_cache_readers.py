"""`local_cache=` on every reader, under loaders."""

import pytest
from support import assert_same
from support.cached_ranges import entries
from support.range_server import range_server
from support.remote_formats import READERS, serve

import ladle
from ladle.fetch.cache.key import content_key


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path / "indexes"))
    with range_server() as server:
        yield server


def one_pass(source, **options):
    with ladle.Loader(source, 8, shuffle=True, **options) as loader:
        return [(batch.ids, batch.data) for batch in loader.batches()], loader.state_dict()


@pytest.mark.parametrize("kind", READERS)
def test_a_second_run_fetches_nothing_and_all_else_stays_the_same(web, tmp_path, kind):
    make, cache = serve(web, kind), ladle.Cache("10MB", path=tmp_path / "blocks")
    plain = make()
    expected = one_pass(plain)
    for is_cold in (True, False):
        web.ranges.clear()
        source = make(local_cache=cache)
        assert_same(one_pass(source), expected)
        assert content_key(source, "") == content_key(plain, "")
        # `open` first looks into one file, to choose its reader.
        asked = web.ranges[READERS[kind] is ladle.open :]
        assert len(set(asked)) == len(asked) and (len(asked) >= 4 if is_cold else not asked)


def test_worker_processes_fill_the_cache_beside_that_of_samples(web, tmp_path):
    make, cache = serve(web, "png"), ladle.Cache("10MB", path=tmp_path / "both")
    first = one_pass(make(local_cache=cache), workers=ladle.Processes(2), cache=cache)
    assert len(set(web.ranges)) == len(web.ranges)
    web.ranges.clear()
    assert_same(one_pass(make(local_cache=cache), workers=0), first)
    assert not web.ranges
    with ladle.Loader(make(local_cache=cache), 8, workers=0, cache=cache) as loader:
        list(loader)
        assert loader.stats.cache_hits == 40


def test_an_index_scan_stays_out_of_the_cache(web, tmp_path):
    source = serve(web, "tar")(local_cache=ladle.Cache("10MB", path=tmp_path / "blocks"))
    assert web.ranges and not entries(tmp_path / "blocks")
    one_pass(source)
    assert len(entries(tmp_path / "blocks")) == 4
