"""Defines `Track`, which each audio format implements, and the error for unreadable audio."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.sources.formats.audio.data import Data

Waveform = NDArray[np.float32]

_ID3_HEADER, _ID3_HAS_FOOTER, _MOST_ID3_TAGS = 10, 0x10, 16


class Header(NamedTuple):
    """The size of a recording. A frame is one instant, with a value for each channel."""

    frames: int
    rate: int
    channels: int


class AudioError(ValueError):
    """A file cannot be decoded. The caller adds its name."""

    def __init__(self, problem: str, remedy: str = "Replace the file") -> None:
        super().__init__(f'{problem}. {remedy}, or use on_error="skip".')


class Track(ABC):
    """The audio in one file, at its stored rate. It holds nothing open, and is not thread-safe."""

    def __init__(self, data: Data) -> None:
        self.data = data

    @abstractmethod
    def header(self, max_seconds: float) -> Header:
        """Return the exact size, after checking for any damage that shows without decoding.

        If the frames have to be counted, counting may stop once it has passed `max_seconds`.
        """

    @abstractmethod
    def read(self, header: Header, start: int, stop: int) -> Waveform:
        """Decode a non-empty range of frames, into a new array of shape `(frames, channels)`."""


def past_id3(data: Data) -> int:
    """Return the offset after any ID3v2 tags with which a file begins."""
    place = 0
    for _ in range(_MOST_ID3_TAGS):
        tag = data.read(place, _ID3_HEADER)
        if len(tag) < _ID3_HEADER or not tag.startswith(b"ID3"):
            break
        size = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(reversed(tag[6:])))
        place += size + _ID3_HEADER * (2 if tag[5] & _ID3_HAS_FOOTER else 1)
    return place
