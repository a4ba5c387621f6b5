"""Compressed fields of tar shards, and the limits on what a sample unpacks to."""

import gzip
import io
import json
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
from PIL import Image
from support import assert_same
from support.records import npy, refusal, tar, written

import ladle


@pytest.fixture
def source(tmp_path):
    def made(fields, *given, **options):
        data = tar((f"a.{field}", value) for field, value in fields.items())
        return ladle.Tar(written(tmp_path / "x.tar", data), *given, **options)

    return made


def npz(**arrays):
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def png(pixels):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def test_compressed_fields(source):
    array = np.arange(6, dtype=np.uint8).reshape(2, 3)
    plain = {"txt.gz": "é".encode(), "json.gz": b'{"a": [1]}', "cls.gz": b"7", "gz": b"x"}
    plain |= {"npy.gz": npy(array), "seg.png.gz": png(array), "nii.gz": b"y"}
    # A gzip file may have several members.
    packed = {key: gzip.compress(own[:1]) + gzip.compress(own[1:]) for key, own in plain.items()}
    decoded = {"txt.gz": "é", "json.gz": {"a": [1]}, "cls.gz": 7, "npy.gz": array}
    decoded |= {"seg.png.gz": array[..., None]}
    key = {"__key__": "a"}
    assert_same(source(packed, decompress=True, channels=1)[0], key | plain | decoded)
    assert source(packed, decompress=True, decode=False)[0] == key | plain
    assert source(packed, decompress=False)[0] == source(packed, decode=False)[0] == key | packed
    with pytest.warns(UserWarning, match="'cls.gz' is left as compressed.*decompress=True"):
        assert source(packed)[0] == key | packed
    assert source(packed | {"cls": b"1"}, ["cls"])[0] == {"cls": 1}
    for data in (b"plain text", packed["txt.gz"][:-3]):
        refusal(source({"txt.gz": data}, decompress=True), 0, "txt.gz cannot be decoded")


def test_arrays_of_every_layout(source):
    grid = np.arange(6).reshape(2, 3)
    for array in (grid, np.asfortranarray(grid), grid.astype(">f4"), grid[:0], np.array("é")):
        sample = source({"npy": npy(array), "npz": npz(x=array)})[0]
        for got in (sample["npy"], sample["npz"]["x"]):
            assert (got.dtype, got.shape, got.tolist()) == (
                array.dtype,
                array.shape,
                array.tolist(),
            )
            assert got.flags.writeable
    records = np.ones(2, [("重", "i2")])
    np.lib.format.write_array(stream := io.BytesIO(), records, (3, 0))
    assert source({"npy": stream.getvalue()})[0]["npy"].dtype == records.dtype


def test_the_limit_holds_for_what_a_sample_unpacks_to(source):
    part, large = np.zeros(400_000, np.uint8), np.zeros(2**24, np.uint8)
    header = {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(promise := io.BytesIO(), header)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("x.npy", promise.getvalue())
    with zipfile.ZipFile(understated := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("x.npy", npy(large))
        writer.getinfo("x.npy").file_size = 1000
    two = {"npz": npz(x=part), "bin.gz": gzip.compress(part)}
    assert len(source(two, decompress=True, max_sample_size="1MB")[0]["bin.gz"]) == len(part)
    for fields, message in (
        ({"npz": npz(x=large)}, "max_sample_size"),
        ({"npz": npz(x=part, y=part, z=part)}, "max_sample_size"),
        ({"bin.gz": gzip.compress(large, 1)}, "max_sample_size"),
        (two | {"bin": part.tobytes()}, "max_sample_size"),
        ({"npy": promise.getvalue()}, "promises 8,796,093,022,208 bytes"),
        ({"npz": archive.getvalue()}, "promises"),
        ({"npz": understated.getvalue()}, "CRC"),
    ):
        shard = source(fields, decompress=True, max_sample_size="1MB")
        tracemalloc.start()
        try:
            refusal(shard, 0, message)
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()


def test_the_images_of_a_sample_are_limited_together(source):
    frames = {f"{index}.png": png(np.zeros((200, 200), np.uint8)) for index in range(12)}
    assert len(source(frames, max_sample_size="1MB")[0]) == 13
    refusal(source(frames, max_sample_size="1MB", max_pixels=40_000), 0, "images decode to over")


def test_the_depth_of_json(source):
    wide = json.dumps([{"a": '[{\\"[', "b": "\\"}] * 200 + ["[" * 200])
    for text in (wide, "[" * 100 + "]" * 100):
        for encoding in ("utf-8", "utf-8-sig", "utf-16"):
            assert source({"json": text.encode(encoding)})[0]["json"] == json.loads(text)
    for text in ("[" * 101 + "]" * 101, '{"]":' * 100_000):
        refusal(source({"json": text.encode()}), 0, "nested more than 100 deep")


def test_a_sample_of_many_fields(source):
    fields = {f"{index}.cls": b"%d" % index for index in range(2000)}
    assert list(source(fields, list(fields))[0].values()) == list(range(2000))


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_length_of_names(format, tmp_path):
    def opened(length):
        data = tar([("a" * (length - 4) + ".cls", b"1")], format)
        return ladle.Tar(written(tmp_path / "x.tar", data))

    assert opened(4096)[0]["cls"] == 1
    for length in (4097, 2**21):
        with pytest.raises(ladle.FormatError, match="over 4,096 characters"):
            opened(length)
