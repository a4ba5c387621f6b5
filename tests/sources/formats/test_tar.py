"""WebDataset shards, as Python's tarfile and GNU tar write them."""

import gzip
import io
import subprocess
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import assert_same
from support.records import npy, refusal, rest, tar, written

import ladle

MEMBERS = [
    (f"{index:03}.{field}", data)
    for index in range(10)
    for field, data in (("cls", b"%d\n" % index), ("bin", bytes([index + 1]) * 600))
]
DATA = tar(MEMBERS)
SIZE = 5 * 512


@pytest.fixture
def source(tmp_path):
    return lambda data, *given, **options: ladle.Tar(
        written(tmp_path / "x", data), *given, **options
    )


def png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return stream.getvalue()


def test_decoding(source):
    grey, both = np.arange(6, dtype=np.uint8).reshape(2, 3), io.BytesIO()
    np.savez(both, a=grey)
    fields = {
        "seg.PNG": png(grey),
        "cls": b"7",
        "txt": "é".encode(),
        "json": b'{"a": [1]}',
        "npy": npy(grey),
        "npz": both.getvalue(),
        "pickle": b"left alone",
        "empty": b"",
    }
    data = tar((f"v1.0/key.{field}", value) for field, value in fields.items())
    expected = {
        "__key__": "v1.0/key",
        "seg.png": np.dstack([grey] * 3),
        "cls": 7,
        "txt": "é",
        "json": {"a": [1]},
        "npy": grey,
        "npz": {"a": grey},
        "pickle": b"left alone",
        "empty": b"",
    }
    assert_same(source(data)[0], expected)
    assert source(data, decode=False)[0]["cls"] == b"7"
    assert_same(source(data, ["seg.png"], channels=None)[0], {"seg.png": grey[..., None]})
    refusal(source(data, max_pixels=5), 0, r"key\.seg\.png cannot be decoded.*max_pixels=5")
    refusal(source(tar([("a.cls", b"cat")])), 0, "a.cls cannot be decoded")
    refusal(source(tar([("a.npy", npy(np.array([None])))])), 0, "allow_pickle")


def test_choosing_fields(source):
    data = tar([("a.txt", b"1"), ("a.cls", b"1"), ("b.text", b"2"), ("b.cls", b"2"), ("c.id", b"")])
    chosen = source(data, {"words": "txt;TEXT", "label": ".cls", "key": "__key__"})
    expected = {"words": ["1", "2"], "label": np.array([1, 2]), "key": ["a", "b"]}
    assert_same(ladle.Loader(chosen, 2).peek(), expected)
    refusal(chosen, 2, "the sample c has no field 'txt;text'")
    for options, message in (
        ({"fields": ["jpg"]}, "No sample has the field 'jpg'. Use one of"),
        ({"fields": "txt"}, "Give a list of extensions"),
        ({"fields": {}}, "fields is empty"),
        ({"channels": 2}, "channels is 2"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            source(data, **options)


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_formats(source, format, pack):
    keys = ["short", "folder/" * 20 + "long", "žluť"]
    members = [(f"{key}.{field}", key.encode()) for key in keys for field in ("a", "b")]
    members[1:1] = [("._short.b", b"Finder"), ("README", b"?"), ("__meta__/x.json", b"")]
    shard = source(pack(tar(members, format) * 2))
    expected = [{"__key__": key, "a": key.encode(), "b": key.encode()} for key in keys]
    assert [shard[index] for index in range(len(shard))] == expected * 2


def test_shards_from_gnu_tar(tmp_path):
    (files := tmp_path / "files").mkdir()
    for name, data in MEMBERS:
        written(files / name, data)
    (files / "010.cls").symlink_to("009.cls")
    for number in (9, 10):
        command = ["tar", "-czf", f"shard-{number:02}.tgz", "files"]
        names = sorted(f"files/{path.name}" for path in files.iterdir())
        subprocess.run([*command[:3], "--no-recursion", "files", *names], cwd=tmp_path, check=True)
    for paths in (tmp_path, f"{tmp_path}/shard-{{09..10}}.tgz"):
        source = ladle.Tar(paths)
        assert len(source) == 22 and source[14]["__key__"] == "files/003"
    refusal(source, 10, r"010\.cls is a link")


def flipped(at):
    return DATA[:at] + bytes([DATA[at] ^ 1]) + DATA[at + 1 :]


DAMAGE = {
    "first header": (flipped(4 * SIZE + 1), [4], "header does not match"),
    "second header": (flipped(4 * SIZE + 1024 + 130), [4], "header does not match"),
    "start": (flipped(0), [0], "header does not match"),
    "zeros": (DATA[: 4 * SIZE] + bytes(512) + DATA[4 * SIZE + 512 :], [4], "header does not"),
    "cut data": (DATA[: 9 * SIZE + 1600], [9], "ends inside a member"),
    "cut header": (DATA[: 9 * SIZE + 1100], [9], "ends inside a header"),
    "cut between members": (DATA[: 9 * SIZE + 1024], [9], "before its closing blocks"),
    "cut between samples": (DATA[: 8 * SIZE], [8, 9], "before its closing blocks"),
    "cut gzip": (gzip.compress(DATA, 0)[: 9 * SIZE + 1600], [9], "gzip stream is cut short inside"),
    "cut trailer": (gzip.compress(DATA)[:-3], [10], "gzip stream is cut short"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage(source, name):
    data, lost, message = DAMAGE[name]
    shard = source(data)
    assert refusal(shard, lost[0], message).offset >= lost[0] * SIZE
    values, errors = rest(shard, "cls")
    assert values == [index for index in range(10) if index not in lost] and len(errors) == 1


def test_limits_and_wrong_files(source):
    refusal(source(DATA, max_sample_size=2000), 0, "2,136 bytes, and max_sample_size is 2,000")
    assert len(source(tar([]))) == 0
    for data, message in (
        (b"text" * 500, "not a tar file"),
        (gzip.compress(b"text"), "not a tar file"),
        (b"BZh91AY&SY", "compressed with bzip2"),
        (tar(sorted(MEMBERS, key=lambda member: member[0][-3:])), "000 do not follow one another"),
    ):
        with pytest.raises(ladle.FormatError, match=message):
            source(data)
