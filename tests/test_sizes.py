"""Input past the limits of docs/limits.md is refused before its memory or time is spent."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ladle
from ladle import Loader

PAST_THE_LIMIT = {
    "100,000 times": lambda: Loader(range(9), 10**12, epoch_length=ladle.Steps(1)),
    "times the whole source": lambda: Loader(range(9), 10**12, last="pad"),
    "2,147,483,648": lambda: Loader(range(2**62), 2**31 + 1).peek(),
    "shuffle_buffer": lambda: ladle.Stream(range(9), shuffle_buffer=10**8 + 1),
    "multiple_of": lambda: ladle.Pad(multiple_of=10**8 + 1),
    "100,?000,?000": lambda: ladle.Draws(10**8 + 1),
    "16,?384": lambda: ladle.Threads(16_385),
}


@pytest.mark.parametrize("words", PAST_THE_LIMIT)
def test_an_argument_past_its_limit_is_refused(words):
    with pytest.raises(ValueError, match=words):
        PAST_THE_LIMIT[words]()


def test_a_huge_batch_size_is_fine_where_the_epoch_is_short():
    assert Loader(np.arange(9), 10**12).peek().tolist() == list(range(9))


def test_a_compressed_array_larger_than_memory_is_refused(tmp_path):
    header = io.BytesIO()
    shape = {"descr": "<f8", "fortran_order": False, "shape": (2**42,)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.getinfo("x.npy").file_size += 8 * 2**42
    with pytest.raises(ladle.FormatError, match=r"a\.npz: 32,768\.0 GiB would have to be decoded"):
        ladle.Npy(tmp_path / "a.npz")


def test_a_row_group_larger_than_memory_is_refused(tmp_path, monkeypatch):
    table = pa.table({"x": np.zeros(2**17)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2**16)
    pq.write_table(table, tmp_path / "b.parquet")
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 200}.get)
    assert len(ladle.Parquet(tmp_path / "a.parquet")) == 2**17
    with pytest.raises(ladle.FormatError, match=r"b\.parquet.*Write smaller row groups"):
        ladle.Parquet(tmp_path)
