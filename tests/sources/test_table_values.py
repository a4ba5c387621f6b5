"""The forms of tables' columns, and the casts of their values, case by case."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.columnar import assert_same, whole

import ladle
from ladle.fetch.cache.key import content_key
from ladle.sources.adapt import as_reader
from ladle.sources.formats.parquet import columns as parquet_columns
from ladle.sources.formats.parquet import surveys
from ladle.sources.schema.arrow_types import MOST_NESTING

LARGE = 2**60 + 1


def files(folder, *tables, **options):
    for number, table in enumerate(tables):
        pq.write_table(pa.table(table), folder / f"{number}.parquet", row_group_size=500, **options)
    return folder


def objects(*rows):
    return np.fromiter((None if row is None else np.array(row) for row in rows), object)


def times(*texts, unit):
    return np.array(texts, f"M8[{unit}]")


@pytest.mark.parametrize(
    ("stored", "dtype", "expected"),
    [
        ([1e30, np.inf], "float32", np.array([1e30, np.inf], np.float32)),
        ([1e300], "float32", "infinite"),
        ([70_000], "float16", "infinite"),
        (["1e300"], "float32", "infinite"),
        ([1.5], "int64", "truncated"),
        ([-1], "uint8", "not in range"),
        ([LARGE], "float64", "not in range"),
        ([0, 1], bool, np.array([False, True])),
        ([2], bool, "neither 0 nor 1"),
        ([[1.0, 1e300], [2.0]], "float32", "infinite"),
        ([decimal.Decimal(LARGE)], "int64", np.array([LARGE])),
        ([decimal.Decimal(LARGE)], object, [decimal.Decimal(LARGE)]),
        ([LARGE, None], object, [LARGE, None]),
        (times("2024-01-01", "NaT", unit="ns"), "M8[D]", times("2024-01-01", "NaT", unit="D")),
        (times("9999-01-01", unit="ms"), "M8[ns]", "beyond the range"),
        (times("2024-01-01", unit="ms"), "m8[s]", "it holds datetime64"),
        (["2024-01-01", None], "M8[s]", times("2024-01-01", "NaT", unit="s")),
        ([LARGE, None], "m8[ns]", np.array([LARGE, "NaT"], "m8[ns]")),
    ],
    ids=range(18),
)
def test_a_cast_keeps_the_value_or_refuses_it(stored, dtype, expected, tmp_path):
    source = ladle.Parquet(files(tmp_path, {"a": stored}), dtypes={"a": dtype})
    if isinstance(expected, str):
        with pytest.raises(ladle.FormatError, match=f"'a' .* does not fit.*{expected}"):
            whole(source)
    else:
        assert_same(whole(source)["a"], expected)


def test_a_coarser_unit_is_warned_of_once(tmp_path):
    files(tmp_path, *[{"t": times("2024-01-01T00:00:01.5", unit="ms")}] * 2)
    with pytest.warns(UserWarning, match=r"'t' .* cut to datetime64\[s\]") as told:
        batch = whole(ladle.Parquet(tmp_path, dtypes={"t": "M8[s]"}))
    assert len(told) == 1
    assert_same(batch["t"], times(*["2024-01-01T00:00:01"] * 2, unit="s"))


def test_shards_count_time_in_one_unit(tmp_path):
    files(tmp_path, {"t": np.array([1], "M8[ms]")}, {"t": np.array([1], "M8[us]")})
    assert_same(whole(ladle.Parquet(tmp_path))["t"], np.array([1000, 1], "M8[us]"))
    assert_same(whole(ladle.Parquet(tmp_path, dtypes={"t": "int64"}))["t"], np.array([1000, 1]))


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(
    ("column", "loss"),
    [
        (pa.array([decimal.Decimal(LARGE)], pa.decimal128(38, 0)), "more digits"),
        (pa.array([[decimal.Decimal(LARGE)], []], pa.list_(pa.decimal128(38, 0))), "more digits"),
        (pa.array([decimal.Decimal("0.1234567890123456")], pa.decimal128(38, 18)), "more digits"),
        (pa.array([decimal.Decimal("1234.25")], pa.decimal128(38, 18)), None),
        (pa.array([1], pa.time64("ns")), "cut to microseconds"),
        (pa.array([1000], pa.time64("ns")), None),
    ],
    ids=range(6),
)
def test_rounding_is_told_on_opening(column, loss, in_files, tmp_path, recwarn):
    table = pa.table({"a": column})
    ladle.Loader(ladle.Parquet(files(tmp_path, table)) if in_files else table, 2)
    told = [str(own.message) for own in recwarn if own.category is UserWarning]
    assert [loss in message for message in told] == [True] * bool(loss)


def test_partition_codes_keep_their_zeros_or_say_so(tmp_path):
    pq.write_to_dataset(pa.table({"code": ["007", "7"], "v": [0, 1]}), tmp_path, ["code"])
    assert whole(ladle.Parquet(tmp_path, dtypes={"code": str}))["code"] == ["007", "7"]
    assert whole(ladle.Parquet(tmp_path, dtypes={"code": int}))["code"].tolist() == [7, 7]
    with pytest.warns(UserWarning, match="007 becomes 7"):
        assert whole(ladle.Parquet(tmp_path))["code"].tolist() == [7, 7]


@pytest.mark.parametrize("last", [[[1], [2, 3, 4]], [[1, None], []], [None, [1, 2, 3]]], ids=str)
def test_lists_that_vary_only_after_many_rows(last, tmp_path):
    rows = [[1, 2]] * 1100 + last
    got = whole(ladle.Parquet(files(tmp_path, {"a": rows})))["a"]
    assert [row if row is None else np.where(row == row, row, None).tolist() for row in got] == rows


def test_lists_that_vary_beyond_the_survey_have_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_columns, "SURVEYED_BYTES", 99)
    rows = [[1, 2]] * 1100 + [[1], [2, 3, 4]]
    with pytest.raises(ladle.FormatError, match=r"the shape \(2,\).*object"):
        whole(ladle.Parquet(files(tmp_path, {"a": rows})))
    assert_same(whole(ladle.Parquet(tmp_path, dtypes={"a": object}))["a"], objects(*rows))


def test_an_empty_shard_has_no_say_but_in_the_ids(tmp_path):
    table = {"ok": [True] * 2000, "pair": [[1, 2]] * 2000}
    alone = whole(ladle.Parquet(files(tmp_path, table)))
    both = ladle.Parquet(files(tmp_path, table, dict.fromkeys(table, pa.nulls(0))))
    assert_same(whole(both), alone)
    # Version 1 took the columns for float64 and for a ragged one.
    assert as_reader(both).traits.blocks.nbytes[0] == 500 * (8 + 64) + 1000 * 8
    assert_same(whole(ladle.Parquet(files(tmp_path, table, {"other": pa.nulls(0)}))), alone)


def test_records_batch_as_plain_columns_do(tmp_path):
    # In alphabetical order, into which older releases of pyarrow put the fields of a record.
    first = {"r": [{"id": LARGE, "n": 1, "xs": [1]}, None]}
    source = ladle.Parquet(files(tmp_path, first, {"r": [{"alt": "x", "n": 2, "xs": [2, 3]}]}))
    expected = {"id": [LARGE, None, None], "n": np.array([1, np.nan, 2])}
    expected |= {"xs": objects([1], None, [2, 3]), "alt": [None, None, "x"]}
    assert_same(whole(source)["r"], expected)
    assert whole(source, 1)["r"]["n"].dtype == np.float64
    padded = whole(source, collate=ladle.Pad(mask=["sample['r']['xs']"]))
    assert padded["r"]["xs"].tolist() == [[1, 0], [0, 0], [2, 3]]
    assert padded["r.xs_mask"].sum(1).tolist() == [1, 0, 2]


BOXES = [[{"c": n}, {"c": -n}] for n in range(6)]


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)], ids=str)
def test_lists_of_records_keep_their_rows_under_callbacks_mixes_and_draws(workers):
    table = pa.table({"boxes": BOXES, "tags": [[n] * (1 + n % 2) for n in range(6)]})
    assert whole(table.select(["boxes"]), prepare=dict, workers=workers) == {"boxes": BOXES}
    counted = whole(table, prepare=lambda row: {"boxes": len(row["boxes"])}, workers=workers)
    assert_same(counted, {"boxes": np.full(6, 2)})
    with ladle.Loader(ladle.Mix([table[:3], table[3:]]), 2, workers=workers) as loader:
        for batch in loader.batches():
            assert batch.data["boxes"] == [BOXES[index] for index in batch.ids]
    with ladle.Loader(table, 2, draws=ladle.Draws(3), workers=workers) as loader:
        batch = next(loader.batches())
    assert batch.draws["boxes"] == [[BOXES[index] for index in row] for row in batch.draw_ids]
    assert batch.draws["tags"].shape == (2, 3)


def test_joined_tables_refuse_to_round():
    both = ladle.Concat([pa.table({"a": [LARGE]}), pa.table({"a": [0.5]})])
    with pytest.raises(ladle.SampleError, match=f"sample 0.*{LARGE} would be rounded"):
        whole(both, 1)


def test_columns_of_objects_for_which_arrow_has_no_type():
    pairs, boxes = [[("a", 1)], [("b", 2)]], [np.ones((1, 4)), np.ones((2, 4))]
    frame = pd.DataFrame({"pairs": pairs, "boxes": boxes})
    assert_same(whole(frame, 1), {"pairs": pairs[:1], "boxes": objects(boxes[0])})
    zones = [datetime.UTC] * 2
    assert whole(pl.DataFrame({"z": pl.Series(zones, dtype=pl.Object)})) == {"z": zones}


def test_views_and_encodings_count_as_their_values():
    columns = {
        "view": pa.array([[1], [2, 3], None], pa.list_view(pa.int64())),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], [5, None]),
        "words": pa.array([["a"], [], None], pa.list_(pa.string_view())),
    }
    expected = {"view": objects([1], [2, 3], None), "runs": np.array([5, 5, np.nan])}
    assert_same(whole(pa.table(columns)), expected | {"words": [["a"], [], None]})


@pytest.mark.parametrize(
    "wrap", [lambda own: [own], lambda own: {"x": own}], ids=["list", "record"]
)
def test_the_limit_of_nesting(wrap, tmp_path):
    value = 1
    for _ in range(MOST_NESTING):
        value = wrap(value)
    deepest, deeper = pa.table({"a": [value]}), pa.table({"a": [wrap(value)]})
    assert_same(whole(ladle.Parquet(files(tmp_path, deepest, store_schema=False))), whole(deepest))
    with pytest.raises(ValueError, match=f"more than {MOST_NESTING} deep"):
        ladle.Loader(deeper, 1)
    with pytest.raises((ValueError, ladle.FormatError), match="deep"):
        ladle.Parquet(files(tmp_path, deeper, store_schema=False))


def test_many_columns_of_lists_are_surveyed_together(tmp_path, monkeypatch):
    files(tmp_path, *[{f"c{number}": [[1, 2]] for number in range(50)}] * 3)
    opens, opened = [], surveys.opened
    monkeypatch.setattr(surveys, "opened", lambda *own: opens.append(own) or opened(*own))
    ladle.Parquet(tmp_path)
    assert len(opens) == 1 + 3


def test_a_cache_of_codes_without_their_zeros_is_not_found(tmp_path):
    pq.write_to_dataset(pa.table({"code": ["007"], "v": [0]}), tmp_path, ["code"])
    source = as_reader(ladle.Parquet(tmp_path, dtypes={"code": str}))
    assert content_key(source.cache_identity(), "") != content_key(source.cache_identity()[:2], "")
