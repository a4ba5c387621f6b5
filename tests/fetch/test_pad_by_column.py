"""`Pad` on tables works by column, and gives what padding row by row gives."""

import pickle
from collections import namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.columnar import assert_same, whole

import ladle
from ladle.sources.formats.tabular import Tabular
from ladle.sources.memory.array import Array
from ladle.sources.memory.frame_columns import ArrowColumn
from ladle.sources.schema import ragged
from ladle.sources.schema.ragged import Ragged

ROWS = 40
Pair = namedtuple("Pair", "table grid")


def table():
    rng = np.random.default_rng(0)
    lists = [None if n == 5 else list(range(n, 2 * n)) for n in rng.integers(8, size=ROWS).tolist()]
    columns = {
        "input_ids": pa.array(lists, pa.list_(pa.int32())),
        "label": np.arange(ROWS),
        "flags": [[n % 2 == 0] * (n % 3) for n in range(ROWS)],
        "holes": [[n, None][: n % 3] for n in range(ROWS)],
        "vector": [[n / 2] * 3 for n in range(ROWS)],
        "text": list(map(str, range(ROWS))),
    }
    return pa.table(columns)


def parquet(folder):
    pq.write_table(table(), folder / "a.parquet", row_group_size=7)
    return ladle.Parquet(folder, shuffle_window=6000)


SOURCES = {
    "parquet": parquet,
    "arrow": lambda folder: pa.concat_tables([table()[:9], table()[9:]]),
    "concat": lambda folder: ladle.Concat([parquet(folder), table()]),
    "split": lambda folder: ladle.split(parquet(folder), [0.8, 0.2])[0],
    "tuple": lambda folder: Pair(parquet(folder), np.ones((ROWS, 3, 2), np.int8)),
}
OPTIONS = [
    {"collate": ladle.Pad(mask=True)},
    {"collate": ladle.Pad(1, side="left", multiple_of=4), "last": "pad"},
    {"collate": ladle.Pad(), "workers": ladle.Threads(2), "draws": ladle.Draws(2)},
    {"collate": ladle.Pad(length=9, multiple_of=2, mask=True, lengths=True)},
    {"collate": ladle.Pad(1, axis=-1, length=8, side="left", mask=True, lengths=True)},
    {"collate": ladle.Pad(axis=(0,), lengths=True), "draws": ladle.Draws(2)},
]


class ByRow(ladle.Pad):
    """A subclass is given samples, as any `collate` is."""


def batches(source, **options):
    with ladle.Loader(source, 7, shuffle=True, **options) as loader:
        return [(batch.data, batch.draws, batch.ids) for batch in loader.batches()]


def forbid_samples(monkeypatch):
    for kind in (Tabular, ArrowColumn, Array):
        monkeypatch.setattr(kind, "read_many", None)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize("kind", SOURCES)
def test_columns_pad_as_their_rows_do(kind, options, tmp_path, monkeypatch):
    source = SOURCES[kind](tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("ladle.fetch.samples.spec.PipelineSpec.pads_columns", False)
        expected = batches(source, **options)
    forbid_samples(monkeypatch)
    assert_same(batches(source, **options), expected)
    monkeypatch.setattr(ragged, "kernel", None)
    assert_same(batches(source, **options), expected)


def test_plain_iteration_pads_as_batches_do(tmp_path):
    source, pad = parquet(tmp_path), ladle.Pad(mask=True)
    expected = [data for data, _, _ in batches(source, collate=pad)]
    assert_same(list(ladle.Loader(source, 7, shuffle=True, collate=pad)), expected)


def test_values_and_masks_by_field_in_processes(tmp_path):
    source, values = parquet(tmp_path), {"input_ids": -100, "holes": None}
    got = whole(source, collate=ladle.Pad(values, mask=["flags", "vector"]), workers=1)
    expected = whole(source, collate=ByRow(values | {"holes": 0}, mask=["flags", "vector"]))
    assert_same(got, expected | {"holes": whole(source)["holes"]})


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)], ids=str)
def test_a_damaged_row_group_is_skipped(workers, tmp_path):
    parquet(tmp_path)
    data = bytearray((path := tmp_path / "a.parquet").read_bytes())
    data[pq.read_metadata(path).row_group(1).column(1).dictionary_page_offset] ^= 0xFF
    path.write_bytes(data)
    options = {"collate": ladle.Pad(), "on_error": "skip", "max_errors": 99, "workers": workers}
    expected = whole(table().take([*range(7), *range(14, ROWS)]), collate=ladle.Pad())
    assert_same(whole(ladle.Parquet(path), **options), expected)


def test_rows_travel_without_their_block_and_stay_within_it():
    rows = Ragged.of(np.arange(10_000), np.full(100, 100), np.zeros(100, bool))[[7, 3]]
    pickled = pickle.dumps(rows)
    assert len(pickled) < 2500
    assert_same(pickle.loads(pickled)[1], np.arange(300, 400))
    for start, place in [(9901, 0), (-2, 0), (0, 101), (0, -1)]:
        rows.starts[0] = start
        with pytest.raises(ValueError, match="do not fit"):
            rows.copy_to(np.empty(200, np.int64), np.array([place, 0]))
