"""Turns the bytes of an audio file into a waveform, at the rate and with the channels asked for."""

import math
import numbers
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

from ladle._checks import whole
from ladle._extras import require
from ladle.sources.formats.audio import flac, mp3, ogg, sndfile, wav
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.track import AudioError, Header, Track, Waveform, past_id3

EXTENSIONS = ("wav", "wave", "flac", "ogg", "oga", "opus", "mp3")
STORED = "stored"
MAX_SECONDS = 3600
# 2 GiB of float32: the most that one call decodes or returns.
MAX_VALUES = 2**29
MAX_RATE, MAX_RATIO, MAX_CHANNELS = 10_000_000, 1000, 1024

# A file is refused if it has more than 8 bytes a value, plus 64 MiB for tags and the like.
_BYTES_A_VALUE, _SPARE_BYTES = 8, 2**26
# soxr's filter reaches this far to each side, in frames of the lower rate.
_REACH = 128


class TooLongError(AudioError):
    """A recording lasts longer than `max_seconds`."""


class Output(NamedTuple):
    """The requested form of a waveform. A `rate` or `channels` of None keeps the file's own."""

    rate: int | None
    channels: int | None
    max_seconds: float

    @classmethod
    def checked(cls, rate: Any, channels: Any, max_seconds: Any) -> "Output":
        """Validate the user's arguments, and build an `Output` from them."""
        if isinstance(max_seconds, bool) or not isinstance(max_seconds, numbers.Real):
            raise TypeError(f"max_seconds must be a number, not {max_seconds!r}.")
        if not 0 < float(max_seconds) <= 1e9:
            raise ValueError(f"max_seconds is {max_seconds}. Use a number above 0, up to 1e9.")
        return cls(
            _count_or_stored("rate", rate, MAX_RATE),
            _count_or_stored("channels", channels, MAX_CHANNELS),
            float(max_seconds),
        )

    def length(self, header: Header) -> int:
        """Return the frames of a whole recording at the output's rate, rounded as by soxr."""
        return (2 * header.frames * (self.rate or header.rate) + header.rate) // (2 * header.rate)

    def values(self, header: Header) -> int:
        """Return the largest number of values that the recording has at any stage of decoding."""
        result = self.length(header) * (self.channels or header.channels)
        return max(header.frames * header.channels, result)

    def check(self, header: Header) -> None:
        """Raise if a recording cannot be given this rate and these channels."""
        rate, channels = self.rate or header.rate, self.channels or header.channels
        if max(rate, header.rate) > MAX_RATIO * min(rate, header.rate):
            raise AudioError(
                f"its rate of {header.rate:,} Hz and rate={rate} differ by more than the limit "
                f"of {MAX_RATIO:,} times",
                "Choose another rate",
            )
        if channels != header.channels and 1 not in (channels, header.channels):
            raise AudioError(
                f"its {header.channels} channels cannot be made {channels}",
                'Pass channels=1 or channels="stored"',
            )


def _count_or_stored(name: str, value: Any, most: int) -> int | None:
    if not isinstance(value, str):
        return whole(name, value, most=most)
    if value != STORED:
        raise ValueError(f'{name} is {value!r}. Give a number, or "stored" for each file\'s own.')
    return None


@cache
def _soxr() -> Any:
    return require("soxr", "audio", "Reading audio")


def libraries() -> None:
    """Import soundfile and soxr, or raise an error that says how to install them."""
    sndfile.soundfile()
    _soxr()


def track_of(data: Data) -> Track:
    """Detect a file's format from its contents, and return the matching `Track`."""
    head = data.read(0, 12)
    if head.startswith(wav.MAGIC) and head[8:] == b"WAVE":
        return wav.WavTrack(data)
    if head.startswith(ogg.MAGIC):
        return ogg.OggTrack(data)
    if data.read(start := past_id3(data), 4) == flac.MAGIC:
        return flac.FlacTrack(data, start)
    if (packet := mp3.first_packet(data, start)) is not None:
        return mp3.Mp3Track(data, packet)
    if start or len(head) < 12 or head[0] == 0xFF:
        raise AudioError("it is cut short, or holds no WAV, FLAC, Ogg or MP3")
    return sndfile.SndfileTrack(data)


def header_of(track: Track, max_seconds: float) -> Header:
    """Return the size of a recording, or raise if it is damaged or past a limit."""
    frames, rate, channels = header = track.header(max_seconds)
    if not 0 < rate <= MAX_RATE:
        raise AudioError(f"its header gives a rate of {rate:,} Hz, outside 1 to {MAX_RATE:,}")
    if frames > max_seconds * rate:
        raise TooLongError(
            f"it lasts longer than max_seconds={max_seconds:g}, with at least {frames:,} frames "
            f"at {rate:,} Hz",
            "Raise the limit",
        )
    if track.data.size > _BYTES_A_VALUE * frames * channels + _SPARE_BYTES:
        raise AudioError(f"its {track.data.size:,} bytes are far too many for {frames:,} frames")
    return header


def check_size(values: int) -> None:
    if values > MAX_VALUES:
        raise AudioError(
            f"{values:,} values would be decoded at once, and the limit is {MAX_VALUES:,}",
            "Take excerpts, with decode=False",
        )


def decode(track: Track, header: Header, output: Output, start: int, stop: int) -> Waveform:
    """Decode the frames from `start` to `stop`, which are counted at the output's rate."""
    rate, channels = output.rate or header.rate, output.channels or header.channels
    if start == stop:
        return np.zeros(0 if output.channels == 1 else (0, channels), np.float32)
    first, end, lead = _needed(header, rate, start, stop)
    check_size(max((end - first) * header.channels, (stop - start) * channels))
    waveform = track.read(header, first, end)
    if channels < header.channels:
        waveform = _mean_of_channels(waveform)
    if rate != header.rate:
        waveform = resampled(waveform, header.rate, rate)[lead : lead + stop - start]
        # soxr rounds the length in floating point, which at a tie can give one frame less.
        waveform = padded(waveform, stop - start)
    if channels > header.channels:
        waveform = waveform.repeat(channels, axis=1)
    return np.ascontiguousarray(waveform[:, 0] if output.channels == 1 else waveform)


def resampled(waveform: Waveform, stored_rate: int, rate: int) -> Waveform:
    return cast(Waveform, _soxr().resample(waveform, stored_rate, rate, "HQ"))


def padded(waveform: Waveform, length: int) -> Waveform:
    """Add silence to the end of a waveform that is shorter than `length`."""
    if len(waveform) == length:
        return waveform
    longer = np.zeros((length, *waveform.shape[1:]), np.float32)
    longer[: len(waveform)] = waveform
    return longer


def _needed(header: Header, rate: int, start: int, stop: int) -> tuple[int, int, int]:
    """Return the range of stored frames to decode, and how many resampled frames to drop first.

    The range begins at an instant that is a whole frame at both rates. Resampling it then gives
    the same values as resampling the whole recording.
    """
    if rate == header.rate:
        return start, stop, 0
    common = math.gcd(header.rate, rate)
    stored_period, period = header.rate // common, rate // common
    reach = math.ceil(_REACH * max(1, rate / header.rate))
    periods = max(0, start - reach) // period
    end = min(header.frames, (stop + reach) * stored_period // period + 1)
    return periods * stored_period, end, start - periods * period


def _mean_of_channels(waveform: Waveform) -> Waveform:
    # Many times quicker than `mean` over an axis this short.
    total = waveform[:, 0] + waveform[:, 1]
    for channel in waveform.T[2:]:
        total += channel
    total /= waveform.shape[1]
    return total[:, None]
