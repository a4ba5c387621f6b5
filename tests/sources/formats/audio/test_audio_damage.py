"""Damaged and overlong audio names itself, and can be skipped."""

import os
import tracemalloc

import numpy as np
import pytest
from support import every_worker
from support.effort import examples
from support.sounds import KINDS, encoded, folder, signal, sound

import ladle
from ladle import EncodedAudio

FRAMES = 40_000


def whole(kind):
    return sound(kind, FRAMES)


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def with_hole(kind):
    return patched(whole(kind), len(whole(kind)) * 2 // 3, bytes(600))


def flac_of(frames, rate=16_000, channels=1):
    return patched(
        whole("flac"), 18, (rate << 44 | channels - 1 << 41 | 15 << 36 | frames).to_bytes(8)
    )


def mp3_of(packets):
    return patched(whole("mp3"), whole("mp3").index(b"Xing") + 8, packets.to_bytes(4))


def wav_of(size):
    return patched(whole("wav"), 40, size.to_bytes(4, "little"))


# Each with what its error says, and whether the header shows it.
FAULTS = {
    "empty": (lambda: b"", "holds no WAV", True),
    "text": (lambda: b"<html>Not found</html>" * 9, "libsndfile cannot decode", True),
    "a WAV that overstates": (lambda: wav_of(2**30), "promises 1,073,741,824 bytes", True),
    "a WAV that understates": (lambda: wav_of(2000), "promises 2,000 bytes", True),
    "a WAV never finished": (lambda: wav_of(0), "promises 0 bytes", True),
    "a rate of 0": (lambda: patched(whole("wav"), 24, bytes(4)), "rate of 0 Hz", True),
    "a rate of 2": (lambda: patched(sound(), 24, b"\2\0\0\0"), "1,000 times", True),
    "a FLAC of weeks": (lambda: flac_of(2**36 - 1), "max_seconds=3600", True),
    "a FLAC of gigabytes": (lambda: flac_of(2**30, 655_350, 8), "decoded at once", True),
    "a FLAC that overstates": (lambda: flac_of(FRAMES + 1), "40,000 of 40,001 frames", False),
    "a FLAC that understates": (lambda: flac_of(4096), "4,096 frames, and it holds more", False),
    "two FLACs": (lambda: whole("flac") * 2, "holds more", False),
    "a hole in FLAC": (lambda: with_hole("flac"), "cannot decode", False),
    "an MP3 that overstates": (lambda: mp3_of(5000), "promises 5,000 packets", False),
    "an MP3 that understates": (lambda: mp3_of(20), "20 packets, and it holds more", False),
    "an MP3 of years": (lambda: mp3_of(2**31), "max_seconds", True),
    "two MP3s": (lambda: whole("mp3") * 2, "holds more", True),
    "a hole in MP3": (lambda: with_hole("mp3"), "breaks off", False),
    "a hole in a bare MP3": (lambda: with_hole("untagged.mp3"), "breaks off", True),
    "half a download": (lambda: whole("untagged.mp3") + bytes(99_000), "breaks off", True),
    "a hole in Ogg": (lambda: patched(sound("ogg", 200_000), 15_000, bytes(9)), "gap", False),
    "two Oggs": (lambda: whole("ogg") + sound("ogg"), "several Ogg streams", True),
    "one Ogg twice": (lambda: whole("ogg") * 2, "several Ogg streams", False),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_its_file(fault, tmp_path):
    make, match, is_in_header = FAULTS[fault]
    source = ladle.Audio(folder(tmp_path, {"bad.wav": make(), "good.wav": sound()}), rate=8000)
    with pytest.raises(ladle.FormatError, match=f'bad.wav: .*{match}.*on_error="skip"') as caught:
        source[0]
    assert caught.value.path == str(tmp_path / "bad.wav")
    assert (source.lengths[0] == 0) == is_in_header and len(source[1][0]) == 2000
    with pytest.raises(ladle.FormatError, match=f"In row 7: .*{match}"):
        EncodedAudio(make(), rate=8000, path="row 7").decode()


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_is_never_taken_for_a_shorter_clip(kind):
    data = whole(kind)
    for size in (3, 20, 43, 101, len(data) // 2 | 1, len(data) - 1):
        with pytest.raises(ladle.FormatError):
            EncodedAudio(data[:size], rate=8000).decode()


@pytest.mark.parametrize("kind", KINDS)
def test_changed_bytes_give_the_stated_length_or_an_error(kind):
    rng, descriptors = np.random.default_rng(0), set(os.listdir("/dev/fd"))
    for turn in range(examples(40)):
        data = np.frombuffer(sound(kind), np.uint8).copy()
        data[rng.integers(64 if turn % 2 else len(data), size=2)] = rng.integers(256, size=2)
        audio = EncodedAudio(data, rate=8000, max_seconds=10)
        try:
            assert audio.random_crop(100, rng).shape == (100,)
            assert audio.decode().shape == (audio.length,)
        except ladle.FormatError as error:
            assert "<audio bytes>" in str(error)
    assert set(os.listdir("/dev/fd")) <= descriptors


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg", "mp3", "untagged.mp3"])
@pytest.mark.parametrize("decode", [True, False])
def test_max_seconds(kind, decode, tmp_path):
    folder(tmp_path, {f"long.{kind}": whole(kind)})
    source = ladle.Audio(tmp_path, max_seconds=2.4, decode=decode)
    with pytest.raises(ladle.FormatError, match=r"long\..*max_seconds=2\.4.*Raise the limit"):
        source[0]
    assert ladle.Audio(tmp_path, max_seconds=2.7).lengths[0] >= FRAMES


def test_a_small_file_of_long_silence_takes_no_memory():
    data = encoded(np.zeros(2_000_000, np.int16), 1000, format="FLAC")
    unstated = patched(data, 22, bytes(4))
    tracemalloc.start()
    for one in (data, unstated):
        with pytest.raises(ladle.FormatError, match="max_seconds=600"):
            EncodedAudio(one, rate="stored", max_seconds=600).decode()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


def test_a_huge_file_with_little_audio_is_not_read(tmp_path):
    os.truncate(folder(tmp_path, {"a.flac": sound("flac")}) / "a.flac", 2**30)
    with pytest.raises(ladle.FormatError, match="far too many for 4,000 frames"):
        ladle.Audio(tmp_path)[0]


@every_worker
def test_skipping_under_a_budget_of_tokens(workers, tmp_path):
    files = {f"{index}.wav": sound(frames=1000 * index) for index in range(1, 5)}
    files |= {"5.wav": whole("wav"), "6.flac": sound("flac")[:-9], "7.mp3": b"?"}
    source = ladle.Audio(folder(tmp_path, files), max_seconds=1)
    options = {"order": ladle.Buckets(source.lengths), "collate": ladle.Pad(), "workers": workers}
    loader = ladle.Loader(source, ladle.Tokens(8000), on_error="skip", max_errors=3, **options)
    with loader, pytest.warns(UserWarning):
        batches = list(loader.batches())
    assert sorted(index for one in batches for index in one.ids[one.mask]) == [0, 1, 2, 3]
    assert max(batch.data[0].size for batch in batches) <= 8000
    assert all(name in loader.stats.errors[index] for index, name in enumerate(files) if index > 3)


@pytest.mark.parametrize("decode", [True, False])
def test_a_file_that_has_changed_or_gone(decode, tmp_path):
    large = encoded(signal(600_000), 16_000, format="WAV")
    source = ladle.Audio(folder(tmp_path, {"a.wav": large, "b.wav": sound()}), decode=decode)
    (tmp_path / "a.wav").write_bytes(sound())
    (tmp_path / "b.wav").unlink()
    for index, match in enumerate(["a.wav: the file has changed", "b.wav was not found"]):
        with pytest.raises(ladle.FormatError, match=match):
            source[index]
