"""JSON Lines that is read in blocks: what is fetched, and what is held in memory or on disk."""

import gc
import gzip
import pickle
import re
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support import flat, ids_of, run
from support.json_lines import PACKERS, in_pieces, lines, zstd
from support.records import rest, written

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.blocks import record_blocks, record_files, scan
from ladle.sources.io import unpacked

BLOCK = 2**18
_DIGITS = np.random.default_rng(0).integers(48, 58, (3000, 1000), np.uint8)
ROWS = [{"id": row, "text": digits.tobytes().decode()} for row, digits in enumerate(_DIGITS)]
DATA = lines(ROWS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = self.server.files[self.path]
        asked = [int(place) for place in re.findall(r"\d+", self.headers.get("Range", ""))]
        body = data[asked[0] : asked[1] + 1] if asked else data
        self.send_response(206 if asked else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{len(data)}"')
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(body))
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.sent = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """A function that lists the unpacked copies on disk."""
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: list(tmp_path.glob("cache/unpacked/*/*"))


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (record_blocks, record_files, scan):
        monkeypatch.setattr(module, "BLOCK", BLOCK)
    monkeypatch.setattr(unpacked, "LARGE", 2 * BLOCK)


def thirds(pack):
    return [pack(lines(ROWS[start : start + 1000])) for start in range(0, 3000, 1000)]


def texts(source, **options):
    with ladle.Loader(source, 50, workers=0, **options) as loader:
        return {int(i): text for data in loader for i, text in zip(*data.values(), strict=True)}


LAYOUTS = {
    "plain": lambda: [DATA],
    "gzip": lambda: [gzip.compress(DATA, 1)],
    "gzip members": lambda: [in_pieces(PACKERS["gzip"], DATA, 9999)],
    "small frames": lambda: [in_pieces(zstd, DATA, 99_999)],
    "large frames": lambda: [in_pieces(zstd, DATA, 999_999)],
    "a frame a file": lambda: thirds(zstd),
    "all kinds": lambda: [thirds(pack)[n] for n, pack in enumerate(PACKERS.values())],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pass_fetches_each_file_about_once(server, copies, small_blocks, layout):
    server.files = {f"/{n}.jsonl": data for n, data in enumerate(LAYOUTS[layout]())}
    for shuffle in (False, True):
        source = ladle.open([server.url + name for name in server.files], shuffle_window=BLOCK * 2)
        blocks = as_reader(source).traits.blocks
        assert blocks.windows > 3
        server.sent.clear()
        assert texts(source, shuffle=shuffle) == {row["id"]: row["text"] for row in ROWS}
        # Where two blocks meet, both fetch the piece that the compressor wrote there.
        cuts, piece = (
            len(blocks.nbytes) - len(server.files),
            90_000 if "frames" in layout else 40_000,
        )
        assert sum(server.sent) <= sum(map(len, server.files.values())) + cuts * piece
        assert len(server.sent) < 1.5 * len(blocks.nbytes)


def test_the_blocks_of_zstd_are_frames_and_decide_the_ids(tmp_path, copies, small_blocks):
    data = in_pieces(zstd, DATA[:600_000], 100_000) + zstd(DATA[600_000:])
    source = ladle.Jsonl(written(tmp_path / "file", data), shuffle_window=BLOCK)
    assert as_reader(source).traits.blocks.starts.tolist() == [0, 196, 489, 587, 3000]
    assert flat(ids_of(ladle.Loader(source, 4, shuffle=True), 1)) == [2463, 2376, 2411, 1865]


def test_a_large_frame_is_not_held_in_memory(tmp_path, copies):
    row = {"text": "x" * 2**16}
    path = written(tmp_path / "file", zstd(lines([row]) * 640))
    ladle.Jsonl(written(tmp_path / "imports", zstd(lines([row]))))[0]
    tracemalloc.start()
    source = ladle.Jsonl(path)
    assert all(source[index] == row for index in range(639, -1, -1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22 and [copy.stat().st_size for copy in copies()] == [640 * len(lines([row]))]
    del source
    gc.collect()
    assert not copies()


def test_readers_share_a_copy_and_keep_few(server, copies, small_blocks):
    server.files = {f"/{n}": zstd(lines(ROWS[n : n + 600])) for n in range(12)}
    source = ladle.Jsonl([server.url + name for name in server.files], shuffle_window=BLOCK)
    others = [pickle.loads(pickle.dumps(source)) for _ in range(4)]
    server.sent.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda other: other[599], others)) == [ROWS[599]] * 4
    assert sum(server.sent) == len(server.files["/0"])
    del others
    gc.collect()
    for number in range(12):
        assert source[600 * number] == ROWS[number] and 1 <= len(copies()) <= 3


def test_the_copy_of_a_killed_process_is_not_trusted(tmp_path, copies, small_blocks):
    path = written(tmp_path / "file", zstd(DATA))
    code = f"""
        import os, ladle
        from ladle.sources.io import unpacked
        unpacked.LARGE = {BLOCK}
        source = ladle.Jsonl("file")
        source[0]
        os._exit(0)
    """
    run(tmp_path, code)
    (left,) = copies()
    written(left, bytes(len(DATA)))
    other = written(left.with_name("other"), b"of another file")
    assert ladle.Jsonl(path)[2999] == ROWS[2999] and not other.exists()


def test_a_large_frame_that_is_cut_short(tmp_path, copies, small_blocks):
    source = ladle.Jsonl(written(tmp_path / "file", zstd(lines(ROWS[:900]))[:-99]))
    assert len(source) > 600 and rest(source)[0] == list(range(len(source) - 1))


def test_a_cache_folder_that_cannot_be_written(tmp_path, copies, small_blocks):
    source = ladle.Jsonl(written(tmp_path / "file", zstd(DATA)))
    written(tmp_path / "cache/unpacked", b"")
    with pytest.raises(ladle.FormatError, match=r"cannot be unpacked into .* Set LADLE_CACHE_DIR"):
        source[0]
