"""Audio in tar shards, in the `ladle` command and in the report."""

import base64
import re

import numpy as np
import pytest
from support.commands import facts, ladle_command
from support.records import refusal, tar, written
from support.sounds import assert_close, encoded, folder, reference, sound

import ladle

CLIPS = {"a.wav": sound(), "b.flac": sound("flac", 9000, 48_000, 2), "c.mp3": sound("mp3")}


@pytest.fixture
def shard(tmp_path):
    return written(tmp_path / "a.tar", tar(CLIPS.items()))


@pytest.fixture
def root(tmp_path):
    files = {
        "cat/a.wav": sound(),
        "cat/b.flac": CLIPS["b.flac"],
        "dog/<c>.wav": sound(frames=200_000),
    }
    return folder(tmp_path / "clips", files)


def test_tar_decodes_audio_on_request(shard, tmp_path):
    fields, cache = {"audio": "wav;flac;mp3"}, ladle.Cache("1MB", path=tmp_path / "cache")
    assert [row["audio"] for row in ladle.Tar(shard, fields)] == list(CLIPS.values())
    for rate in (8000, 16_000):
        source = ladle.Tar(shard, fields, rate=rate)
        with ladle.Loader(source, 3, collate=list, cache=cache) as loader:
            for row, data in zip(next(iter(loader)), CLIPS.values(), strict=True):
                assert_close(row["audio"], reference(data, rate))


def test_damaged_and_overlong_audio_in_tar(tmp_path):
    silence = np.zeros((100_000, 2), np.int16)
    members = {
        "cut.wav": sound()[:-2],
        "long.flac": encoded(silence, 1000, format="FLAC"),
        "wide.flac": encoded(silence, 192_000, format="FLAC"),
        "good.wav": sound(),
    }
    path = written(tmp_path / "a.tar", tar(members.items()))
    source = ladle.Tar(path, rate=8000, max_sample_size="500kB")
    refusal(source, 0, r"cut\.wav, its header promises 8,000 bytes")
    refusal(source, 1, r"long\.flac, .* max_sample_size is 500,000")
    refusal(source, 2, r"wide\.flac, .* max_sample_size is 500,000")
    assert len(source[3]["wav"]) == 2000


def test_a_rate_that_tar_would_not_use(shard):
    with pytest.raises(ValueError, match="decode=False"):
        ladle.Tar(shard, decode=False, rate=8000)
    with pytest.raises(ValueError, match=r"none of the fields .* is audio"):
        ladle.Tar(shard, ["__key__"], rate=8000)


def test_inspect(root):
    found = facts(f"inspect {root}")
    assert (found["format"], found["classes"]) == ("Audio", {"cat": 2, "dog": 1})
    assert (found["rates"], found["channels"]) == ({"16000": 2, "48000": 1}, {"1": 2, "2": 1})
    assert found["seconds"] == {
        "total": 12.9375,
        "shortest": 0.1875,
        "median": 0.25,
        "longest": 12.5,
    }
    assert found["schema"][0] == {"name": "audio", "dtype": "float32", "shape": [None]}
    text = " ".join(ladle_command(f"inspect {root}/cat/a.wav {root}/cat/b.flac").out.split())
    assert (
        "Rates mixed 16,000 Hz (1), 48,000 Hz (1): Audio needs" in text
        and "Duration 438 ms" in text
    )


@pytest.mark.parametrize("options", ["", "-o decode=False"])
def test_inspect_finds_damage(root, options):
    folder(root, {"dog/d.flac": sound("flac")[:-5], "dog/e.wav": sound()[:-5]})
    damage = facts(f"inspect {root} --verify {options}", 1)["damage"]
    assert [fault["id"] for fault in damage] == [3, 4] and damage[0]["path"].endswith("d.flac")
    assert facts(f"inspect {root}/dog/e.wav", 1)["seconds"] is None


def test_index(root, tmp_path):
    line = f"index {root} --index-dir {tmp_path}/indexes"
    assert [facts(line)["indexed"] for _ in range(2)] == [3, 0]


def page_of(source, tmp_path, predictions=None):
    """Return a report in which the first sample is the hardest, and the clips that it plays."""
    ledger = ladle.Ledger(len(source))
    ledger.record(np.arange(len(source)), -np.arange(len(source), dtype=float), predictions)
    ladle.Report(ladle.Loader(source, 1), ledger).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    clips = map(base64.b64decode, re.findall('src="data:audio/flac;base64,(.*?)"', page))
    return page, list(map(reference, clips))


@pytest.mark.parametrize("decode", [True, False])
def test_the_hardest_clips(root, tmp_path, decode):
    source = ladle.Concat([ladle.Audio(root, rate=16_000, decode=decode)])
    page, clips = page_of(source, tmp_path, [1, 1, 0])
    assert list(map(len, clips)) == [4000, 3000, 160_000] and page.count("<polygon points") >= 3
    assert_close(clips[0], reference(sound()), 2**-15)
    texts = re.findall("<bdi>(.*?)</bdi>", page.partition('id="hardest"')[2])
    assert texts[:4] == ["250 ms at 16,000 Hz", "cat", "a.wav", "dog"]
    assert texts[8:] == [
        "12.5 s at 16,000 Hz, of which 10 s are shown",
        "dog",
        "&lt;c&gt;.wav",
        "cat",
    ]
    assert "media-src data:" in page


def test_clips_in_other_sources(shard, root, tmp_path):
    for source in (ladle.Tar(shard), ladle.Tar(shard, rate=8000), list(CLIPS.values())):
        assert list(map(len, page_of(source, tmp_path)[1])) == [4000, 3000, 4000]
    beside = {"audio": ladle.Audio(root, rate=8000), "vector": np.ones((3, 9), np.float32)}
    assert len(page_of(ladle.split(beside, [3])[0], tmp_path)[1]) == 3
