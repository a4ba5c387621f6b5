"""A block that cannot be decoded whole is refused before any memory is spent on it."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ladle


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
