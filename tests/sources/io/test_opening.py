"""What it costs to find remote files and to read their blocks, in requests and in bytes."""

import gzip
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.served import FORMATS, data_sent, ids_in, npz, parquet, serving, write_shards

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.csv import text
from ladle.sources.formats.parquet import indexing
from ladle.sources.io.paths import find

pytestmark = pytest.mark.usefixtures("new_machine")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "data").mkdir()
    with serving(folder) as server:
        yield server, folder / "data"


def one_by_one(urls, options=None):
    return [file for url in urls for file in find(url, options)]


@pytest.mark.parametrize("ending", FORMATS)
def test_with_indexes_a_shard_on_the_web_costs_one_request(served, ending):
    server, data = served
    ids, url = write_shards(data / ending, ending, 12), f"{server.url}/data/{ending}"
    first = ladle.open(f"{url}/{{00..11}}.{ending}")
    server.counts(reset=True)
    again = type(first)([f"{url}/{number:02}.{ending}" for number in range(12)])
    assert server.counts(reset=True)["by_method"] == {"HEAD": 12}
    # One page of links, and one look into a file for its format.
    ladle.open(f"{url}/*.{ending}")
    assert server.counts()["by_method"] == {"HEAD": 12, "GET": 2}
    assert ids_in(again) == ids
    state = ladle.Loader(ladle.open(data / ending), 5, shuffle=True).state_dict()
    assert ladle.Loader(again, 5, shuffle=True).state_dict() == state


def test_names_on_s3_cost_a_listing_and_give_the_same_files(served):
    server, data = served
    write_shards(data / "many", "csv", 20)
    for number in range(9):
        write_shards(data / "apart" / str(number), "csv", 1)
    urls = [f"s3://data/many/{number:02}.csv" for number in (*range(19, 2, -1), 5)]
    urls += [f"s3://data/apart/{number}/00.csv" for number in range(9)]
    expected = one_by_one(urls, server.s3_options)
    server.counts(reset=True)
    assert find(urls, server.s3_options) == expected
    assert server.counts()["by_method"] == {"LIST": 2}
    mixed = [*urls[:9], "s3://data/apart/3", "s3://data/apart/*/00.csv", "s3://data/many/1*"]
    assert find(mixed, server.s3_options) == one_by_one(mixed, server.s3_options)
    with pytest.raises(FileNotFoundError, match=r"many/20\.csv"):
        find("s3://data/many/{00..25}.csv", server.s3_options)
    with serving(data.parent, refuse=["LIST"]) as closed:
        assert find(urls, closed.s3_options) == expected


def test_a_long_listing_is_entered_at_the_first_name(served):
    server, data = served
    (data / "long").mkdir()
    for number in range(2100):
        (data / "long" / f"{number:04}").touch()
    server.counts(reset=True)
    files = find("s3://data/long/{1080..2099}", server.s3_options)
    assert [file.path[-4:] for file in files] == list(map(str, range(1080, 2100)))
    assert server.counts()["by_method"] == {"LIST": 2}


def test_the_first_missing_name_on_the_web_is_the_error(served):
    server, data = served
    write_shards(data / "few", "csv", 3)
    server.counts(reset=True)
    with pytest.raises(FileNotFoundError, match=r"few/03\.csv"):
        find(f"{server.url}/data/few/{{00..99}}.csv{{,,,,,,,,,}}?n={{0..9}}")
    assert server.counts()["requests"] < 500


@pytest.mark.parametrize("columns", [None, ["id"], ["c.d", "id"], ["b", "record"]], ids=str)
def test_a_row_group_costs_its_wanted_columns_and_no_footer(served, columns):
    server, data = served
    rng = np.random.default_rng(0)
    table = {"id": np.arange(600), "a": rng.random(600), "b": rng.random(600), "c": rng.random(600)}
    table |= {"record": [{"x": 0.5, "y": [n]} for n in range(600)], "c.d": rng.random(600)}
    (data / "wide.parquet").write_bytes(parquet(table, row_group_size=200))
    source = ladle.Parquet(f"{server.url}/data/wide.parquet", columns=columns)
    server.counts(reset=True)
    assert source[300]["id" if columns is None else columns[0]] is not None
    group = pq.read_metadata(data / "wide.parquet").row_group(1)
    stored = ["id", "a", "b", "c", "record", "record", "c.d"]
    wanted = [at for at, name in enumerate(stored) if name in (columns or stored)]
    needed = sum(group.column(at).total_compressed_size for at in wanted)
    counts = server.counts()
    assert needed <= counts["bytes"] <= 1.05 * needed
    assert counts["requests"] <= len(columns or [0])


def test_a_footer_that_is_not_kept_is_fetched_once(served, monkeypatch):
    server, data = served
    monkeypatch.setattr(indexing, "_SMALL_FOOTER", 0)
    monkeypatch.setattr(indexing, "_NEGLIGIBLE", 100)
    (data / "large.parquet").write_bytes(parquet({"id": range(40)}, row_group_size=10))
    ladle.Parquet(f"{server.url}/data/large.parquet")
    server.counts(reset=True)
    assert ids_in(ladle.Parquet(f"{server.url}/data/large.parquet")) == list(range(40))
    assert server.counts()["bytes"] <= (data / "large.parquet").stat().st_size


def test_a_kept_survey_warns_again_and_is_renewed_with_any_file(served):
    server, data = served
    (data / "sums").mkdir()
    sums = pa.array([Decimal("12345678901234567890.5")], pa.decimal128(30, 1))
    for name in "ab":
        (data / "sums" / f"{name}.parquet").write_bytes(parquet({"sum": sums, "x": [[1, 2]]}))
    url = f"{server.url}/data/sums/{{a,b}}.parquet"
    for is_kept in (False, True):
        server.counts(reset=True)
        with pytest.warns(UserWarning, match="'sum' is not read exactly"):
            assert as_reader(ladle.Parquet(url)).schema()["x"].dtype == "int64"
        assert (not data_sent(server)) == is_kept
    (data / "sums" / "b.parquet").write_bytes(parquet({"sum": sums, "x": [[1, None]]}))
    with pytest.warns(UserWarning):
        assert as_reader(ladle.Parquet(url)).schema()["x"].dtype == "float64"


def test_blocks_of_text_and_of_archives_cost_their_own_bytes(served, monkeypatch):
    server, data = served
    monkeypatch.setattr(text, "BLOCK_BYTES", 2000)
    rows, noise = FORMATS["csv"](range(2000)), np.random.default_rng(0).random((2000, 4))
    shards = {
        "plain.csv": (rows, {}, 1),
        "packed.csv.gz": (gzip.compress(rows), {}, 1),
        "wide.csv": (rows.decode().encode("utf-16"), {}, 1),
        "all.npz": (npz(a=noise, id=np.arange(2000), b=noise), {}, 1.01),
        "some.npz": (npz(a=noise, id=np.arange(2000), b=noise), {"columns": ["id"]}, 0.03),
    }
    for name, (stored, options, share) in shards.items():
        (data / name).write_bytes(stored)
        source = ladle.open(f"{server.url}/data/{name}", **options)
        server.counts(reset=True)
        assert ids_in(source) == list(range(2000))
        counts = server.counts()
        assert counts["bytes"] <= share * len(stored), name
        assert counts["requests"] <= len(as_reader(source).traits.blocks.nbytes) + 1, name
