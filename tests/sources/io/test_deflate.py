"""Inflating from a point in the middle of a stream."""

import zlib

import numpy as np
import pytest
from support.records import records, written

import ladle
from ladle.sources.io import files, libz
from ladle.sources.io.deflate import Points, inflate

pytestmark = pytest.mark.skipif(libz.library() is None, reason="Points need the system's zlib.")


def test_points_at_every_bit_of_a_byte():
    rng, packer = np.random.default_rng(0), zlib.compressobj(6, wbits=31, memLevel=1)
    # Noise is kept in stored blocks, which must find the bytes aligned as they were written.
    data = b"".join(rng.integers(0, most, 2000, np.uint8).tobytes() for most in [4, 256] * 30)
    stored, points = packer.compress(data) + packer.flush(), Points(999, mid_byte=True)
    assert b"".join(inflate(iter([stored]), "gzip", noted=points)) == data
    assert {point.bit for point in points.kept} == set(range(8))
    for point in points.kept:
        rest = inflate(iter([stored[point.stored :]]), "gzip", point)
        assert b"".join(rest) == data[point.inflated :]


def test_a_block_reads_little_more_than_its_own_bytes(tmp_path, monkeypatch):
    rng, packer = np.random.default_rng(0), zlib.compressobj(1, wbits=31, memLevel=5)
    rows = [rng.integers(0, 4, 2**16, np.uint8).tobytes() for _ in range(8)] * 40
    stored = packer.compress(records(rows)) + packer.flush()
    source = ladle.TFRecords(written(tmp_path / "file", stored), bytes)
    lengths, read = [], files.File.read

    def counted(*arguments):
        lengths.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(files.File, "read", counted)
    assert list(source) == rows
    assert len(stored) <= sum(lengths) < 1.03 * len(stored)
