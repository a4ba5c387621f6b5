"""The values and forms that JSON Lines gives."""

import json
import math

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, every_worker
from support.effort import examples
from support.json_lines import lines
from support.records import refusal, written

import ladle

ABSENT = object()
NAN = math.nan


def source_of(folder, values):
    rows = [{"id": row} | ({} if own is ABSENT else {"x": own}) for row, own in enumerate(values)]
    return ladle.Jsonl(written(folder / "rows.jsonl", lines(rows)))


def ragged(dtype, *rows):
    return np.fromiter((None if own is None else np.array(own, dtype) for own in rows), object)


def spelled(column):
    """Text that shows each value and its type, and by which NaN equals itself."""
    if isinstance(column, dict):
        return {name: spelled(own) for name, own in column.items()}
    if isinstance(column, np.ndarray):
        return str(column.dtype), column.shape, repr(column.tolist())
    return repr(column)


def row_of(column, row):
    if isinstance(column, dict):
        return {name: row_of(own, row) for name, own in column.items()}
    return column[row : row + 1]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, -(2**63)], np.array([1, -(2**63)])),
        ([1, 2**64 - 1], np.array([1, 2**64 - 1], np.uint64)),
        ([1, 2**64], [1, 2**64]),
        ([-1, 2**63], [-1, 2**63]),
        ([1, 10**400], [1, 10**400]),
        ([1, 0.1], np.array([1, 0.1])),
        ([2**53 + 1, 0.5], [2**53 + 1, 0.5]),
        ([1, None, ABSENT], np.array([1, NAN, NAN])),
        ([2**53 + 1, ABSENT], [2**53 + 1, None]),
        ([NAN, -math.inf, 5e-324], np.array([NAN, -math.inf, 5e-324])),
        ([True, False], np.array([True, False])),
        ([True, None], np.array([1, NAN])),
        ([True, 1], [True, 1]),
        (["1", 1, [1], {"a": 1}], ["1", 1, [1], {"a": 1}]),
        ([None, ABSENT], np.array([NAN, NAN])),
        (["2024-01-02", "", "\0\u2028😀", ABSENT], ["2024-01-02", "", "\0\u2028😀", None]),
        ([[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
        ([[[1], [2]], [[3], [4.5]]], np.array([[[1], [2]], [[3], [4.5]]])),
        ([[1, 2], [], None], ragged(np.int64, [1, 2], [], None)),
        ([[1, 2], ABSENT], ragged(np.int64, [1, 2], None)),
        ([[1, None], [3]], ragged(np.float64, [1, NAN], [3])),
        ([[True], []], ragged(bool, [True], [])),
        ([[2**64], [1]], [[2**64], [1]]),
        ([[1, True], [1, 2]], [[1, True], [1, 2]]),
        ([[[1, 2]], [[3, 4], [5, 6]]], [[[1, 2]], [[3, 4], [5, 6]]]),
        ([["a"], ["b", "c"], []], [["a"], ["b", "c"], []]),
        ([[{"role": "user", "n": 1}], [{"role": "bot"}]],) * 2,
        ([{}, {}], [{}, {}]),
        (
            [{"n": 1, "in": {"big": 2**60 + 1}}, {"s": "a"}, None],
            {
                "n": np.array([1, NAN, NAN]),
                "in": {"big": [2**60 + 1, None, None]},
                "s": [None, "a", None],
            },
        ),
        ([{f"word {n}": n for n in range(600)}, {f"other {n}": n for n in range(600)}],) * 2,
    ],
    ids=lambda value: f"{value!r:.30}".partition("<")[0],
)
def test_a_column_has_one_form_in_every_batch(tmp_path, values, expected):
    source = source_of(tmp_path, values)
    # A cache sends every sample through collation, and not by column.
    for options in ({}, {"cache": ladle.Cache("1MB")}):
        assert spelled(ladle.Loader(source, 9, **options).peek()["x"]) == spelled(expected)
        for row, data in enumerate(ladle.Loader(source, 1, **options)):
            assert spelled(data["x"]) == spelled(row_of(expected, row))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


def holds(got, stored):
    """Tell whether a row of a batch has the stored value. Python compares numbers exactly."""
    got = got.tolist() if isinstance(got, (np.ndarray, np.generic)) else got
    if isinstance(got, dict):
        stored = stored or {}
        return stored.keys() <= got.keys() and all(holds(got[key], stored.get(key)) for key in got)
    if isinstance(got, list):
        return len(got) == len(stored) and all(map(holds, got, stored))
    return got == stored or (stored is None and math.isnan(got))


def value_at(column, row):
    if isinstance(column, dict):
        return {name: value_at(own, row) for name, own in column.items()}
    return column[row]


@settings(max_examples=examples(60))
@given(st.lists(VALUES, min_size=1, max_size=4))
def test_any_values_arrive_however_the_files_divide_them(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("values")
    whole = ladle.Loader(source_of(folder, values), 9).peek()["x"]
    assert all(holds(value_at(whole, row), value) for row, value in enumerate(values))
    paths = [written(folder / f"{n}.jsonl", lines([{"x": x}])) for n, x in enumerate(values)]
    assert spelled(ladle.Loader(ladle.Jsonl(paths), 9).peek()["x"]) == spelled(whole)


def test_the_last_line_of_a_long_file_counts(tmp_path):
    source = source_of(tmp_path, [1] * 30_000 + [0.5])
    assert_same(source[0], {"id": np.int64(0), "x": np.float64(1)})


@every_worker
def test_tokens_are_padded(tmp_path, workers):
    rows = [{"ids": [5, 6, 7], "meta": {"a": 1}}, {"ids": []}, {"ids": [8]}, {"meta": {}}]
    path = written(tmp_path / "rows.jsonl", lines(rows))
    for columns in (["ids"], None):
        source, pad = ladle.Jsonl(path, columns), ladle.Pad(-1, mask=True)
        with ladle.Loader(source, 4, collate=pad, workers=workers) as loader:
            (data,) = loader
        assert_same(data["ids"], np.array([[5, 6, 7], [-1] * 3, [8, -1, -1], [-1] * 3]))
        assert data["attention_mask"].sum(1).tolist() == [3, 0, 1, 0]


def test_beside_parquet(tmp_path):
    rows = [{"text": "a", "ids": [1]}, {"text": "b", "ids": [2, 3]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    written(tmp_path / "rows.jsonl", lines(rows))
    both = ladle.Concat([ladle.open(tmp_path / f"rows.{end}") for end in ("jsonl", "parquet")])
    data = ladle.Loader(both, 4, collate=ladle.Pad()).peek()
    assert_same(data, {"text": list("abab"), "ids": np.array([[1, 0], [2, 3]] * 2)})


def test_choosing_columns(tmp_path):
    path = written(tmp_path / "rows.jsonl", lines([{"a": "x", "b": "y"}, {"c": "z", "a": "w"}]))
    assert list(ladle.Jsonl(path)[1].items()) == [("a", "w"), ("b", None), ("c", "z")]
    assert list(ladle.Jsonl(path, ["c", "a"])[1].items()) == [("c", "z"), ("a", "w")]
    with pytest.raises(ValueError, match=r"No line has the key 'd'\. They have 'a', 'b', 'c'"):
        ladle.Jsonl(path, ["d"])
    with pytest.raises(TypeError, match="Give a list"):
        ladle.Jsonl(path, "a")


def test_limits_on_nesting_and_columns(tmp_path):
    deep = [b'{"x":' + b"[" * n + b"1" + b"]" * n + b"}\n" for n in (48, 49, 100_000)]
    source = ladle.Jsonl(written(tmp_path / "deep.jsonl", b"".join(deep)))
    assert ladle.Loader(source, 1).peek()["x"].ndim == 49
    for row in (1, 2):
        refusal(source, row, f"line {row + 1} nests lists or objects more than 48 deep")
    wide = json.dumps(dict.fromkeys(range(10_001), 1)).encode()
    with pytest.raises(ladle.FormatError, match="over 10,000 different keys"):
        ladle.Jsonl(written(tmp_path / "wide.jsonl", wide))
