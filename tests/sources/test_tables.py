"""Frames, Arrow tables, Hugging Face datasets and HDF5, given straight to a loader."""

import datetime
import decimal
import pickle

import datasets
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.columnar import assert_same, whole

import ladle
from ladle.fetch.cache.key import content_key
from ladle.sources.adapt import as_reader
from ladle.sources.memory import frame_columns
from ladle.sources.memory import hugging_face as columns_of_datasets
from ladle.sources.memory.dataset import Dataset

GRID = np.arange(12, dtype=np.int16).reshape(3, 2, 2)
MOMENTS = np.array(["2024-01-05T10", "NaT", "1999-12-31"], "M8[us]")


def ragged(*rows):
    return np.fromiter((row and np.array(row) for row in rows), object)


# Each Arrow column, and the batch that it gives.
COLUMNS = {
    "int": (pa.array([1, 2, 3], pa.int8()), np.array([1, 2, 3], np.int8)),
    "float": (pa.array([1, None, 3], pa.float32()), np.array([1, np.nan, 3], np.float32)),
    "bool": (pa.array([True, False, True]), np.array([True, False, True])),
    "int with a gap": (pa.array([1, 2, None]), np.array([1, 2, np.nan])),
    "bool with a gap": (pa.array([True, None, False]), np.array([1, np.nan, 0])),
    "nothing": (pa.nulls(3), np.full(3, np.nan)),
    "decimal": (pa.array([decimal.Decimal("1.25"), None, 2]), np.array([1.25, np.nan, 2])),
    "text": (pa.array(["a", None, "é"]), ["a", None, "é"]),
    "bytes": (pa.array([b"\0", b"", b"a\0"]), [b"\0", b"", b"a\0"]),
    "category": (pa.array(["b", "a", "b"]).dictionary_encode(), ["b", "a", "b"]),
    "time": (pa.array(MOMENTS).cast(pa.timestamp("us", "Asia/Tokyo")), MOMENTS),
    "date": (pa.array(MOMENTS.astype("M8[D]")), MOMENTS.astype("M8[D]")),
    "span": (pa.array(MOMENTS - MOMENTS[0]), MOMENTS - MOMENTS[0]),
    "vector": (pa.array([[1.0, 2], [3, 4], [5, 6]]), np.array([[1.0, 2], [3, 4], [5, 6]])),
    "with.dot": (pa.array([[1, 2], [3, None], [5, 6]]), np.array([[1, 2], [3, np.nan], [5, 6]])),
    "grid": (pa.array(GRID.tolist(), pa.list_(pa.list_(pa.int16(), 2), 2)), GRID),
    "tensor": (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), GRID),
    "tokens": (pa.array([[1], None, [2, 3]]), ragged([1], None, [2, 3])),
}
TABLE = pa.table({name: column for name, (column, _) in COLUMNS.items()})
EXPECTED = {name: batch for name, (_, batch) in COLUMNS.items()}


def as_parquet(table, folder):
    pq.write_table(table, folder / "a.parquet", row_group_size=2)
    return ladle.Parquet(folder)


KINDS = {
    "table": lambda table, folder: table,
    "record batch": lambda table, folder: table.to_batches()[0],
    "chunks": lambda table, folder: pa.concat_tables([table[:1], table[:0], table[1:]]),
    "slice": lambda table, folder: pa.concat_tables([table, table]).combine_chunks()[3:],
    "polars": lambda table, folder: pl.from_arrow(table),
    "pandas": lambda table, folder: table.to_pandas(types_mapper=pd.ArrowDtype).set_axis([9, 0, 4]),
    "parquet": as_parquet,
}


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_each_type_of_column(kind, workers, tmp_path):
    source = as_reader(KINDS[kind](TABLE, tmp_path))
    assert source.traits.layout is not None
    assert_same(whole(pickle.loads(pickle.dumps(source)), workers=workers), EXPECTED)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_collate_to_the_same_batch(kind, tmp_path):
    source = KINDS[kind](TABLE.drop_columns("tokens"), tmp_path)
    assert_same(whole(source, prepare=dict), whole(source))


def test_columns_too_large_to_join_are_read_in_their_chunks():
    for name, column in zip(TABLE.column_names, KINDS["chunks"](TABLE, None).columns, strict=True):
        assert_same(whole(frame_columns.arrow_column(column, name, joined_up_to=0)), EXPECTED[name])


@pytest.mark.parametrize("kind", ["table", "parquet"])
def test_nested_values_are_collated_like_any_sample(kind, tmp_path):
    rows = [
        {"words": ["a"] * n, "box": {"tag": "b", "x": n}, "at": datetime.time(n)} for n in (1, 2)
    ]
    assert_same(whole(KINDS[kind](pa.Table.from_pylist(rows), tmp_path)), whole(rows))


@pytest.mark.parametrize("kind", ["table", "parquet"])
def test_a_batch_is_the_callers_own(kind, tmp_path):
    source = as_reader(KINDS[kind](TABLE, tmp_path))
    batch = whole(source)
    for array in (batch["int"], batch["vector"], batch["tokens"][0]):
        array[:] = 0
    assert_same(whole(source), EXPECTED)


def test_pandas_own_types():
    frame = pd.DataFrame(
        {
            0: np.array([1, 2], np.float32),
            "text": ["a", None],
            "nullable": pd.array([1, None]),
            "category": pd.Categorical([5, 7]),
            "zone": pd.to_datetime(["2024-01-01 09:00"] * 2).tz_localize("Asia/Tokyo").as_unit("s"),
            "vector": [np.ones(2, np.float32)] * 2,
            "image": [np.eye(2)] * 2,
        },
        index=["x", "y"],
    )
    expected = {
        0: np.array([1, 2], np.float32),
        "text": ["a", None],
        "nullable": np.array([1, np.nan]),
        "category": np.array([5, 7]),
        "zone": np.array(["2024-01-01"] * 2, "M8[s]"),
        "vector": np.ones((2, 2), np.float32),
        "image": np.array([np.eye(2)] * 2),
    }
    assert_same(whole(frame), expected)
    assert_same(whole((frame[[0]], frame["category"])), ({0: expected[0]}, expected["category"]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        (pd.DataFrame({"a": pd.Series([], dtype=str)}), "is empty"),
        (pa.table({"a": [2**53 + 1, None]}), r"source\['a'\] does not fit float64"),
        (pl.LazyFrame({"a": [1]}), "collect"),
    ],
    ids=range(4),
)
def test_refused_frames(source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ladle.Loader(source, 1)


def test_text_columns_join_split_and_tell_states_apart():
    first, second = pa.table({"t": list("abc")}), pd.DataFrame({"t": list("de")})
    both = ladle.Concat([first, second])
    batch = next(ladle.Loader(both, 5, shuffle=True).batches())
    assert batch.data["t"] == ["abcde"[index] for index in batch.ids]
    part = ladle.split(both, [3, 2])[0]
    assert whole(part)["t"] == ["abcde"[index] for index in part.ids]
    with pytest.raises(ladle.StateError):
        ladle.Loader(first[::-1], 1).load_state_dict(ladle.Loader(first, 1).state_dict())


def test_text_reaches_workers_as_buffers_that_they_share():
    source = as_reader(
        pd.DataFrame({"path": pd.Series([f"{n:99}" for n in range(999)], dtype=object)})
    )
    assert len(pickle.dumps(source, 5, buffer_callback=[].append)) < 2000


class RowByRow:
    """Hides what kind of dataset this is."""

    def __init__(self, dataset):
        self.dataset = dataset
        self.__getitems__ = getattr(dataset, "__getitems__", None)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def assert_as_row_by_row(dataset, by_column, **options):
    assert (as_reader(dataset).traits.layout is not None) == by_column
    ours = ladle.Loader(dataset, 7, shuffle=True, **options)
    plain = ladle.Loader(RowByRow(dataset), 7, shuffle=True)
    assert ours.state_dict() == plain.state_dict()
    with ours:
        assert_same(list(ours), list(plain))


def hugging_face():
    numbers = np.arange(20)
    part = datasets.Dataset.from_dict(
        {
            "small": numbers.astype(np.int8),
            "single": (numbers / 7).astype(np.float32),
            "double": numbers / 7,
            "flag": numbers % 2 == 0,
            "label": numbers % 2,
            "tokens": [[n, n + 1] for n in range(20)],
            "grid": [[[n / 3] * 2] * 3 for n in range(20)],
            "text": list(map(str, numbers)),
        }
    ).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    return datasets.concatenate_datasets([part, part])


class Subclass(datasets.Dataset):
    def __getitems__(self, ids):
        return [self[index] for index in ids]


NUMERIC = ["small", "single", "double", "flag", "label", "tokens", "grid"]
HUGGING_FACE = {
    "plain": (lambda rows: rows, True),
    "shuffled and filtered": (lambda rows: rows.shuffle(0).select(range(3, 30)), True),
    "some columns": (lambda rows: rows.with_format(None, ["text", "small"]), True),
    "torch": (lambda rows: rows.with_format("torch"), True),
    "numpy": (lambda rows: rows.with_format("numpy", NUMERIC), True),
    "numpy and the rest": (lambda rows: rows.with_format("numpy", ["single"], True), True),
    "numpy with text": (lambda rows: rows.with_format("numpy"), False),
    "a dtype": (lambda rows: rows.with_format("numpy", NUMERIC, dtype=np.float16), False),
    "transform": (lambda rows: rows.with_transform(lambda b: {"n": b["small"]}), False),
    "gaps": (lambda rows: rows.add_column("gaps", [None, "a"] * 20), False),
    "subclass": (lambda rows: Subclass(rows.data), False),
}


@pytest.mark.parametrize("room", [0, columns_of_datasets._COPIED_BYTES])
@pytest.mark.parametrize("case", HUGGING_FACE)
def test_hugging_face_gives_the_batches_and_states_of_its_rows(case, room, monkeypatch):
    monkeypatch.setattr(columns_of_datasets, "_COPIED_BYTES", room)
    change, gathers = HUGGING_FACE[case]
    if case == "torch":
        import torch  # noqa: F401  If it is missing, Hugging Face raises no ImportError.
    assert_as_row_by_row(change(hugging_face()), gathers)


@pytest.mark.parametrize("format", [None, "numpy"])
def test_hugging_face_keeps_ragged_columns_ragged_unless_they_are_filtered(format):
    rows = datasets.Dataset.from_dict({"ids": [[1], [2], [3, 4]], "words": [["a"], [], None]})
    for batch in ladle.Loader(rows.with_format(format), 2):
        assert batch["ids"].dtype == object and len(batch["words"]) == len(batch["ids"])
    assert_same(whole(rows.select([1, 0]).with_format(format))["ids"], np.array([[2], [1]]))


def test_hugging_face_still_decodes_its_features():
    rows = datasets.Dataset.from_dict({"image": [Image.new("RGB", (2, 2))]})
    assert isinstance(whole(rows)["image"][0], Image.Image)


def test_hugging_face_in_processes_and_in_the_names_of_caches():
    rows = hugging_face()
    source = as_reader(rows)
    assert (type(source), source.cache_identity()) == (Dataset, [rows])
    key = content_key(source, "")
    assert_as_row_by_row(rows, True, workers=1)
    assert content_key(source, "") == key


def test_a_format_or_a_transform_can_be_set_after_the_loader_is_made():
    rows = hugging_face()
    loader = ladle.Loader(rows, 40)
    assert next(iter(loader))["single"].dtype == np.float64
    rows.set_format("numpy", ["single"])
    assert next(iter(loader))["single"].dtype == np.float32
    rows.set_transform(lambda batch: {"n": batch["small"]})
    assert list(next(iter(loader))) == ["n"]


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=str)
def test_hdf5_gives_the_batches_and_states_of_its_rows(mode, options, tmp_path):
    values = np.arange(600, dtype=np.float32).reshape(100, 3, 2)
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        file["odd"], file["plain"], file["flags"] = (
            np.ones(3, np.uint8),
            values,
            values[:, 0, 0] > 9,
        )
        file.create_dataset("packed", data=values, compression="gzip", chunks=(8, 3, 2))
        file.create_dataset("unwritten", (20, 2), np.int16, fillvalue=7)
        file["swapped"], file["words"] = values.astype(">f4"), ["a", "b"]
        file["group/x"], file["group/y"] = values, np.arange(100)
    with h5py.File(tmp_path / "a.h5", mode) as file:
        for name in ("odd", "plain", "flags", "packed", "unwritten", "swapped", "words"):
            assert_as_row_by_row(file[name], name not in ("swapped", "words"))
        assert_as_row_by_row(file["packed"], True, workers=ladle.Threads(2))
        assert_same(whole(file["group"]), {"x": values, "y": np.arange(100)})
        twice = whole(file["packed"], 4, order=Repeats())
        assert_same(twice, values[[90, 2, 90, 2]])


class Repeats:
    def ids(self, positions, this_pass):
        return np.where(positions % 2, 2, 90)


def test_microbatches_cut_lists_and_ragged_columns_by_row():
    batch = next(ladle.Loader(TABLE.select(["text", "tokens"]), 3).batches())
    last = list(batch.microbatches(2))[-1].data
    assert_same(last, {"text": ["é"], "tokens": ragged([2, 3])})


def test_pad_takes_ragged_columns():
    table = pa.table({"tokens": [[1], [2, 3]]})
    rows = [{"tokens": np.array(row)} for row in table["tokens"].to_pylist()]
    assert_same(whole(table, collate=ladle.Pad()), whole(rows, collate=ladle.Pad()))


def test_a_polars_frame_keeps_the_fingerprint_of_a_dataset():
    import polars

    state = ladle.Loader(range(40), 4).state_dict()
    assert ladle.Loader(polars.DataFrame({"x": range(40)}), 4).state_dict() == state
