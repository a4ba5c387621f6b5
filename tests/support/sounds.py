"""Audio files, and what soundfile and soxr make of them."""

import functools
import io

import numpy as np
import soundfile
import soxr

# What to tell soundfile to write, by a name that ends as the file's should.
KINDS = {
    "wav": {"format": "WAV"},
    "24.wav": {"format": "WAVEX", "subtype": "PCM_24"},
    "big-endian.wav": {"format": "WAV", "endian": "BIG"},
    "float.wav": {"format": "WAV", "subtype": "FLOAT"},
    "rf64.wav": {"format": "RF64"},
    "adpcm.wav": {"format": "WAV", "subtype": "IMA_ADPCM"},
    "flac": {"format": "FLAC"},
    "ogg": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {"format": "MP3"},
    # Its packets are too small to hold a tag.
    "untagged.mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.95},
}


def signal(frames, channels=1, seed=0):
    """A tone with bursts of noise, so that the bit rate varies."""
    steps = np.arange(frames)[:, None]
    noise = np.random.default_rng(seed).normal(0, 0.1, (frames, channels))
    return (0.4 * np.sin(steps * 0.07) + noise * (steps % 8000 < 3000)).astype(np.float32)


def encoded(waveform, rate, **options):
    soundfile.write(stream := io.BytesIO(), waveform, rate, **options)
    return stream.getvalue()


@functools.cache
def sound(kind="wav", frames=4000, rate=16_000, channels=1):
    """Return the bytes of a file."""
    return encoded(signal(frames, channels, seed=frames), rate, **KINDS[kind])


def reference(data, rate=None, *, mono=True):
    waveform, stored = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    waveform = waveform.mean(axis=1) if mono else waveform
    return waveform if rate in (None, stored) else soxr.resample(waveform, stored, rate, "HQ")


def assert_close(waveform, wanted, tolerance=1e-6):
    assert (waveform.dtype, waveform.shape) == (np.float32, wanted.shape)
    assert np.abs(waveform - wanted).max(initial=0) <= tolerance


def folder(root, files):
    """Write `{name: bytes}` under `root`, and return that."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root
