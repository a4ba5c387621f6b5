"""JSON Lines as people save it, and as it is damaged."""

import bz2
import json
import struct
import tracemalloc

import pytest
from support import GOLDEN, every_worker
from support.commands import facts
from support.json_lines import PACKERS, in_pieces, lines, zstd
from support.records import refusal, rest, written

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.jsonl import indexing
from ladle.sources.io import indexes
from ladle.sources.io.paths import find
from ladle.sources.reader import fingerprint

ROWS = [{"id": row, "text": text} for row, text in enumerate(["é\u2028\x85\f", "a\r\nb", "😀"] * 2)]
CLEAN, BOM = lines(ROWS), b"\xef\xbb\xbf"
every_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


@every_packer
@pytest.mark.parametrize("batch", [2, 31, 32, 33, 2**18])
def test_ways_to_save_the_same_lines(tmp_path, monkeypatch, pack, batch):
    monkeypatch.setattr(indexing, "_BATCH", batch)
    for number, data in enumerate(
        [
            pack(CLEAN[:-1]),
            pack(CLEAN.replace(b"\n", b"\r\n")),
            pack(CLEAN.replace(b"\n", b"\r")),
            pack(b"\n" + CLEAN.replace(b"\n", b" \n\t\n\n ")),
            pack(BOM + lines(ROWS[:2]) + BOM + lines(ROWS[2:]) + BOM),
            pack("\n".join(map(json.dumps, ROWS)).encode()),
            in_pieces(pack, CLEAN, 50) + pack(b""),
        ]
    ):
        assert list(ladle.Jsonl(written(tmp_path / str(number), data))) == ROWS


def test_frames_to_skip_as_pzstd_writes_them(tmp_path):
    data = in_pieces(lambda piece: struct.pack("<III", 0x184D2A50, 4, 0) + zstd(piece), CLEAN, 50)
    assert list(ladle.Jsonl(written(tmp_path / "file", data))) == ROWS


@every_packer
def test_empty_files(tmp_path, pack):
    paths = [written(tmp_path / str(n), pack(own)) for n, own in enumerate([b"", CLEAN, b"\n"])]
    assert list(ladle.Jsonl(paths)) == ROWS and len(ladle.Jsonl(paths[0])) == 0


BAD = {
    b'{"id": 9, "text": "cut': "ends before its JSON does",
    b'{"id": 9,': "ends before its JSON does",
    b"{'id': 9}": "is not valid JSON: key must be a string at column 2",
    b'{"id": 9}{"id": 9}': "is not valid JSON: trailing characters",
    b'{"id": 9, "in": {"a": 1, "a": 2}}': 'has the key "a" twice',
    rb'{"text": "\ud83d!"}': "has a lone surrogate",
    rb'{"text": "\ude00"}': "has a lone surrogate",
    b'{"text": "caf\xe9"}': "is not UTF-8: it has the byte 0xE9",
    b"[1, 2]": "holds a list, and must hold an object",
    b"null": "holds null",
    b"\0\0\0": "is not valid JSON",
    b'{"id": "%s"}' % (b"x" * 200): "is longer than max_line_size, 200 bytes",
    b'{"id": "%s"}' % (b"x" * 2**19): "is longer than max_line_size, 200 bytes",
}


@every_packer
def test_a_bad_line_is_named_and_changes_no_other(tmp_path, pack):
    for number, (line, problem) in enumerate(BAD.items()):
        data = line + b"\r\n" + lines(ROWS[:2]) + b"\n" + line + b"\r\n" + lines(ROWS[2:]) + line
        if len(line) > 2**18:
            data = data.replace(line, b'{"id":', 1)
        path = written(tmp_path / str(number), pack(data))
        source = ladle.Jsonl(path, max_line_size=200)
        error = refusal(source, 3, f"line 5 {problem}")
        assert error.path == str(path) and data[error.offset :].startswith(line)
        refusal(source, 0, "line 1 ")
        refusal(source, 8, f"line 10 {problem}")
        assert [source[row] for row in (1, 2, 4, 5, 6, 7)] == ROWS and len(source) == 9


@every_worker
def test_skipping_loses_only_the_bad_line(tmp_path, workers):
    data = zstd(lines(ROWS[:2]) + b"oops\n" + lines(ROWS[2:]))
    source = ladle.Jsonl(written(tmp_path / "file", data))
    assert rest(source, workers=workers)[0] == list(range(6))


@pytest.mark.parametrize("name", ["gzip", "zstd"])
def test_streams_that_are_cut_short_or_damaged(tmp_path, name):
    rows = [{"id": row, "text": f"{row**9:0200}"} for row in range(3000)]
    data = PACKERS[name](lines(rows))
    source = ladle.Jsonl(written(tmp_path / "cut", data[: len(data) * 3 // 4]))
    good = len(source) - 1
    assert 1000 < good < 3000 and rest(source)[0] == list(range(good))
    refusal(source, good, f"line {good + 1:,} cannot be read: the {name} stream is cut short")
    source = ladle.Jsonl(written(tmp_path / "sum", data[:-4] + bytes(4)))
    refusal(source, -1, f"the {name} stream is damaged.*earlier lines may have changed")
    with pytest.raises(ladle.FormatError, match=f"line 1 .* the {name} stream is cut short"):
        ladle.Jsonl(written(tmp_path / "stub", data[:12]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(ROWS).encode(), "a JSON array"),
        (zstd(json.dumps(ROWS, indent=1).encode()), "a JSON array"),
        (b"[\n" + lines(ROWS[:1]) + b"]", "a JSON array"),
        (b"[" + CLEAN[:-1].replace(b"\n", b",\n") + b"]", "a JSON array"),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS).encode(), "pretty-printed"),
        (b'{"id": 1,\n "text": "a"}\n', "pretty-printed"),
        *((CLEAN.decode().encode(name), "UTF-16") for name in ("utf-16", "utf-16-be", "utf-32-le")),
        (bz2.compress(CLEAN), "compressed with bzip2"),
        (b"id,text\n1,a\n", "starts with b'id,text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_on_opening(tmp_path, data, cause):
    with pytest.raises(ladle.FormatError, match=f"rows.jsonl: this is not JSON Lines.*{cause}"):
        ladle.open(written(tmp_path / "rows.jsonl", data))


def test_too_many_bad_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "MOST_BAD_LINES", 3)
    assert len(ladle.Jsonl(written(tmp_path / "three", CLEAN + b"?\n" * 3))) == 9
    with pytest.raises(ladle.FormatError, match=r"over 3 lines are bad.*line 10 is not valid"):
        ladle.Jsonl(written(tmp_path / "four", CLEAN + b"?\n" * 4))


def test_a_line_past_the_limit_is_never_held(tmp_path):
    data = zstd(b'{"text": "') + zstd(b"x" * 2**22) * 8 + zstd(b'"}\n' + CLEAN)
    path = written(tmp_path / "file", data)
    ladle.Jsonl(written(tmp_path / "imports", CLEAN))
    tracemalloc.start()
    source = ladle.Jsonl(path, max_line_size="1MiB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 and list(map(source.__getitem__, range(1, 7))) == ROWS


def test_the_limit_is_exact(tmp_path):
    size = 2**18 + 5
    data = b"".join(b'{"a":"%s"}\n' % (b"x" * (own - 9)) for own in (size, size + 1, 9, size))
    source = ladle.Jsonl(written(tmp_path / "file", data), max_line_size=size)
    assert [len(source[row]["a"]) + 9 for row in (0, 2, 3)] == [size, 9, size]
    refusal(source, 1, "line 2 is longer")


def test_opening_by_name_and_by_content(tmp_path):
    for name in ("c4", "shards", "tables"):
        (tmp_path / name).mkdir()
        written(tmp_path / name / "dataset_info.json", lines([{"name": "a"}]))
    written(tmp_path / "c4/c4-train.00000-of-01024.json.gz", PACKERS["gzip"](CLEAN))
    written(tmp_path / "shards/dataset_info.json", CLEAN)
    written(tmp_path / "tables/metadata.jsonl", CLEAN)
    written(tmp_path / "tables/rows.csv", b"a\n1\n")
    written(tmp_path / "ROWS.NDJSON.ZST", zstd(CLEAN))
    written(tmp_path / "part-0", PACKERS["gzip"](BOM + CLEAN))
    for name in ("c4", "shards", "ROWS.*", "part-0", "tables/*.jsonl"):
        assert list(ladle.open(tmp_path / name)) == ROWS
    assert type(ladle.open(tmp_path / "tables")) is ladle.Csv
    with pytest.raises(ValueError, match="a JSON array"):
        ladle.open(written(tmp_path / "array.json", json.dumps(ROWS).encode()))
    with pytest.warns(UserWarning, match="has one line, and so gives one sample"):
        ladle.open(written(tmp_path / "document.json", lines([{"data": ROWS}])))


def test_inspecting(tmp_path):
    data = lines([{"text": "a", "ids": [1]}, {"text": "b", "ids": []}]) + b"{\n"
    path = written(tmp_path / "rows.jsonl.zst", zstd(data))
    for option in ("", "--verify"):
        seen = facts(f"inspect {path} {option}", status=1)
        assert (seen["format"], seen["samples"]) == ("Jsonl", 3)
        assert [list(field.values()) for field in seen["schema"]] == [
            ["text", "str", []],
            ["ids", "int64", [None]],
        ]
        (fault,) = seen["damage"]
        assert fault["id"] == 2 and "line 3 ends before" in fault["message"]


def test_a_state_notices_a_changed_line(tmp_path):
    state = ladle.Loader(ladle.Jsonl(written(tmp_path / "a", CLEAN)), 2).state_dict()
    ladle.Loader(ladle.Jsonl(written(tmp_path / "b", zstd(CLEAN))), 2).load_state_dict(state)
    other = ladle.Jsonl(written(tmp_path / "c", CLEAN.replace(b"4", b"7")))
    with pytest.raises(ladle.StateError, match="other contents"):
        ladle.Loader(other, 2).load_state_dict(state)


def test_the_golden_index(tmp_path, monkeypatch):
    """A released index is what is built today, and is used as it stands."""
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path))
    (file,) = find(GOLDEN / "three.jsonl.zst")
    ladle.Jsonl([file])
    (place,) = tmp_path.rglob("jsonl-1-*.index")
    _, golden = indexes.decode((GOLDEN / "jsonl-1.index").read_bytes())
    assert indexes.encode(golden, file) == place.read_bytes()
    monkeypatch.setattr(indexing, "build", lambda *_: pytest.fail("It was built again."))
    source = ladle.Jsonl([file], ["text", "meta"])
    assert source[2] == {"text": "c", "meta": {"score": 0.5}}
    refusal(source, 1, "line 3 ends before")
    assert fingerprint(as_reader(source)) == 2252971782
