"""A table shows its columns, and gives any one of them whole."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.arrow_files import write_arrow
from support.json_lines import lines
from support.prefetch import PREFETCHER
from support.range_server import range_server
from support.records import records

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.memory.named_columns import column_of, lengths_of

N = 12
LABELS, NAMES = [at % 3 for at in range(N)], [f"n{at // 2}" for at in range(N)]
TOKENS = [[at] * (at % 4 + 1) for at in range(N)]
TABLE = pa.table({"id": range(N), "label": LABELS, "name": NAMES, "tokens": TOKENS})


def csv(path):
    rows = (f"{at};{LABELS[at]};{NAMES[at]}" for at in range(N))
    path.write_text("\n".join(["id;label;name", *rows]))


WRITERS = {
    "parquet": lambda path: pq.write_table(TABLE, path, row_group_size=5),
    "arrow": lambda path: write_arrow(path, TABLE, 5),
    "jsonl": lambda path: path.write_bytes(lines(TABLE.to_pylist())),
    "csv": csv,
    "npz": lambda path: np.savez(path, id=np.arange(N), label=LABELS, name=NAMES, other=[1]),
    "tfrecord": lambda path: path.write_bytes(
        records(row | {"name": row["name"].encode()} for row in TABLE.to_pylist())
    ),
}


def only_ids(folder, ending):
    WRITERS[ending](path := folder / f"t.{ending}")
    return ladle.open(path, **{"features" if ending == "tfrecord" else "columns": ["id"]})


@pytest.mark.parametrize("ending", WRITERS)
def test_a_files_column_is_found_although_the_samples_lack_it(tmp_path, ending):
    source = only_ids(tmp_path, ending)
    assert source.columns == {"id": "int64"} and list(source[0]) == ["id"]
    labels = source.column("label")
    assert labels.tolist() == LABELS and labels.dtype == np.int64 and labels.flags.writeable
    assert lengths_of(as_reader(source), "name").tolist() == [2] * N
    if ending not in ("csv", "npz"):
        assert [own.tolist() for own in source.column("tokens")] == TOKENS
        assert lengths_of(as_reader(source), "tokens").tolist() == list(map(len, TOKENS))
    with pytest.raises(ValueError, match=r"'lable'.*'label'"):
        source.column("lable")


@pytest.mark.parametrize("option", ["stratify", "groups"])
def test_split_takes_a_name_for_any_table(tmp_path, option):
    import polars

    tables = [TABLE, TABLE.to_pandas(), polars.from_arrow(TABLE), TABLE.to_pydict()]
    tables += [only_ids(tmp_path, "jsonl"), (np.zeros(N), only_ids(tmp_path, "parquet"))]
    for name, values in (("label", LABELS), ("name", NAMES)):
        expected = ladle.split(range(N), [0.5, 0.5], **{option: values})[0].ids
        for table in tables:
            assert sorted(ladle.split(table, [0.5, 0.5], **{option: name})[0].ids) == sorted(
                expected
            )


def test_wrappers_show_and_give_columns(tmp_path):
    source = ladle.Concat(
        [only_ids(tmp_path, "arrow"), {"id": np.array([0.5]), "tokens": np.array([[7, 8]])}]
    )
    assert source.columns == {"id": "int64 or float64"}
    part = ladle.subset(source, [N, 3, 0, 3])
    assert part.column("id").tolist() == [0.5, 3, 0, 3]
    assert [own.tolist() for own in part.column("tokens")] == [[7, 8], [3] * 4, [0], [3] * 4]
    assert lengths_of(as_reader(part), "tokens").tolist() == [2, 4, 1, 4]
    with pytest.raises(ValueError, match="no column 'label'"):
        part.column("label")


def test_the_types_are_spelled_in_columns_and_in_repr(tmp_path):
    table = TABLE.select(["name", "tokens"]).append_column("x", [[[0.5, 1]] * N])
    pq.write_table(table := table.append_column("meta", [[{"a": 1}] * N]), tmp_path / "t.parquet")
    source = ladle.Parquet(tmp_path / "t.parquet")
    types = {"name": "text", "tokens": "int64[?]", "x": "float64[2]", "meta": "object"}
    assert source.columns == ladle.subset(table, [0]).columns == types
    assert repr(source).startswith("Parquet(12 rows of 'name': text, 'tokens': int64[?], ")
    assert source.column("x").shape == (N, 2) and source.column("meta")[0] == {"a": 1}


def test_what_has_no_such_column_says_so(tmp_path):
    np.save(tmp_path / "t.npy", LABELS)
    for source in (ladle.Npy(tmp_path / "t.npy"), (np.zeros(N), np.zeros(N)), LABELS):
        with pytest.raises(ValueError, match="has no named columns, so 'label' names none"):
            ladle.split(source, [0.5, 0.5], stratify="label")
    with pytest.raises(ValueError, match="does not have a row for each sample"):
        only_ids(tmp_path, "npz").column("other")


def test_a_bad_line_fails_a_users_column_but_not_an_argument(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"y": 1}\n{"y": \n{"y": 2}\nbad\n')
    source = ladle.Jsonl(tmp_path / "t.jsonl")
    with pytest.raises(ladle.FormatError, match="line 2"):
        source.column("y")
    assert column_of(as_reader(source), "y").tolist() == [1, 2, 2, 2]


def test_only_that_column_is_fetched_and_ahead_of_need(tmp_path, monkeypatch):
    import threading

    rows = 50_000
    table = pa.table({"x": np.random.default_rng(0).random(rows), "y": np.arange(rows) % 2})
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=1000)
    with range_server() as server:
        server.files["/t"] = data = (tmp_path / "t.parquet").read_bytes()
        source, threads = ladle.Parquet(f"{server.url}/t"), []
        kind, decode = type(as_reader(source)), type(as_reader(source)).decode
        monkeypatch.setattr(
            kind,
            "decode",
            lambda *given: threads.append(threading.current_thread().name) or decode(*given),
        )
        before = server.sent()
        assert np.array_equal(source.column("y"), table["y"])
        assert server.sent() - before < len(data) / 10
    assert len(threads) == 50 and PREFETCHER in threads
