"""Reads audio through libsndfile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from ladle._extras import require
from ladle.sources.formats.audio.data import Data, Stream
from ladle.sources.formats.audio.track import AudioError, Header, Track, Waveform

_BLOCK_VALUES = 2**18


@cache
def soundfile() -> Any:
    return require("soundfile", "audio", "Reading audio")


@cache
def _sound_class() -> Any:
    class Sound(soundfile().SoundFile):  # type: ignore[misc]
        """A `SoundFile` that does not seek after each read, which is slow and can lose samples."""

        def seekable(self) -> bool:
            return False

        def can_seek(self) -> bool:
            return bool(super().seekable())

    return Sound


@contextmanager
def opened(data: Data, *, whole: bool = False) -> Iterator[Any]:
    """Open a `SoundFile`, and convert its errors to `AudioError`.

    Pass `whole` if the whole file will be read. It is then read from a copy, without the GIL.
    """
    stream = Stream(data)
    descriptor = _memory_file(data.whole()) if whole else None
    try:
        # libsndfile closes the descriptor, also when it cannot open the file.
        with _sound_class()(stream if descriptor is None else descriptor) as sound:
            yield sound
    except soundfile().LibsndfileError as error:
        said = error.error_string.removeprefix("Error : ").rstrip(".")
        raise AudioError(f"libsndfile cannot decode it ({said})") from error
    finally:
        if stream.error is not None:
            raise stream.error


def _memory_file(content: bytes) -> int | None:
    """Copy `content` to an in-memory file, and return its descriptor, or None if that fails.

    libsndfile reads a descriptor without the GIL. To read a `Stream`, it takes the GIL every few
    KiB.
    """
    if not hasattr(os, "memfd_create"):
        return None
    with suppress(OSError):
        descriptor, written = os.memfd_create("ladle-audio"), None
        try:
            written = os.pwrite(descriptor, content, 0)
        finally:
            if written != len(content):
                os.close(descriptor)
        return descriptor if written == len(content) else None
    return None


def take(sound: Any, frames: int) -> Waveform:
    """Read the next `frames` frames, and raise if the file has fewer."""
    waveform = np.empty((frames, sound.channels), np.float32)
    if (count := len(sound.read(out=waveform))) != frames:
        raise AudioError(f"it is cut short or has a gap: {count:,} of {frames:,} frames are there")
    return waveform


def skip(sound: Any, frames: int) -> int:
    """Decode and drop up to `frames`, and return how many there were."""
    block = np.empty((min(frames, _BLOCK_VALUES // sound.channels), sound.channels), np.float32)
    done = 0
    while done < frames and (count := len(sound.read(out=block[: frames - done]))):
        done += count
    return done


class SndfileTrack(Track):
    """A file in any format that libsndfile can read."""

    def header(self, max_seconds: float) -> Header:
        with opened(self.data) as sound:
            # libsndfile only estimates the length of MPEG audio, and stops at that estimate.
            if sound.subtype.startswith("MPEG"):
                raise AudioError("it holds MPEG audio, but is no plain MP3", "Convert it to FLAC")
            return Header(sound.frames, sound.samplerate, sound.channels)

    def read(self, header: Header, start: int, stop: int) -> Waveform:
        with opened(self.data, whole=stop - start == header.frames) as sound:
            place = self.seek_point(header, start) if start and sound.can_seek() else 0
            if place:
                sound.seek(place)
            skip(sound, start - place)
            return take(sound, stop - start)

    def seek_point(self, header: Header, start: int) -> int:
        """Return the frame from which to decode, so that those from `start` on come out right."""
        return start
