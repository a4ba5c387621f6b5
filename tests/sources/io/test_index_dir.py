"""Indexes that are kept in a folder of the user's choice, local or remote."""

import hashlib
import os

import fsspec
import pytest
from support import GOLDEN
from support.commands import facts, refusal
from support.served import FORMATS, data_sent, ids_in, serving, write_shards

import ladle
from ladle.sources.io import files
from ladle.sources.io.indexes import catalog

pytestmark = pytest.mark.usefixtures("new_machine")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "data").mkdir()
    with serving(folder) as server:
        yield server, folder / "data"


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that have been read."""
    names, read = set(), files.File.read

    def noted(file, *arguments):
        names.add(os.path.basename(file.path))
        return read(file, *arguments)

    monkeypatch.setattr(files.File, "read", noted)
    return names


def kinds(folder):
    return sorted(path.suffix for path in folder.glob("*_ladle-index-*"))


@pytest.mark.parametrize("ending", FORMATS)
def test_indexes_written_on_s3_serve_another_machine_over_the_web(served, new_machine, ending):
    server, data = served
    ids, on_s3 = write_shards(data / ending, ending, 3), f"s3://data/{ending}"
    reader = type(ladle.open(on_s3, index_dir=on_s3, storage_options=server.s3_options))
    assert set(kinds(data / ending)) == {".catalog", ".pack"}
    new_machine()
    server.counts(reset=True)
    on_web = f"{server.url}/data/{ending}"
    # The indexes lie among the data, and a pattern does not take them for it.
    whole = reader(f"{on_web}/*", index_dir=on_web)
    part = reader(f"{on_s3}/01.{ending}", index_dir=on_s3, storage_options=server.s3_options)
    # Another choice of Parquet files has another survey.
    assert set(data_sent(server)) <= {"data/parquet/01.parquet"}
    assert ids_in(whole) == ids and ids_in(part) == ids[2:4]


def test_only_new_and_changed_files_are_indexed(tmp_path, new_machine, scanned, monkeypatch):
    monkeypatch.setattr(catalog, "SPARE_PACKS", 3)
    data, folder = tmp_path / "data", tmp_path / "data" / "indexes"
    ids = write_shards(data, "tfrecord", 6)
    ladle.TFRecords(data, index_dir=folder)
    for number in range(5):
        ids[2 * number : 2 * number + 2] = [50 + number, 60 + number]
        name = f"{number:02}.tfrecord"
        (data / name).write_bytes(FORMATS["tfrecord"](ids[2 * number : 2 * number + 2]))
        new_machine()
        scanned.clear()
        source = ladle.TFRecords(f"{data}/**", index_dir=folder)
        assert scanned == {name} and ids_in(source) == ids
        assert kinds(folder).count(".pack") <= 3


def test_files_of_one_name_size_and_time_are_told_apart(tmp_path, new_machine):
    class Alike(fsspec.implementations.local.LocalFileSystem):
        protocol = "alike"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("alike://"))

        def info(self, path, **options):
            return super().info(path) | {"mtime": 1, "created": 1}

    fsspec.register_implementation("alike", Alike, clobber=True)
    for name, first in (("train", 10), ("test", 20)):
        ids = write_shards(tmp_path / name, "tfrecord", 1, first)
        new_machine()
        source = ladle.TFRecords(f"alike://{tmp_path}/{name}", index_dir=f"alike://{tmp_path}/all")
        assert ids_in(source) == ids


def test_a_folder_under_another_prefix(tmp_path, new_machine, scanned):
    ids = write_shards(tmp_path / "here" / "data", "tar", 2)
    ladle.Tar(tmp_path / "here" / "data", index_dir=tmp_path / "here" / "indexes")
    os.rename(tmp_path / "here", there := tmp_path / "there")
    new_machine()
    scanned.clear()
    source = ladle.Tar(there / "data", index_dir=there / "indexes")
    assert not scanned and ids_in(source) == ids


@pytest.mark.parametrize("place", ["local", "s3"])
@pytest.mark.parametrize("suffix", ["catalog", "pack"])
def test_damage_is_mended(served, new_machine, scanned, place, suffix):
    server, data = served
    folder = data / f"{place}-{suffix}"
    ids = write_shards(folder, "tar", 2)
    options = {"index_dir": folder}
    if place == "s3":
        options = {"index_dir": f"s3://data/{folder.name}", "storage_options": server.s3_options}
    ladle.Tar(folder, **options)
    for spoil in (
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:-9] + b"?" + data[-8:],
    ):
        for path in folder.glob(f"*.{suffix}"):
            path.write_bytes(spoil(path.read_bytes()))
        for is_mended in (False, True):
            new_machine()
            scanned.clear()
            source = ladle.Tar(folder, **options)
            assert (not scanned) == is_mended and ids_in(source) == ids


def test_a_folder_that_is_only_read(served, new_machine):
    _, data = served
    ids = write_shards(data / "fixed", "tar", 2)
    with serving(data.parent, refuse=["PUT", "DELETE", "LIST"]) as server:
        options = {"index_dir": "s3://data/fixed", "storage_options": server.s3_options}
        with pytest.warns(UserWarning, match="cannot be kept in s3://data/fixed .*403"):
            ladle.Tar("s3://data/fixed/{00,01}.tar", **options)
        server.counts(reset=True)
        # The user's cache has them now.
        source = ladle.Tar("s3://data/fixed/{00,01}.tar", **options)
        assert not data_sent(server) and ids_in(source) == ids


def test_indexes_in_the_users_cache_are_copied_and_not_built(tmp_path, new_machine, scanned):
    write_shards(tmp_path / "data", "csv", 2)
    ladle.Csv(tmp_path / "data")
    scanned.clear()
    for _ in range(2):
        assert len(ladle.Csv(tmp_path / "data", index_dir=tmp_path / "indexes")) == 4
        new_machine()
    assert not scanned


def test_a_wrong_index_dir(tmp_path):
    write_shards(tmp_path, "tar", 1)
    for given, error in ((3, TypeError), ("", ValueError), (tmp_path / "00.tar", ValueError)):
        with pytest.raises(error, match="index_dir"):
            ladle.Tar(tmp_path, index_dir=given)


def test_the_command(tmp_path, new_machine, scanned, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "data", "tar", 3)
    expected = {"format": "Tar", "files": 3, "samples": 6, "indexed": 3, "kept_in": "kept"}
    assert facts("index data --index-dir kept") == expected
    (tmp_path / "make.py").write_text(
        "import ladle\nloader = lambda: ladle.Loader(range(len(ladle.Tar('data'))), 2)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    new_machine()
    assert facts("index data --index-dir kept") == expected | {"indexed": 0}
    scanned.clear()
    facts("profile make:loader --seconds 0.05 --index-dir kept")
    assert not scanned
    for line in ("inspect data", "plan data --batch-size 2"):
        facts(f"{line} --index-dir kept")
    assert not os.path.exists(os.environ["LADLE_CACHE_DIR"])
    assert facts("inspect data --verify --index-dir other")["verified"]
    assert not os.path.exists("other")
    assert "cannot be kept in" in refusal("index data --index-dir make.py/below", 1)
    write_shards(tmp_path / "table", "parquet", 1)
    assert facts("index table")["kept_in"] is None


class Golden(fsspec.AbstractFileSystem):
    """The golden files as an object store, whose ETags are the same in every checkout."""

    protocol, cachable = "golden", False

    def info(self, path, **_):
        data = (GOLDEN / self._strip_protocol(path).partition("/")[2]).read_bytes()
        tag = f'"{hashlib.sha256(data).hexdigest()[:32]}"'
        return {"name": path, "type": "file", "size": len(data), "ETag": tag}

    def cat_file(self, path, start=None, end=None, **_):
        return (GOLDEN / path.partition("/")[2]).read_bytes()[start:end]


GOLDEN_SOURCES = {
    "files/parquet/{000,001}.parquet": ladle.Parquet,
    "lists.parquet": ladle.Parquet,
    "files/npy/{000,001}.npy": ladle.Npy,
    "packed.npz": ladle.Npy,
}


@pytest.mark.parametrize("name", GOLDEN_SOURCES)
def test_a_released_index_dir_is_used_as_it_stands(name, scanned):
    fsspec.register_implementation("golden", Golden, clobber=True)
    reader = GOLDEN_SOURCES[name]
    source = reader(f"golden://bucket/{name}", index_dir="golden://bucket/index-dir-1")
    assert not scanned
    ours, theirs = (ladle.Loader(one, 100, collate=list) for one in (source, reader(GOLDEN / name)))
    assert ours.state_dict() == theirs.state_dict()
    assert repr(ours.peek()) == repr(theirs.peek())
