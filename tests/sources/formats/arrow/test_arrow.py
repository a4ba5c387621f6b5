"""Arrow files: their formats, their values beside Parquet's, maps, damage and remote reading."""

import datetime
import decimal
import gzip
import pickle
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT
from support.arrow_files import write_arrow
from support.commands import facts
from support.range_server import range_server

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.arrow import indexing
from ladle.sources.io.files import File
from ladle.sources.io.indexes.container import decode, encode

N = 23
IDS = np.arange(N)


def gapped(values, kind):
    return pa.array([None if at % 5 == 3 else own for at, own in enumerate(values)], kind)


MAPPABLE = pa.table(
    {
        "id": IDS,
        "half": (IDS / 4).astype(np.float16),
        "flag": IDS % 3 == 0,
        "count": gapped(range(N), pa.int16()),
        "maybe": gapped([True, False] * 11 + [True], pa.bool_()),
        "day": gapped([datetime.date(2024, 1, 1 + at) for at in range(N)], pa.date32()),
        "moment": pa.array(IDS * 1001, pa.timestamp("ms", "Asia/Tokyo")),
        "price": pa.array([decimal.Decimal(at) / 4 for at in range(N)], pa.decimal128(7, 2)),
        "text": gapped(["é" * (at % 4) for at in range(N)], pa.string()),
        "blob": pa.array([b"\0" * at for at in range(N)], pa.large_binary()),
        "tokens": pa.array([list(range(at % 4)) for at in range(N)], pa.list_(pa.int32())),
        "long": pa.array([[at] * (at % 3) for at in range(N)], pa.large_list(pa.float32())),
        "pair": pa.array([[at, -at] for at in range(N)], pa.list_(pa.int8(), 2)),
        "grid": pa.array([[[at, 1, 2], [3, 4, at]] for at in range(N)]),
    }
)
OTHERS = pa.table(
    {
        "kind": pa.array(["abc"[at % 3] for at in range(N)]).dictionary_encode(),
        "record": gapped([{"x": at, "y": [at] * (at % 2)} for at in range(N)], None),
        "holes": gapped([[at, None] for at in range(N)], None),
        "words": [["a"] * (at % 3) for at in range(N)],
    }
)
FORMATS = {
    "stream": {},
    "file": {"footer": True},
    "lz4": {"footer": True, "compression": "lz4"},
    "zstd": {"compression": "zstd"},
    "legacy": {"use_legacy_format": True, "metadata_version": pa.ipc.MetadataVersion.V4},
}


def is_mapped(source):
    return as_reader(source).traits.blocks is None


def spelled(source, **options):
    """The batches of one fixed shuffle, as text that shows their containers, types and values."""
    order = ladle.Shuffle()
    return [repr(data) for data in ladle.Loader(source, 7, order=order, **options)]


def ids_of(source, **options):
    return [int(own) for data in ladle.Loader(source, 4, **options) for own in data["id"]]


@pytest.mark.parametrize("name", FORMATS)
def test_values_and_forms_are_those_of_parquet(tmp_path, name):
    table = pa.table(
        [*MAPPABLE.columns, *OTHERS.columns], [*MAPPABLE.schema.names, *OTHERS.schema.names]
    )
    pq.write_table(table, tmp_path / "t.parquet")
    source = ladle.open(write_arrow(tmp_path / "t.arrow", table, 4, **FORMATS[name]))
    twin = ladle.open(tmp_path / "t.parquet")
    assert type(source) is ladle.Arrow and source.columns == twin.columns
    assert spelled(source) == spelled(twin)
    assert spelled(pickle.loads(pickle.dumps(source)), collate=ladle.Pad()) == spelled(
        twin, collate=ladle.Pad()
    )


CASTS = {"id": "float32", "tokens": "int64", "pair": "float64", "day": str, "count": object}


@pytest.mark.parametrize("dtypes", [None, CASTS])
@pytest.mark.parametrize("where", [None, {"flag": False, "part": [0, 2]}])
@pytest.mark.parametrize("files", [1, 3])
def test_large_plain_files_are_mapped_and_give_the_same(tmp_path, dtypes, where, files):
    for number, rows in enumerate(np.array_split(IDS, files)):
        (folder := tmp_path / f"part={number}").mkdir()
        write_arrow(folder / "t.arrow", MAPPABLE.take(rows), 3, footer=number == 1)
        write_arrow(folder / "u.arrow", MAPPABLE[:0])
    mapped = ladle.Arrow(tmp_path, dtypes=dtypes, where=where, shuffle_window="1B")
    decoded = ladle.Arrow(tmp_path, dtypes=dtypes, where=where)
    assert is_mapped(mapped) and not is_mapped(decoded)
    for options in ({}, {"collate": ladle.Pad()}):
        assert spelled(mapped, **options) == spelled(decoded, **options)
    assert ids_of(mapped, shuffle=True) == ids_of(decoded, order=ladle.Shuffle())
    batch = ladle.Loader(mapped, 4).peek()
    assert all(own.flags.writeable for own in batch.values() if isinstance(own, np.ndarray))
    assert batch["tokens"][1].flags.writeable


def test_what_cannot_be_mapped_is_read_in_blocks(tmp_path):
    packed = write_arrow(tmp_path / "a.arrow", MAPPABLE, 3, compression="lz4")
    assert not is_mapped(ladle.Arrow(packed, shuffle_window="1B"))
    path = write_arrow(tmp_path / "b.arrow", OTHERS.append_column("id", [IDS]), 3)
    for name in OTHERS.column_names:
        assert not is_mapped(ladle.Arrow(path, columns=["id", name], shuffle_window="1B"))
    assert is_mapped(ladle.Arrow(path, columns=["id"], shuffle_window="1B"))


def test_a_mapped_value_that_does_not_fit_names_its_batch(tmp_path):
    path = write_arrow(tmp_path / "t.arrow", pa.table({"id": [1, 2, 3, 300]}), 2)
    source = ladle.Arrow(path, dtypes={"id": "int8"}, shuffle_window="1B")
    with pytest.raises(ladle.FormatError, match="column 'id' of record batch 1 does not fit int8"):
        ids_of(source)


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_within_a_stream(tmp_path, deltas):
    words = [[f"w{at}" for at in range(0 if deltas else 3 * n, 3 * n + 3)] for n in range(200)]
    other = pa.array(["x", "y"]).dictionary_encode()
    coded = (pa.DictionaryArray.from_arrays([len(own) - 1, 0], own) for own in words)
    table = pa.Table.from_batches([pa.record_batch({"a": own, "b": other}) for own in coded])
    source = ladle.Arrow(write_arrow(tmp_path / "t.arrow", table, emit_dictionary_deltas=deltas))
    assert 1 < len(as_reader(source).blocks.nbytes) < 200
    assert [source[at] for at in range(399, -1, -1)] == table.to_pylist()[::-1]


def test_files_from_polars_and_pandas(tmp_path):
    import polars

    table = pa.table({"id": IDS, "kind": OTHERS["kind"], "text": MAPPABLE["text"]})
    frame = polars.from_arrow(table)
    frame.write_ipc(tmp_path / "a.ipc")
    frame.write_ipc(tmp_path / "b.ipc", compression="zstd")
    frame.write_ipc_stream(tmp_path / "c.arrows")
    frame.lazy().sink_ipc(tmp_path / "d.ipc")
    table.to_pandas().to_feather(tmp_path / "e.feather")
    for path in tmp_path.iterdir():
        assert spelled(ladle.open(path.rename(path.with_suffix(".bin")))) == spelled(table)


def test_long_decimals_are_warned_of_on_opening(tmp_path):
    table = pa.table({"x": [decimal.Decimal("0.12345678901234567891")]})
    with pytest.warns(UserWarning, match="Column 'x' is not read exactly"):
        ladle.Arrow(write_arrow(tmp_path / "t.arrow", table))


def damaged(folder, change, **options):
    table = pa.table({"id": IDS, "text": [f"row {at:02}" for at in IDS]})
    path = write_arrow(folder / "t.arrow", table, 5, **options)
    path.write_bytes(change(path.read_bytes()))
    return path


@pytest.mark.parametrize("window", ["1B", "1MiB"], ids=["mapped", "decoded"])
@pytest.mark.parametrize("footer", [False, True])
def test_a_damaged_batch_is_named_and_only_it_is_lost(tmp_path, footer, window):
    path = damaged(tmp_path, lambda data: data.replace(b"row 07", b"row \xff7"), footer=footer)
    source = ladle.Arrow(path, shuffle_window=window)
    with pytest.raises(ladle.FormatError, match=r"t.arrow, at byte \d+: record batch 1 .* 'text'"):
        source[9]
    with pytest.warns(UserWarning):
        assert ids_of(source, on_error="skip") == [*range(5), *range(10, N)]
    assert ids_of(ladle.Arrow(path, columns=["id"], shuffle_window=window)) == list(IDS)
    (fault,) = facts(f"inspect {path}", status=1)["damage"]
    assert (fault["id"], fault["samples"]) == (5, 5)


def test_a_batch_that_cannot_be_unpacked_keeps_its_ids(tmp_path):
    magic = b"\x28\xb5\x2f\xfd"
    path = damaged(tmp_path, lambda data: data.replace(magic, b"zero", 1), compression="zstd")
    source = ladle.Arrow(path)
    assert len(source) == N and source[5]["id"] == 5
    with pytest.raises(ladle.FormatError, match="record batch 0 cannot be read"):
        source[4]


@pytest.mark.parametrize(
    ("change", "samples", "problem"),
    [
        (lambda data: data[:-20], N, "batch 4 is cut short"),
        (lambda data: data[:-120], 21, "batch 4 has a damaged or cut header"),
        (lambda data: data + data, N + 1, "follows the end of the stream"),
    ],
)
def test_the_broken_end_of_a_stream_is_a_damaged_sample(tmp_path, change, samples, problem):
    source = ladle.Arrow(damaged(tmp_path, change))
    assert len(source) == samples and source[19]["id"] == 19
    with pytest.raises(ladle.FormatError, match=problem):
        source[-1]


def test_a_stream_without_its_end_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="its writer may not have finished"):
        assert len(ladle.Arrow(damaged(tmp_path, lambda data: data[:-8]))) == N


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: data[:-3], "the footer cannot be read"),
        (lambda data: data.replace(b"text", b"te\xfft"), "the schema cannot be read"),
        (lambda data: b"", "this is not Arrow"),
        (lambda data: b"id,text\n1,a\n" * 9, "this is not Arrow"),
        (lambda data: b"FEA1" + data, "Feather version 1"),
    ],
)
def test_what_is_not_arrow_is_refused_at_once(tmp_path, change, problem):
    with pytest.raises(ladle.FormatError, match=problem):
        ladle.Arrow(damaged(tmp_path, change, footer=True))


def test_a_rank_fetches_its_share_and_caches_keep_it(tmp_path):
    table = pa.table(
        {"id": np.arange(64_000), "kind": pa.array(["a", "b"] * 32_000).dictionary_encode()}
    )
    data = write_arrow(tmp_path / "t.arrow", table, 500).read_bytes()
    options = {"index_dir": tmp_path / "indexes", "local_cache": ladle.Cache("1GB", tmp_path / "c")}
    with range_server() as server:
        server.files["/t.arrow"] = data
        assert facts(f"index {server.url}/t.arrow --index-dir {tmp_path}/indexes")["indexed"] == 1
        for most in (0.35 * len(data), 0):
            before, source = server.sent(), ladle.Arrow(f"{server.url}/t.arrow", **options)
            ids = ids_of(
                source,
                order=ladle.Stripes(4),
                shard=ladle.Shard(1, 4),
            )
            assert len(set(ids)) == 16_000 and server.sent() - before <= most
    local = ladle.Arrow(tmp_path / "t.arrow")
    assert (
        ladle.Loader(local, 9, order=ladle.Stripes(4), shard=ladle.Shard(1, 4))
        .peek()["id"]
        .tolist()
        == ids[:9]
    )


@pytest.mark.parametrize("name", ["stream", "lz4", "legacy"])
def test_only_the_wanted_columns_of_large_batches_are_fetched(tmp_path, name):
    noise = pa.array([np.random.default_rng(at).bytes(40_000) for at in range(N)])
    odd = {
        "nothing": pa.nulls(N),
        "view": pa.array([f"a text that is not inlined, {at}" for at in IDS], pa.string_view()),
        "map": pa.array([[("k", at)] for at in IDS], pa.map_(pa.string(), pa.int8())),
    }
    columns = {own: OTHERS[own] for own in OTHERS.column_names} | odd
    names = [*columns, "id", "tokens"]
    table = pa.table(columns | {"noise": noise, "id": IDS, "tokens": MAPPABLE["tokens"]})
    # The last batch has one row, which is too little to divide.
    path = write_arrow(tmp_path / "t.arrow", table, 11, **FORMATS[name])
    with range_server() as server:
        server.files["/t"] = path.read_bytes()
        ladle.Arrow(f"{server.url}/t")
        for own in names:
            source, before = ladle.Arrow(f"{server.url}/t", columns=[own]), server.sent()
            assert spelled(source) == spelled(ladle.Arrow(path, columns=[own]))
            assert server.sent() - before < 60_000
            assert server.sent() - before == pytest.approx(
                as_reader(source).stored_bytes().sum(), abs=1000
            )
        assert ladle.Arrow(f"{server.url}/t").column("noise").tolist() == noise.to_pylist()


def test_the_commands_read_arrow(tmp_path):
    path = write_arrow(tmp_path / "t.arrow", MAPPABLE, 4)
    found = facts(f"inspect {path} --verify -o \"where={{'flag': True}}\"")
    assert (found["format"], found["samples"], found["damage"]) == ("Arrow", 8, [])
    assert {"name": "tokens", "dtype": "int32", "shape": [None]} in found["schema"]
    for window in ("1B", "1MiB"):
        assert (
            facts(f"plan {path} --replicas 2 --order stripes -o shuffle_window={window}")["samples"]
            == N
        )


def test_a_state_knows_the_contents_and_not_the_place(tmp_path):
    path = write_arrow(tmp_path / "a.arrow", pa.table({"id": IDS}), 4)
    state = ladle.Loader(ladle.Arrow(path), 4).state_dict()
    ladle.Loader(ladle.Arrow(shutil.copy(path, tmp_path / "b.arrow")), 4).load_state_dict(state)
    other = write_arrow(tmp_path / "c.arrow", pa.table({"id": IDS + (IDS == 9)}), 4)
    with pytest.raises(ladle.StateError, match=r"other contents in .*c\.arrow"):
        ladle.Loader(ladle.Arrow(other), 4).load_state_dict(state)


def test_the_index_keeps_its_format():
    golden = ROOT / "tests/compatibility/golden"
    stored = decode((golden / "arrow-1.index").read_bytes())[1]
    built = decode(encode(indexing.build(File.local(str(golden / "seven.arrow")), lambda _: None)))[
        1
    ]
    # The hash of the schema only tells files of one run apart.
    assert built.facts | {"schema": ""} == stored.facts | {"schema": ""}
    assert {name: own.tolist() for name, own in built.arrays.items()} == {
        name: own.tolist() for name, own in stored.arrays.items()
    }
    blocks = as_reader(ladle.Arrow(golden / "seven.arrow")).blocks
    assert (blocks.starts.tolist(), blocks.nbytes.tolist()) == ([0, 3, 6, 7], [640, 640, 209])


def test_the_index_of_a_remote_file_keeps_where_its_columns_lie(tmp_path):
    """The file has two batches of 10,000 rows and one of 5, in three columns."""
    golden = ROOT / "tests/compatibility/golden"
    url = f"memory://{tmp_path.name}/wide.arrow"
    fsspec.filesystem("memory").pipe(url, gzip.decompress((golden / "wide.arrow.gz").read_bytes()))
    (file,) = as_reader(ladle.Arrow(url)).all_files()
    stored = decode((golden / "arrow-1-divided.index").read_bytes())[1]
    built = decode(encode(indexing.build(file, lambda _: None)))[1]
    assert built.facts | {"schema": ""} == stored.facts | {"schema": ""}
    assert {name: own.tolist() for name, own in built.arrays.items()} == {
        name: own.tolist() for name, own in stored.arrays.items()
    }
    assert stored.arrays["divided"].tolist() == [0, 1]
    assert np.diff(stored.arrays["extents"][:, 1:]).ravel().tolist() == [10_000, 80_000, 20_000] * 2
