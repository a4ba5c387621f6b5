"""The indexes of audio files, and audio on a server."""

import pickle
import shutil

import numpy as np
import pytest
from support import GOLDEN
from support.range_server import range_server
from support.sounds import assert_close, encoded, folder, reference, signal, sound

import ladle
from ladle.sources.formats.audio import indexing
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.decoding import header_of, track_of
from ladle.sources.io import indexes
from ladle.sources.io.paths import find
from ladle.sources.reader import fingerprint, reader_of


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LADLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return tmp_path / "cache"


@pytest.fixture
def headers_read(monkeypatch):
    """Return a function that tells how many headers have been read since it was last called."""
    read, paged = [], indexing.PagedData
    monkeypatch.setattr(indexing, "PagedData", lambda *own: read.append(0) or paged(*own))
    return lambda: (len(read), read.clear())[0]


@pytest.fixture
def server():
    with range_server() as server:
        yield server


def test_thousands_of_files_have_a_few_indexes(tmp_path, cache, headers_read):
    root = folder(tmp_path / "a", {f"{at:04}.wav": sound(frames=at % 7) for at in range(2500)})
    wanted = [at % 7 for at in range(2500)]
    assert ladle.Audio(root).lengths.tolist() == wanted and headers_read() == 2500
    assert 2 <= len(list(cache.rglob("audio-1-*.index"))) <= 10
    backwards = ladle.Audio(sorted(root.iterdir(), reverse=True), rate=32_000)
    assert backwards.lengths.tolist() == [2 * own for own in wanted[::-1]] and headers_read() == 0
    folder(root, {"0000.wav": sound(frames=9), "0000b.wav": sound(frames=8)})
    assert ladle.Audio(root).lengths.tolist() == [9, 8, *wanted[1:]] and headers_read() < 1250


def test_an_index_dir_serves_another_machine(tmp_path, cache, headers_read):
    root = folder(tmp_path / "a", {"1.mp3": sound("mp3"), "2.wav": b"?"})
    ladle.Audio(root, index_dir=root / "indexes")
    shutil.rmtree(cache), headers_read()
    root = root.rename(tmp_path / "b")
    source = ladle.Audio(root, index_dir=root / "indexes")
    assert source.lengths.tolist() == [4000, 0] and headers_read() == 0
    with pytest.raises(ladle.FormatError, match=r"b.2\.wav: it is cut short"):
        source[1]


def test_the_golden_index(cache, headers_read):
    """A released index is what is built today, and is used as it stands."""
    ladle.Audio(GOLDEN / "clips", rate=8000)
    (place,) = cache.rglob("audio-1-*.index")
    _, golden = indexes.decode((GOLDEN / "audio-1.index").read_bytes())
    stand_in = indexing._stand_in(find(GOLDEN / "clips", deep=True))
    assert indexes.encode(golden, stand_in) == place.read_bytes() and headers_read() == 3
    source = ladle.Audio(GOLDEN / "clips", rate=8000)
    assert source.lengths.tolist() == [15, 0, 40] and headers_read() == 0
    # States hold these.
    reader = reader_of(source)
    assert (fingerprint(reader), reader.listed_parts()[0].checksum) == (430527027, 2154004988)


def test_a_folder_in_a_bucket(server, tmp_path):
    clips = {"a/1.flac": sound("flac", 60_000), "a/2.ogg": sound("ogg"), "b/3.mp3": sound("mp3")}
    server.files |= {f"/bucket/all/{name}": data for name, data in clips.items()}
    s3 = {"endpoint_url": server.url, "key": "a", "secret": "b"}
    options = {"storage_options": s3 | {"client_kwargs": {"region_name": "us-east-1"}}}
    assert ladle.Audio("s3://bucket/all", **options).labels.tolist() == [0, 0, 1]
    assert len(server.ranges) == 3 and max(length for *_, length in server.ranges) == 2**14
    assert ladle.Audio("s3://bucket/all/{a,b}", **options).labels is None
    server.ranges.clear()
    source = ladle.open("s3://bucket/all", local_cache=ladle.Cache("9MB", tmp_path), **options)
    assert server.ranges == []
    for index, data in [*enumerate(clips.values())] * 2:
        assert_close(source[index][0], reference(data))
    assert len(server.ranges) == 3


@pytest.mark.parametrize("kind", ["WAV", "FLAC"])
def test_an_excerpt_fetches_a_part_of_a_large_file(kind, server, tmp_path):
    noise = np.random.default_rng(0).integers(-(2**15), 2**15, 3_000_000, np.int16)
    data = server.files["/long"] = encoded(
        noise, 16_000, format=kind, **{"compression_level": 0} if kind == "FLAC" else {}
    )
    cache = ladle.Cache("20MB", tmp_path / "ranges")
    audio = ladle.Audio(f"{server.url}/long?token=hidden", decode=False, local_cache=cache)[0]
    for most in (len(data) / 4, 0):
        server.ranges.clear()
        assert np.array_equal(audio.decode(800, start=2_000_000) * 2**15, noise[2_000_000:][:800])
        assert server.sent() <= most
    assert b"hidden" not in (pickled := pickle.dumps(audio)) and pickle.loads(pickled).data == data


def test_a_server_that_refuses_is_not_taken_for_damage(server):
    server.files["/a.wav"] = sound()
    server.before = lambda number: None if number else 403
    with pytest.raises(PermissionError):
        ladle.Audio(f"{server.url}/a.wav")
    assert ladle.Audio(f"{server.url}/a.wav").lengths.tolist() == [4000]


def test_a_failed_read_within_libsndfile_keeps_its_error():
    class Failing(Data):
        def read(self, offset, length):
            if offset > 30_000:
                raise TimeoutError
            return super().read(offset, length)

    track = track_of(Failing(encoded(signal(50_000), 8000, format="FLAC")))
    with pytest.raises(TimeoutError):
        track.read(header_of(track, 60), 45_000, 46_000)
