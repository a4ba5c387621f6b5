"""`where` on Parquet and Arrow: the rows that it keeps, and the blocks that it never reads."""

import datetime
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.arrow_files import write_arrow
from support.range_server import range_server

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.columnar.selection import Selection, as_index
from ladle.sources.io.indexes.container import decode, encode

N, BLOCK = 60, 5
IDS = np.arange(N)
SCORES = np.where(IDS % 7 == 0, math.nan, IDS // BLOCK)
TABLE = pa.table(
    {
        "id": IDS,
        "score": SCORES.astype(np.float32),
        "lang": [None if at % 11 == 0 else "en" if at < 30 else "de" for at in range(N)],
        "kind": pa.array(["abc"[at // 20] for at in range(N)]).dictionary_encode(),
        "level": pa.array([None if at % 9 == 0 else at // 10 for at in range(N)], pa.uint8()),
        "day": [datetime.date(2024, 1, 1 + at // 3) for at in range(N)],
        "meta": [{"size": at % 4} for at in range(N)],
        "tokens": [[at] * (at % 3) for at in range(N)],
    }
)
ID, SCORE, LANG, LEVEL, YEAR = map(pc.field, ("id", "score", "lang", "level", "year"))
READERS = {"parquet": ladle.Parquet, "arrow": ladle.Arrow}


def write(path, table, rows=BLOCK):
    path.parent.mkdir(exist_ok=True, parents=True)
    if path.suffix == ".arrow":
        return write_arrow(path, table, rows)
    pq.write_table(table, path, row_group_size=rows)
    return path


@pytest.fixture(scope="module", params=READERS)
def folder(request, tmp_path_factory):
    """The table in two partitions: 40 rows of 2023, and 20 of 2024."""
    root = tmp_path_factory.mktemp("where")
    write(root / "year=2023" / f"t.{request.param}", TABLE[:40])
    write(root / "year=2024" / f"t.{request.param}", TABLE[40:])
    return root


def ids_of(source, **options):
    loader = ladle.Loader(source, 8, **options)
    return [int(own) for data in loader for own in data["id"]] if len(source) else []


EXPRESSIONS = [
    ID >= 33,
    (ID < 7) | (ID == 51),
    ~ID.isin([1, 2, 3, 4, 0]),
    SCORE > 9,
    SCORE != 1,
    ~(SCORE < 20),
    SCORE.is_nan(),
    SCORE.is_null(nan_is_null=True),
    (SCORE > 10) | (LANG == "en"),
    LANG != "en",
    LANG.is_null(),
    LANG.isin(["de", None]),
    ~LANG.isin(["en"]),
    ~LEVEL.isin([1, 2]),
    LEVEL.is_valid() & (LEVEL >= 4),
    (LEVEL > 9) | LEVEL.is_null(),
    pc.field("kind") == "b",
    pc.field("day") > datetime.date(2024, 1, 18),
    pc.field("meta", "size") == 3,
    pc.list_value_length(pc.field("tokens")) > 1,
    YEAR == 2024,
    (YEAR == 2024) | (ID == 3),
    (YEAR == 2023) & (ID * 2 > 70),
    pc.scalar(True),
]


def test_an_expression_keeps_the_rows_that_pyarrow_keeps(folder):
    whole = TABLE.append_column("year", [2023 + (IDS >= 40)])
    for where in EXPRESSIONS:
        source = ladle.open(folder, columns=["id"], where=where)
        assert source.column("id").tolist() == whole.filter(where)["id"].to_pylist(), where


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (
            {"lang": "de", "level": [3, 5]},
            [30, 31, 32, 34, 35, 37, 38, 39, 50, 51, 52, 53, 56, 57, 58, 59],
        ),
        ({"lang": None}, range(0, N, 11)),
        ({"score": math.nan}, range(0, N, 7)),
        ({"id": np.array([9, 4]), "kind": {"a", "c"}}, [4, 9]),
        ({"day": "2024-01-02"}, [3, 4, 5]),
        ({"day": np.datetime64("2024-01-02")}, [3, 4, 5]),
        ({"year": 2024, "id": range(38, 42)}, [40, 41]),
        ({"year": "2024"}, range(40, N)),
        ({"id": []}, []),
        ({}, range(N)),
    ],
)
def test_a_dict_keeps_the_rows_with_those_values(folder, where, kept):
    source = ladle.open(folder, where=where)
    assert len(source) == len(kept)
    if kept:
        assert ids_of(source) == list(kept)
        files, rows = source.locate(np.arange(len(kept)))
        assert (rows + 40 * np.array(["2024" in own for own in files])).tolist() == list(kept)


@pytest.mark.parametrize(
    ("where", "blocks"),
    [
        (ID >= 52, 2),
        (SCORE == 3, 1),
        ({"lang": "de"}, 6),
        ({"year": 2024}, 0),
        ((YEAR == 2024) & (ID * ID > 9), 4),
    ],
)
def test_only_blocks_that_may_match_are_read(folder, where, blocks, monkeypatch):
    kind, read = type(as_reader(ladle.open(folder))), []
    read_block = kind.read_block
    monkeypatch.setattr(
        kind, "read_block", lambda *given: read.append(given[2:]) or read_block(*given)
    )
    source = ladle.open(folder, columns=["id"], where=where)
    assert len(read) == blocks
    read.clear()
    ids = ids_of(source, shuffle=True)
    assert len(read) == len({own // BLOCK for own in ids}) and all(own[2] == ["id"] for own in read)


def test_what_is_kept_gets_a_true_shuffle_if_it_fits_the_window(folder):
    source = ladle.open(folder, columns=["id"], where={"id": range(0, N, 5)}, shuffle_window="100B")
    assert as_reader(source).traits.layout is not None
    assert ids_of(source, shuffle=True) == ids_of({"id": IDS[::5]}, shuffle=True)


def test_the_largest_integers_can_be_asked_for(tmp_path):
    path = write(tmp_path / "t.parquet", pa.table({"id": pa.array([1, 2**64 - 1], pa.uint64())}))
    assert ladle.Parquet(path, where={"id": 2**64 - 1}).column("id").tolist() == [2**64 - 1]


def test_dropped_rows_need_not_fit_a_type(folder):
    source = ladle.open(folder, where=LEVEL.is_valid(), dtypes={"level": "int64"})
    assert source.column("level").tolist() == TABLE["level"].drop_null().to_pylist()


def test_states_and_disk_caches_tell_filters_apart(folder, tmp_path):
    def loader(ids):
        source = ladle.open(folder, columns=["id"], where={"id": ids})
        return ladle.Loader(source, 8, prepare=dict, cache=ladle.Cache("1MiB", tmp_path))

    for ids in ([0, 1, 9], [0, 2, 9]):
        assert [data["id"].tolist() for data in loader(ids)] == [ids]
    loader([9, 1, 0]).load_state_dict(state := loader([0, 1, 9]).state_dict())
    with pytest.raises(ladle.StateError, match="the rows that `where` keeps"):
        loader([0, 2, 9]).load_state_dict(state)


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("id > 3", TypeError, "Give a dict or an expression"),
        ({"size": 1}, ValueError, "has no column 'size'. It has 'id', "),
        (pc.field("size") == 1, ValueError, r"No match for .*size.* The columns are 'id'"),
        (pc.field(0) == 1, ValueError, "numbers a column"),
        ({"id": "three"}, ValueError, r"where\['id'\] is 'three', and the column is int64"),
        ({"id": 2.5}, ValueError, "and the column is int64"),
        (LANG > 3, ValueError, "does not fit the files"),
        (ID + 1, TypeError, "where gives int64, not True or False"),
    ],
)
def test_a_bad_filter_is_refused(folder, where, error, message):
    with pytest.raises(error, match=message):
        ladle.open(folder, where=where)


@pytest.mark.parametrize("ending", READERS)
def test_a_block_whose_filtered_column_is_damaged_fails_when_read(tmp_path, ending):
    path = tmp_path / f"t.{ending}"
    table = pa.table({"id": IDS, "name": [f"row {at:02}" for at in IDS]})
    if ending == "arrow":
        write(path, table)
    else:
        pq.write_table(
            table, path, row_group_size=BLOCK, compression="none", write_statistics=False
        )
    path.write_bytes(path.read_bytes().replace(b"row 07", b"row \xff7"))
    source = ladle.open(path, columns=["id"], where={"name": ["row 03", "row 33"]})
    with pytest.raises(ladle.FormatError, match=r"(row group|record batch) 1 cannot be read"):
        ids_of(source)
    with pytest.warns(UserWarning):
        assert ids_of(source, on_error="skip") == [3, 33]


@pytest.mark.parametrize("ending", READERS)
def test_the_kept_rows_of_remote_files_are_found_once(tmp_path, ending):
    with range_server() as server:
        server.files["/t"] = write(tmp_path / f"t.{ending}", TABLE).read_bytes()
        for turn in range(2):
            before = server.sent()
            source = READERS[ending](
                f"{server.url}/t", where={"lang": {"en", "fr"}, "id": [1, 8, 44]}
            )
            assert (server.sent() > before) == (turn == 0)
        assert ids_of(source) == [1, 8]
        assert ids_of(
            READERS[ending](f"{server.url}/t", where={"lang": {"en", "fr"}, "id": [1, 9, 44]})
        ) == [1, 9]


def test_the_index_and_the_names_of_kept_rows_keep_their_format():
    rows, error = np.array([3, 10, 2, 4]), ladle.FormatError("In a, at byte 7: it is bad.", "a", 7)
    stored = (ROOT / "tests/compatibility/golden/where-1.index").read_bytes()
    assert encode(as_index([True, np.arange(10) % 4 == 1, False, error], rows)) == stored
    kept = Selection([decode(stored)[1]], rows)
    assert kept.counts.tolist() == [3, 3, 0, 4] and kept.damage == {3: (7, "it is bad.")}
    assert np.flatnonzero(kept.mask(1)).tolist() == [1, 5, 9]
    assert (kept.checksum, kept.digest[:8]) == (897718627, "73cc7fa4")
