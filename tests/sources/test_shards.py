"""What readers share: finding files, indexes, and reading in blocks."""

import gzip
import io
import os
import pickle
import sys
import weakref
import zlib
from pathlib import Path

import numpy as np
import pytest
from support import GOLDEN, flat, ids_of, run
from support.records import records, tar, written

import ladle
from ladle._extras import require
from ladle.sources.adapt import as_reader
from ladle.sources.blocks import record_files as shards
from ladle.sources.io import files, indexes, libz, progress
from ladle.sources.io.paths import find
from ladle.sources.reader import fingerprint


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LADLE_CACHE_DIR", str(folder))
    return folder / "indexes"


@pytest.fixture
def reads(monkeypatch):
    """The length of each read from a file."""
    lengths, read = [], files.File.read

    def counted(*arguments):
        lengths.append(len(data := read(*arguments)))
        return data

    monkeypatch.setattr(files.File, "read", counted)
    return lengths


def test_finding(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for name in ("b1", "a2", "a1", "[a]1", ".hidden", "_SUCCESS", "in/c1"):
        written(tmp_path / name, b"")
    monkeypatch.chdir(tmp_path)

    def names(paths, **options):
        return " ".join(os.path.relpath(file.path) for file in find(paths, **options))

    assert names(".") == "[a]1 a1 a2 b1"
    assert names(tmp_path, deep=True, wanted=lambda name: name > "b") == "b1 in/c1"
    assert names(["b1", "a*", Path("in")]) == "b1 a1 a2 in/c1"
    assert names("**/[bc]1") == "b1 in/c1"
    assert names({"b1", "[a]1", f"file://{tmp_path}/a1"}) == "[a]1 b1 a1"
    assert names("a{1..2}") == "a1 a2"
    for paths, error, message in (
        ("*.tfrecord", FileNotFoundError, r"No TFRecord files were found at '\*.tfrecord'"),
        (["a1", "a{2..3}"], FileNotFoundError, "'a3'"),
        ([], ValueError, "list of paths is empty"),
        ("", ValueError, "path is empty"),
        (None, TypeError, "not None"),
    ):
        with pytest.raises(error, match=message):
            ladle.TFRecords(paths)


def test_a_missing_extra_names_its_command():
    with pytest.raises(
        ModuleNotFoundError, match=r"Reading needs absent.*pip install '\.\[some\]'"
    ):
        require("absent.module", "some", "Reading")


def test_an_index_is_built_once(tmp_path, cache, reads):
    path = written(tmp_path / "file", records([{"x": 1}, {"x": 2}]))
    ladle.TFRecords(path)
    (index,) = cache.iterdir()
    assert reads and os.listdir(tmp_path) == ["file"]
    reads.clear()
    assert len(ladle.TFRecords(path)) == 2 and not reads
    whole = index.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-20] + b"\xff" + whole[-19:], b"LADLEI99" + whole[8:]):
        index.write_bytes(damaged)
        assert ladle.TFRecords(path)[1] == {"x": 2} and index.read_bytes() == whole


def test_a_file_of_the_same_size_and_time_is_still_new(tmp_path):
    path = written(tmp_path / "file", records([b"ab", b""]))
    ladle.TFRecords(path, bytes)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        os.utime(written(path, records([b"", b"ab"])), ns=(0, before.st_mtime_ns))
    assert ladle.TFRecords(path, bytes)[1] == b"ab"


def test_a_cache_folder_that_cannot_be_written(tmp_path, monkeypatch):
    path = written(tmp_path / "file", records([{"x": 1}]))
    monkeypatch.setenv("LADLE_CACHE_DIR", str(path / "below a file"))
    with pytest.warns(UserWarning, match="Set LADLE_CACHE_DIR"):
        assert ladle.TFRecords(path)[0] == {"x": 1}


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar(tmp_path, monkeypatch, terminal):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.isatty = lambda: terminal
    ladle.TFRecords([written(tmp_path / name, records([{"x": 1}])) for name in "ab"])
    shown = sys.stderr.getvalue()
    assert "Indexing 2 files" in shown and "100%" in shown if terminal else not shown


@pytest.mark.parametrize(
    ("name", "reader", "sample"),
    [
        ("tfrecord", ladle.TFRecords, {"id": 2, "text": b"c"}),
        ("tar", ladle.Tar, {"__key__": "c", "cls": 2}),
    ],
)
def test_golden_indexes(cache, reads, name, reader, sample):
    """A released index is what is built today, and is used as it stands."""
    (file,) = find(GOLDEN / f"three.{name}.gz")
    reader([file])
    (place,) = cache.iterdir()
    built = place.read_bytes()
    _, golden = indexes.decode((GOLDEN / f"{name}-1.index").read_bytes())
    assert indexes.encode(golden, file) == built
    reads.clear()
    source = reader([file])
    assert not reads and source[2] == sample
    assert fingerprint(as_reader(source)) == {"tfrecord": 3415571795, "tar": 1543413295}[name]


def test_ten_thousand_shards(tmp_path):
    for number in range(10_000):
        written(tmp_path / f"{number:05}.tfrecord", records([{"id": number}]))
    for number in range(300):
        written(tmp_path / f"{number:05}.tar", tar([("a.id", b"%d" % number)]))
    code = """
        import resource, ladle
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for source in (ladle.TFRecords("*.tfrecord"), ladle.Tar("*.tar")):
            loader = ladle.Loader(source, 500, shuffle=True, workers=ladle.Threads(2))
            print(len({int(index) for data in loader for index in data["id"]}))
    """
    assert run(tmp_path, code, LADLE_CACHE_DIR="cache").split() == ["10000", "300"]


def test_maps_are_bounded(tmp_path, monkeypatch):
    for module in (files, shards):
        monkeypatch.setattr(module, "MOST_MAPS", 5)
    monkeypatch.setattr(files, "_maps", type(files._maps)())
    made, map_file = [], files.File.map

    def watched(file):
        made.append(weakref.ref(mapped := map_file(file)))
        return mapped

    monkeypatch.setattr(files.File, "map", watched)
    source = ladle.TFRecords([written(tmp_path / f"{n}", records([{"id": n}])) for n in range(40)])
    assert ladle.Loader(source, 40).peek()["id"].tolist() == list(range(40))
    assert len(made) >= 40 and len({id(one()) for one in made if one() is not None}) <= 5
    assert pickle.loads(pickle.dumps(source))[39] == {"id": 39}


@pytest.fixture(scope="module")
def long_file():
    """48 MB, in which each record starts with its number."""
    rng = np.random.default_rng(0)
    noise = rng.integers(16, size=(1200, 40_000), dtype=np.uint8)
    return records(b"%04d" % number + row.tobytes() for number, row in enumerate(noise))


@pytest.mark.parametrize("bits", [31, 15], ids=["gzip", "zlib"])
def test_a_long_compressed_file_is_entered_in_the_middle(tmp_path, long_file, reads, bits):
    members = [
        zlib.compress(part, 1, bits) for part in (long_file[: 2**24 + 9], long_file[2**24 + 9 :])
    ]
    path = written(tmp_path / "file", b"".join(members))
    source, size = ladle.TFRecords(path, bytes, shuffle_window="16MiB"), path.stat().st_size
    reads.clear()
    assert source[-1][:4] == b"1199" and sum(reads) < size / 4
    reads.clear()
    loader = ladle.Loader(source, 50, shuffle=True)
    order = [int(record[:4]) for batch in loader for record in batch]
    assert order == flat(
        ids_of(ladle.Loader(range(1200), 50, order=as_reader(source).shuffle_order()))
    )
    assert sorted(order) == list(range(1200)) and np.ptp(order[:50]) > 250
    # Each block about once, although the loader has also read ahead into the next pass.
    assert sum(reads) < 2.2 * size
    loader.close()


def test_gzip_without_the_systems_zlib(tmp_path, long_file, monkeypatch):
    monkeypatch.setattr(libz, "library", lambda: None)
    source = ladle.TFRecords(written(tmp_path / "file", gzip.compress(long_file, 0)), bytes)
    assert [source[index][:4] for index in (1199, 600, 0)] == [b"1199", b"0600", b"0000"]
