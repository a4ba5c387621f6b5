"""`ladle inspect`, on each format, whole and damaged."""

import gzip
import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.commands import facts, ladle_command, refusal
from support.records import example, npy, record, records, tar, written

from ladle.sources.io.files import File


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def jpeg(height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


def schema(path):
    """The format, count and fields, which must not depend on --verify."""
    found = facts(f"inspect {path}")
    assert facts(f"inspect {path} --verify") == found | {"verified": True}
    assert found["damage"] == [] and ladle_command(f"inspect {path}").status == 0
    fields = {field["name"]: (field["dtype"], field["shape"]) for field in found["schema"]}
    return found["format"], found["samples"], fields


def lost(path):
    """The first id and the number of samples of each fault."""
    return [(one["id"], one["samples"]) for one in facts(f"inspect {path} --verify", 1)["damage"]]


def test_npy(tmp_path):
    for name in "ab":
        np.save(name, np.zeros((50, 2, 3), np.float32))
    assert schema("a.npy b.npy") == ("Npy", 100, {"array": ("float32", [2, 3])})
    found = facts("inspect .")
    assert (found["files"], found["sample_bytes"]) == (2, 24)
    assert found["file_bytes"] == 2 * os.path.getsize("a.npy")
    written(tmp_path / "a.npy", npy(np.zeros(50))[:-1])
    assert "cut short" in refusal("inspect a.npy", 1)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    for name in "ab":
        save(name, x=np.random.default_rng(0).random((900, 4)), y=np.arange(900))
    assert schema(".") == ("Npy", 1800, {"x": ("float64", [4]), "y": ("int64", [])})
    flip(tmp_path / "b.npz", 20_000)
    assert lost(".") == [(900, 900)]


def test_parquet(tmp_path):
    # Only the last row shows that the lists vary.
    table = pa.table({"tokens": [[1, 2]] * 2999 + [[1]], "text": ["é"] * 3000})
    pq.write_table(table, "t.parquet", row_group_size=1000, write_page_checksum=True)
    fields = {"tokens": ("int64", [None]), "text": ("str", [])}
    assert schema("t.parquet") == ("Parquet", 3000, fields)
    chunk = pq.read_metadata("t.parquet").row_group(2).column(0)
    flip(tmp_path / "t.parquet", chunk.dictionary_page_offset + chunk.total_compressed_size - 1)
    assert facts("inspect t.parquet")["damage"] == []
    assert lost("t.parquet") == [(2000, 1000)]


def test_csv(tmp_path):
    rows = [f"{row};x" for row in range(200)]
    (tmp_path / "t.csv").write_text("\n".join(["n;word", *rows]))
    assert schema("t.csv") == ("Csv", 200, {"n": ("int64", []), "word": ("str", [])})
    chosen = "t.csv -o delimiter=';' -o \"dtypes={'n': 'float32'}\" -o \"columns=['n']\""
    assert schema(chosen)[2] == {"n": ("float32", [])}
    rows[70] = rows[71] = rows[199] = "1;2;3"
    (tmp_path / "t.csv").write_text("\n".join(["n;word", *rows]))
    assert lost("t.csv") == [(70, 1), (71, 1), (199, 1)]


def test_images(tmp_path):
    for row in range(70):
        folder = tmp_path / ("cat" if row < 30 else "dog")
        folder.mkdir(exist_ok=True)
        written(folder / f"{row:02}.jpg", jpeg(16, 16 + row))
    fields = {"image": ("uint8", [16, None, 3]), "label": ("int", [])}
    assert schema(".") == ("ImageFolder", 70, fields)
    assert facts("inspect .")["classes"] == {"cat": 30, "dog": 40}
    written(tmp_path / "dog/69.jpg", jpeg(40, 40)[:900])
    for options in ("", "-o crop=16", "-o decode=False"):
        (fault,) = facts(f"inspect . --verify {options}", 1)["damage"]
        assert (fault["id"], fault["path"]) == (69, str(tmp_path / "dog/69.jpg"))


def test_tar(tmp_path):
    sample = {"cls": b"3", "npy": npy(np.zeros(3))}
    members = [(f"{n}.{kind}", data) for n in range(40) for kind, data in sample.items()]
    written(tmp_path / "a.tar", tar(members))
    fields = {"__key__": ("str", []), "cls": ("int", []), "npy": ("float64", [3])}
    assert schema("a.tar") == ("Tar", 40, fields)
    members[-2] = "39.cls", b"three"
    written(tmp_path / "a.tar", tar(members))
    assert lost("a.tar") == [(39, 1)]


def test_tfrecords(tmp_path):
    rows = [example({"id": n, "name": b"x", "v": [0.5] * (1 + n // 49)}) for n in range(50)]
    path = written(tmp_path / "a.tfrecord", records(rows))
    fields = {"id": ("int64", []), "name": ("bytes", []), "v": ("float32", [None])}
    assert schema("a.tfrecord") == ("TFRecords", 50, fields)
    assert schema("a.tfrecord -o features=bytes")[2] == {"record": ("bytes", [])}
    each = len(record(rows[0]))
    flip(path, 5 * each + 20)
    written(path, path.read_bytes()[:-3])
    assert lost("a.tfrecord") == [(5, 1), (49, 1)]
    done = ladle_command("inspect a.tfrecord")
    assert f"Sample 5: In {path}, at byte {5 * each}: " in done.out
    assert (done.status, done.err) == (
        1,
        f"Error: At least 2 of 50 samples are damaged, the first in {path}.\n",
    )


def test_sequences_and_empty_files(tmp_path):
    written(tmp_path / "a", records([example({}, {"xy": [[1, 2]] * steps}) for steps in (1, 3)]))
    assert schema("a")[2] == {"xy": ("int64", [None, 2])}
    written(tmp_path / "b.tfrecord", b"")
    assert schema("b.tfrecord") == ("TFRecords", 0, {})


def test_verify_reads_past_a_kept_index(tmp_path, monkeypatch):
    data = gzip.compress(tar([(f"{n}.bin", b"abc" * 99) for n in range(3)]), compresslevel=0)
    path = written(tmp_path / "a.tar.gz", data)
    before, cache = os.stat(path), os.environ["LADLE_CACHE_DIR"]
    found = File.local(str(path))
    assert facts("inspect a.tar.gz")["damage"] == []
    # As a disk rots: no date changes.
    flip(path, data.index(b"abc"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    monkeypatch.setattr(File, "local", lambda path: found)
    assert facts("inspect a.tar.gz")["damage"] == []
    assert lost("a.tar.gz") and os.environ["LADLE_CACHE_DIR"] == cache


def test_many_faults_are_cut_short(tmp_path):
    written(tmp_path / "a.tar", tar([(f"{n}.cls", b"?") for n in range(12)]))
    done = ladle_command("inspect a.tar --verify")
    assert done.out.count("cannot be decoded") == 10 and "2 more faults" in done.out
    assert "cannot be decoded" in refusal("plan a.tar --batch-size 2", 1)


def test_names_stay_text():
    pq.write_table(pa.table({"[bold]a[/bold] :smile:": [1], "\x1b[31mb\n": [2]}), "t.parquet")
    out = ladle_command("inspect t.parquet").out
    assert "[bold]a[/bold] :smile:" in out and r"\x1b[31mb\n" in out and "\x1b" not in out


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_line(tmp_path):
    written(tmp_path / "t.csv", "a,b\n1,łódź\n2,żółć\n".encode("cp1250"))
    done = ladle_command("inspect t.csv")
    assert done.status == 0 and done.err.startswith("Warning: ") and done.err.count("\n") == 1


def test_refusals(tmp_path):
    np.save("a", np.zeros(3))
    written(tmp_path / "notes.bin", b"Nothing that Ladle reads.")
    assert "No files were found" in refusal("inspect 'absent-*'", 1)
    assert "neither the name nor the contents" in refusal("inspect notes.bin", 1)
    assert "delimiter" in refusal("inspect a.npy -o delimiter=,", 1)
    assert "NAME=VALUE" in refusal("inspect a.npy -o delimiter", 2)
    assert "PATH" in refusal("inspect", 2)
