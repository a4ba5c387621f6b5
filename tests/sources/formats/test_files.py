"""Parquet, Npy and `ladle.open`."""

import gzip
import io
import pickle
import resource
import shutil
import tarfile
import weakref

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.columnar import assert_same, whole
from support.effort import examples
from support.prefetch import Decodes, finish_prefetching

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.block_layout import blocks_of
from ladle.sources.block_store import budget
from ladle.sources.blocks import rows_kernel
from ladle.sources.blocks.window_cache import WindowCache
from ladle.sources.formats import npy
from ladle.sources.formats.parquet import columns as parquet_columns
from ladle.sources.schema.column_type import TEXT, ColumnType
from ladle.sources.upcoming import Upcoming


def parquet(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def numbered(start, stop):
    ids = np.arange(start, stop)
    return {"id": ids, "half": ids / 2, "third": ids / 3, "name": list(map(str, ids))}


def assert_one_shuffled_pass(source, rows=100, **options):
    with ladle.Loader(source, rows, shuffle=True, **options) as loader:
        batches = list(loader.batches())
    for batch in batches:
        assert np.array_equal(batch.data["id"], batch.ids)
    ids = np.concatenate([batch.ids for batch in batches]).tolist()
    assert ids != sorted(ids) == list(range(len(source)))
    return batches


class Text(str):
    """A string whose life can be watched."""


BATCHES = st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=20), max_size=10)


@settings(deadline=None, max_examples=examples(100))
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 50)), max_size=20),
    st.integers(1, 200),
    BATCHES,
    st.none() | BATCHES,
    st.integers(0, 11),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore:.*are being decoded")
def test_rows_are_right_and_within_the_budget_whatever_was_hinted(
    sizes, window, batches, wrong, hinted_at, in_c
):
    blocks = blocks_of(*zip((3, 5), *sizes, strict=True), window)
    number = ColumnType(np.dtype(np.int64))
    rows = WindowCache(blocks, [number, TEXT, number, ColumnType(np.dtype(np.int64), (2,))], 2)
    alive = weakref.WeakValueDictionary()

    def columns(ids, text=str):
        texts = np.fromiter(map(text, ids), object, len(ids))
        return [ids, texts, -ids, np.stack([ids, ids + 1], 1)]

    def decode(block):
        decoded = columns(np.arange(*blocks.starts[block : block + 2]), Text)
        alive[block] = decoded[1][0]
        return decoded

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows_kernel, "kernel", rows_kernel.kernel if in_c else None)
        for step, batch in enumerate(batches):
            for turn, hint in enumerate((wrong or batches[step:]) if step == hinted_at else []):
                ids = np.array(hint) % blocks.starts[-1]
                rows.expect(Upcoming(ids, np.array([len(ids)]), not turn, rows))
            ids = np.array(batch) % blocks.starts[-1]
            for _ in range(len(batch) % 4 + 1):
                got = [own.tolist() for own in rows.gather(ids, decode)]
                assert got == [own.tolist() for own in columns(ids)]
            del got
            finish_prefetching()
            assert blocks.nbytes[list(alive)].sum() <= budget(blocks) * (1 + (step >= hinted_at))


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "M8[s]", "c16", "U3", "i1,f4"])
def test_the_kernel_agrees_with_its_twin(dtype, monkeypatch):
    rng, kernel = np.random.default_rng(0), rows_kernel.kernel
    for rows, count in [(1, 1), (16, 2), (50, 5), (61, 4), (301, 11)]:
        columns = rng.integers(2 if dtype == "?" else 99, size=(count, rows)).astype(dtype)
        places = rng.integers(2 * rows, size=rows + 7)
        for way in (None, kernel):
            monkeypatch.setattr(rows_kernel, "kernel", way)
            store = np.zeros((rows, count), dtype)
            rows_kernel.put(store, list(columns))
            assert_same(rows_kernel.take(store, places), columns[:, places % rows])
    for place in (-1, 2 * rows, 2**62):
        with pytest.raises(ValueError, match="do not fit"):
            rows_kernel.take(store, np.array([0, place]))
    with pytest.raises(ValueError, match="do not fit"):
        rows_kernel.put(store, list(columns[:, 1:]))


def test_a_shuffled_pass_decodes_each_row_group_once_in_bounded_memory(tmp_path):
    for part in range(4):
        parquet(
            tmp_path / f"{part}.parquet",
            numbered(5000 * part, 5000 * part + 5000),
            row_group_size=250,
        )
    source = ladle.Parquet(tmp_path, shuffle_window="200kB")
    decodes = Decodes(source)
    batches = assert_one_shuffled_pass(source)
    assert decodes.counts == dict.fromkeys(range(80), 1)
    assert len(set(batches[0].ids // 250)) >= 6
    assert all(batch.data["name"] == list(map(str, batch.ids)) for batch in batches)
    # Few of the blocks are still held.
    ladle.Loader(source, 20_000).peek()
    assert decodes.counts.total() >= 80 + 54


def test_the_ids_of_a_file_are_those_of_every_release(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"id": np.arange(40)}, row_group_size=5)
    (tmp_path / "a.csv").write_text("id\n" + "\n".join(map(str, range(40))))
    np.savez_compressed(tmp_path / "a.npz", id=np.arange(40))
    sources = [ladle.Parquet(path, shuffle_window=120)]
    sources += [
        ladle.open([tmp_path / name] * 4, shuffle_window=700) for name in ("a.csv", "a.npz")
    ]
    firsts = [next(ladle.Loader(one, 6, shuffle=True).batches()).ids.tolist() for one in sources]
    assert firsts == [[39, 15, 35, 19, 10, 17], *[[137, 132, 124, 128, 107, 141]] * 2]


def test_parquet_in_processes_pickles_without_what_it_has_decoded(tmp_path):
    source = ladle.Parquet(parquet(tmp_path / "a.parquet", numbered(0, 5000), row_group_size=999))
    whole(source)
    assert len(pickle.dumps(source)) < 3000
    assert_one_shuffled_pass(source, workers=1)


def test_types_agree_across_parquet_files(tmp_path):
    first = {"a": pa.array([1], pa.int8()), "b": [1], "c": pa.nulls(1), "d": ["x"], "e": [[1, 2]]}
    second = {
        "e": [[3]],
        "d": pa.array(["y"]).dictionary_encode(),
        "c": [4],
        "b": [0.5],
        "a": [999],
    }
    paths = [parquet(tmp_path / f"{n}.parquet", own) for n, own in enumerate([first, second])]
    paths.insert(1, parquet(tmp_path / "empty.parquet", pa.table(first)[:0]))
    batch = whole(ladle.Parquet(paths))
    assert [row.tolist() for row in batch.pop("e")] == [[1, 2], [3]]
    expected = {"a": np.array([1, 999]), "b": np.array([1, 0.5]), "c": np.array([np.nan, 4])}
    assert_same(batch, expected | {"d": ["x", "y"]})
    paths.append(parquet(tmp_path / "odd.parquet", {"a": ["z"]}))
    with pytest.raises(ladle.FormatError, match=r"odd\.parquet: there is no column 'b'"):
        ladle.Parquet(paths)
    with pytest.raises(ladle.FormatError, match=r"odd\.parquet: column 'a' is string"):
        ladle.Parquet(paths, columns=["a"])
    assert whole(ladle.Parquet(paths, columns=["a"], dtypes={"a": str})) == {"a": ["1", "999", "z"]}


def test_what_a_footer_does_not_tell_is_an_error_with_a_remedy(tmp_path, monkeypatch):
    path = parquet(tmp_path / "a.parquet", {"a": [1, None], "b": [1, 300]}, write_statistics=False)
    assert_same(whole(ladle.Parquet(path)), {"a": np.array([1, np.nan]), "b": np.array([1, 300])})
    monkeypatch.setattr(parquet_columns, "SURVEYED_BYTES", 1)
    with pytest.raises(ladle.FormatError, match=r"'a' .* values are missing.*dtypes"):
        whole(ladle.Parquet(path))
    with pytest.raises(ladle.FormatError, match=r"'b' .* does not fit int8"):
        whole(ladle.Parquet(path, columns=["b"], dtypes={"b": "int8"}))
    batch = whole(ladle.Parquet(path, dtypes={"a": "float32", "b": object}))
    assert_same(batch, {"a": np.array([1, np.nan], np.float32), "b": np.array([1, 300])})


def test_folders_of_partitions_and_the_index_of_pandas(tmp_path):
    frame = pd.DataFrame({"x": [1, 2, 3], "year": [2023, 2024, 2024], "shop": ["a/b", "c", "d"]})
    root = tmp_path / "run=1"
    frame.set_axis([5, 9, 2]).to_parquet(root, partition_cols=["year", "shop"])
    (root / "_SUCCESS").touch()
    (root / "LICENSE").write_text("MIT")
    assert_same(whole(ladle.open(root)), whole(frame))
    assert_same(whole(ladle.Parquet(root, columns=["year"])), whole(frame[["year"]]))
    assert list(ladle.Parquet(root / "year=2024")[0]) == ["x", "shop"]


@pytest.mark.parametrize("options", [{"write_page_checksum": True}, {}], ids=str)
def test_a_damaged_row_group_fails_alone_and_cheaply(options, tmp_path):
    path = parquet(tmp_path / "a.parquet", numbered(0, 300), row_group_size=100, **options)
    offset = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    data = bytearray(path.read_bytes())
    # Without checksums, only damage to a page's structure can be seen.
    data[offset + (100 if options else 0)] ^= 0xFF
    path.write_bytes(data)
    source = ladle.Parquet(path)
    decodes = Decodes(source).counts
    for read in (lambda: whole(source), lambda: source[100], lambda: source[199]):
        with pytest.raises(ladle.FormatError, match="row group 1") as caught:
            read()
        assert (caught.value.path, caught.value.offset) == (str(path), offset)
    assert (source[99]["id"], source[200]["id"], decodes[1]) == (99, 200, 1)


def test_damage_among_the_first_lists_names_its_own_row_group(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"x": [[1, 2]] * 300}, row_group_size=100)
    offset = pq.read_metadata(path).row_group(1).column(0).dictionary_page_offset
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)
    with pytest.raises(ladle.FormatError, match="row group 1") as caught:
        ladle.Parquet(path)
    assert caught.value.offset == offset


def test_a_footer_that_contradicts_itself_does_not_end_the_process(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"a": [1, 2]})
    # In Thrift: the chunk's metadata begins, its type is INT64, and a list of encodings follows.
    head, _, tail = path.read_bytes().rpartition(b"\x1c\x15\x04\x19")
    path.write_bytes(head + b"\x1c\x15\x0a\x19" + tail)
    with pytest.raises(ladle.FormatError, match="two types"):
        ladle.Parquet(path)


def npy_bytes(save, **arrays):
    stream = io.BytesIO()
    save(stream, **arrays)
    return stream.getvalue()


NPY = npy_bytes(np.save, arr=np.arange(100))
NPZ = npy_bytes(np.savez_compressed, x=np.arange(5000))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.parquet", b"", "footer"),
        ("a.parquet", b"PAR1" + bytes(99), "cut short"),
        ("a.npy", b"", "no NumPy array"),
        ("a.npy", NPY[:40], "header is damaged"),
        ("a.npy", NPY.replace(b"(100,)", b"((100,"), "header is damaged"),
        ("a.npy", NPY[:-8], "cut short"),
        ("a.npy", NPY + NPY, "appended"),
        ("a.npy", npy_bytes(np.save, arr=np.array([{}])), "pickled"),
        ("a.npz", NPZ[:-30], "cut short"),
        ("a.npz", NPZ[:7000] + b"?" + NPZ[7001:], "damaged"),
        ("a.bin", bytes(range(99)), "neither the name nor the contents"),
    ],
    ids=range(11),
)
def test_damage_has_a_path_and_an_offset(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ladle.FormatError, match=cause) as caught:
        ladle.open(tmp_path / name)[0]
    assert caught.value.path == str(tmp_path / name)
    assert 0 <= caught.value.offset <= len(data)


ARRAYS = {
    "images": np.arange(240, dtype=np.uint8).reshape(10, 4, 6),
    "by column": np.asfortranarray(np.arange(30.0).reshape(10, 3)),
    "swapped": np.arange(10, dtype=">i4"),
    "words": np.array(list("abcdefghij")),
    "records": np.array([(n, n) for n in range(10)], "i2,f4"),
}


@pytest.mark.parametrize("where", ["local", "remote"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed], ids=lambda f: f.__name__)
@pytest.mark.parametrize("cuts", [[], [3, 3]], ids=str)
def test_npy_gives_what_numpy_saved(save, where, cuts, tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "_BLOCK_BYTES", 50)
    root = f"memory:/{tmp_path}" if where == "remote" else str(tmp_path)
    for name, array in ARRAYS.items():
        for number, part in enumerate(np.split(array, cuts)):
            with fsspec.open(f"{root}/{name}/{number}.npy", "wb") as stream:
                stream.write(npy_bytes(save, arr=part))
        source = ladle.Npy(f"{root}/{name}")
        batch = next(ladle.Loader(source, 10, shuffle=True).batches())
        expected = array.astype(array.dtype.newbyteorder("="))[batch.ids]
        assert_same(batch.data, expected if save is np.save else {"arr": expected})
        assert_same(whole(source, prepare=lambda row: row), whole(source))
        assert (as_reader(source).traits.blocks is None) == (
            where == "local" and save is not np.savez_compressed
        )


def test_npy_files_must_fit_together(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((3, 2)), y=np.ones(3), test=np.ones(2), note=[{}])
    for name, array in {"a": np.ones(2, "i1"), "b": [300], "c": [[1]], "d": [0.5], "e": 1}.items():
        np.save(tmp_path / name, array)
    assert list(ladle.Npy(tmp_path / "a.npz", columns=["y", "x"])[0]) == ["y", "x"]
    assert_same(whole(ladle.Npy(tmp_path / "[ab].npy")), np.array([1, 1, 300]))
    for pattern, columns, message in [
        ("a.npz", ["x", "test"], "one length"),
        ("a.npz", ["z"], "no column 'z'"),
        ("a.np?", ["x"], "one kind"),
        ("[ac].npy", None, "side by side"),
        ("[ad].npy", None, "float64"),
        ("e.npy", None, "not rows"),
    ]:
        with pytest.raises((ValueError, ladle.FormatError), match=message):
            ladle.Npy(tmp_path / pattern, columns=columns)


def save_as(path, start, stop):
    if path.suffix == ".parquet":
        return parquet(path, {"id": np.arange(start, stop)}, row_group_size=50)
    if path.suffix == ".csv":
        return path.write_text("\n".join(["id", *map(str, range(start, stop))]))
    return np.savez(path, id=np.arange(start, stop))


@pytest.mark.parametrize("ending", ["parquet", "csv", "npz"])
def test_more_shards_than_may_be_open(ending, tmp_path):
    for number in range(300):
        save_as(tmp_path / f"{number:03}.{ending}", 2 * number, 2 * number + 2)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert_one_shuffled_pass(ladle.open(tmp_path), workers=ladle.Threads(2))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("ending", ["parquet", "csv", "npz"])
def test_files_that_are_remote_moved_or_changed(ending, tmp_path):
    path = tmp_path / f"a.{ending}"
    save_as(path, 0, 200)
    source = ladle.open(path)
    state = ladle.Loader(source, 9, shuffle=True).state_dict()
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    for copy in (shutil.copy(path, tmp_path / f"b.{ending}"), f"memory:/{path}"):
        ladle.Loader(ladle.open(copy), 9, shuffle=True).load_state_dict(state)
        assert_one_shuffled_pass(ladle.open(copy))
    save_as(path, 1000, 1200)
    with pytest.raises(ladle.FormatError, match="has changed"):
        source[0]
    with pytest.raises(ladle.StateError):
        ladle.Loader(ladle.open(path), 9, shuffle=True).load_state_dict(state)


def test_open_picks_the_reader(tmp_path):
    parquet(tmp_path / "table", {"a": [1], "b": [2]})
    (tmp_path / "array.bin").write_bytes(NPY)
    (tmp_path / "ROWS.TSV.GZ").write_bytes(gzip.compress(b"a\tb\n1\t2\n"))
    (tmp_path / "rows.txt").write_text("a\n1\n")
    # One empty record.
    (tmp_path / "records").mkdir()
    (tmp_path / "records/part.gz").write_bytes(
        gzip.compress(bytes(8) + b")\x03\x98\x07\xd8\xea\x82\xa2")
    )
    (tmp_path / "records/info.json").write_text("{}" * 99)
    (tmp_path / "images/cat").mkdir(parents=True)
    Image.new("RGB", (2, 2)).save(tmp_path / "images/cat/_1.PNG")
    with tarfile.open(tmp_path / "shard", "w:gz") as archive:
        archive.add(tmp_path / "rows.txt", "0.txt")
    readers = {
        "table": ladle.Parquet,
        "array.bin": ladle.Npy,
        "ROWS.TSV.GZ": ladle.Csv,
        "*.txt": ladle.Csv,
        "images": ladle.ImageFolder,
        "shard": ladle.Tar,
    }
    assert {name: type(ladle.open(tmp_path / name)) for name in readers} == readers
    assert type(ladle.open(tmp_path / "records", features=bytes)) is ladle.TFRecords
    assert list(ladle.open(tmp_path.glob("table"), columns=["b"])[0]) == ["b"]
    with pytest.raises(ValueError, match=r"is for Csv, and .* is for ImageFolder"):
        ladle.open(tmp_path)
    with pytest.raises(ValueError, match="read_json"):
        ladle.open(tmp_path / "records/info.json")
    with pytest.raises(FileNotFoundError, match=r"\*\.parquet"):
        ladle.open(tmp_path / "*.parquet")


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)], ids=str)
@pytest.mark.parametrize("kind", ["parquet", "csv", "images"])
def test_under_skip_the_good_rows_still_come(kind, workers, tmp_path):
    options = {}
    if kind == "parquet":
        path = parquet(tmp_path / "a.parquet", numbered(0, 30), row_group_size=2)
        offset = pq.read_metadata(path).row_group(4).column(0).dictionary_page_offset
        path.write_bytes(path.read_bytes()[:offset] + b"\xff" + path.read_bytes()[offset + 1 :])
    elif kind == "csv":
        rows = (f"{n}" if n in (8, 9) else f"{n},x" for n in range(30))
        (tmp_path / "a.csv").write_text("\n".join(["id,name", *rows]))
    else:
        options = {"crop": 1}
        for n in range(30):
            Image.new("L", (2, 2), n).save(
                tmp_path / f"{n:02}.png", "PCX" if n in (8, 9) else "PNG"
            )
    source = ladle.open(tmp_path, **options)
    loader = ladle.Loader(source, 7, shuffle=True, on_error="skip", workers=workers)
    with loader, pytest.warns(UserWarning):
        values = [data[0][:, 0, 0, 0] if options else data["id"] for data in loader]
    assert sorted(np.concatenate(values)) == [*range(8), *range(10, 30)]
    assert sorted(loader.stats.skipped) == [8, 9]
