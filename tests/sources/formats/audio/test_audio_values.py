"""Waveforms and excerpts of each format, against soundfile and soxr."""

import io
import os
import pickle

import numpy as np
import pytest
import soundfile
from support import GOLDEN
from support.sounds import KINDS, assert_close, encoded, folder, reference, signal, sound

import ladle
from ladle import EncodedAudio
from ladle.fetch.cache import codec, stored_names
from ladle.sources.formats.audio import sndfile

every_kind = pytest.mark.parametrize("kind", KINDS)
ID3 = b"ID3\3\0\0\0\0\1\0" + bytes(128)


def stored(data, **options):
    return EncodedAudio(data, rate="stored", **options)


@every_kind
@pytest.mark.parametrize("channels", [1, 2])
def test_values_and_lengths(kind, channels, tmp_path):
    data = sound(kind, 30_011, 24_000, channels)
    path = folder(tmp_path, {f"a.{kind}": data}) / f"a.{kind}"
    for rate in (None, 16_000, 44_100):
        for wanted in (1, "stored"):
            source = ladle.Audio(path, rate=rate, channels=wanted)
            waveform = source[0]
            tolerance = 1e-6 if "mp3" in kind else 0
            assert_close(waveform, reference(data, rate, mono=wanted == 1), tolerance)
            assert source.lengths.tolist() == [len(waveform)] and source.rate == (rate or 24_000)
            assert waveform.flags.writeable and waveform.flags.c_contiguous


@every_kind
@pytest.mark.parametrize("rate", [24_000, 22_050])
def test_an_excerpt_is_that_part_of_the_whole(kind, rate, capfd):
    audio = EncodedAudio(sound(kind, 70_001, 24_000), rate=rate)
    whole, last = audio.decode(), audio.length - 700
    for start in (0, 1, *range(977, last, 4999), last - 900, last):
        tolerance = 1e-3 if kind == "opus" else 1e-6
        assert_close(audio.decode(700, start=start), whole[start : start + 700], tolerance)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("first", "second"), [(8000, 48_000), (44_100, 16_000), (96_000, 8000), (12_345, 16_000)]
)
def test_resampled_excerpts_of_loud_noise(first, second):
    noise = np.random.default_rng(0).uniform(-1, 1, 2 * first + 77).astype(np.float32)
    audio = EncodedAudio(encoded(noise, first, **KINDS["float.wav"]), rate=second)
    whole = audio.decode()
    for start in range(0, len(whole) - 300, second // 4):
        assert_close(audio.decode(300, start=start), whole[start : start + 300], 1e-5)


@pytest.mark.parametrize(
    "rates", [(48_000, 16_000), (32_000, 16_000), (44_100, 16_000), (8000, 22_050)]
)
def test_lengths_round_as_soxr_does(rates):
    for frames in (*range(8), 80, 240, 441, 1001):
        audio = EncodedAudio(data := sound("wav", frames, rates[0]), rate=rates[1])
        assert_close(audio.decode(), reference(data, rates[1]), 0)
        assert audio.length == len(audio.decode())


@pytest.mark.parametrize("kind", ["24.wav", "flac", "mp3", "ogg"])
def test_an_excerpt_decodes_little_else(kind, monkeypatch):
    counts, sound_class = [], sndfile._sound_class()

    def read(self, out):
        counts.append(len(result := soundfile.SoundFile.read(self, out=out)))
        return result

    audio = EncodedAudio(sound(kind, 200_000), rate=8000)
    monkeypatch.setattr(sound_class, "read", read)
    audio.decode(1000, start=50_000)
    assert 2000 < sum(counts) < 10_000


def test_random_crops():
    ramp = np.arange(1, 7, dtype=np.int16)
    audio, rng = stored(encoded(ramp, 8000, format="FLAC")), np.random.default_rng(0)
    crops = {tuple(audio.random_crop(4, rng) * 2**15) for _ in range(40)}
    assert crops == {(1, 2, 3, 4), (2, 3, 4, 5), (3, 4, 5, 6)}
    assert (audio.random_crop(8, rng) * 2**15).tolist() == [1, 2, 3, 4, 5, 6, 0, 0]
    assert stored(sound(frames=0), channels=2).random_crop(3, rng).tolist() == [[0, 0]] * 3


def test_channels():
    three = sound("flac", channels=3)
    assert_close(stored(three).decode(), reference(three))
    assert_close(stored(sound(), channels=2).decode(), np.stack([reference(sound())] * 2, 1), 0)
    with pytest.raises(ladle.FormatError, match=r"3 channels cannot be made 2\. Pass channels=1"):
        stored(three, channels=2).decode()


def test_an_mp3_without_a_tag_is_counted_and_not_estimated():
    """libsndfile would go by the first packet, which is large here, and stop early."""
    data = sound("mp3", 60_000, 48_000)
    bare = stored(data[data.index(data[:2], 100) :])
    assert soundfile.info(io.BytesIO(bare.data)).frames < 50_000 < bare.length
    assert len(bare.decode()) == bare.length
    # Only the tag tells of the encoder's delay.
    assert_close(bare.decode()[1105:][:60_000], reference(data))


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("wav", lambda data: data[:40] + b"\xff" * 4 + data[44:]),
        ("wav", lambda data: data + b"LIST" + (900).to_bytes(4, "little") + bytes(900)),
        ("wav", lambda data: data[:36] + b"odd \1\0\0\0x\0" + data[36:] + bytes(4000)),
        ("flac", without_length),
        ("flac", lambda data: ID3 + data + b"TAG" + bytes(125)),
        ("mp3", lambda data: ID3 + bytes(300) + data + b"TAG" + bytes(125)),
        ("mp3", lambda data: data + b"APETAGEX" + b"\xff\xfb\x90" * 99),
        ("untagged.mp3", lambda data: ID3 + data + b"TAG" + bytes(125)),
        ("ogg", lambda data: data + b"TAG" + bytes(125)),
    ],
)
def test_tags_and_open_lengths_change_nothing(kind, change):
    audio, wanted = stored(change(sound(kind, 9000))), reference(sound(kind, 9000))
    assert audio.length == len(wanted)
    assert_close(audio.decode(), wanted)
    assert_close(audio.decode(100, start=8000), wanted[8000:8100])


def test_other_formats_that_libsndfile_knows():
    for options in ({"format": "NIST"}, {"format": "AIFF"}, {"format": "WAV", "subtype": "GSM610"}):
        audio = stored(data := encoded(signal(3000), 8000, **options))
        assert_close(audio.decode(), reference(data), 0)
        assert_close(audio.decode(50, start=2000), reference(data)[2000:2050], 0)


@pytest.mark.parametrize("kind", ["24.wav", "ogg", "mp3"])
def test_without_files_in_memory(kind, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert_close(stored(sound(kind)).decode(), reference(sound(kind)))


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: EncodedAudio("a.wav", rate=8000), TypeError, "For paths, use ladle.Audio"),
        (lambda: EncodedAudio(b"", rate=16e3), TypeError, "rate must be a whole number"),
        (lambda: EncodedAudio(b"", rate="16k"), ValueError, 'a number, or "stored"'),
        (lambda: stored(b"", channels=0), ValueError, "channels is 0"),
        (lambda: stored(b"", max_seconds=float("nan")), ValueError, "max_seconds is nan"),
        (lambda: stored(sound()).decode(2, start=3999), ValueError, "within the 4,000"),
        (lambda: stored(sound()).decode(start=4001), ValueError, "within the 4,000"),
        (lambda: stored(sound()).random_crop(0.5, None), TypeError, "length must be a whole"),
    ],
)
def test_wrong_arguments(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_the_golden_pickle():
    """A disk cache holds these bytes for an `EncodedAudio`."""
    audio = codec._Unpickler(io.BytesIO((GOLDEN / "encoded-audio-1.pickle").read_bytes())).load()
    data = (GOLDEN / "clips/b/two.flac").read_bytes()
    assert (audio.data, audio.path, audio.rate, audio.length) == (data, "two.flac", 4000, 20)
    assert_close(audio.decode(), reference(data, 4000))
    assert pickle.dumps(audio, 5) == (GOLDEN / "encoded-audio-1.pickle").read_bytes()
    assert (EncodedAudio.__module__, "EncodedAudio") in stored_names.PICKLED
