"""Holds a recording before it is decoded, and decodes all of it or an excerpt."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from ladle._checks import whole
from ladle._errors import FormatError
from ladle.sources.formats.audio import decoding
from ladle.sources.formats.audio.data import Data, PagedData
from ladle.sources.formats.audio.decoding import MAX_SECONDS, MAX_VALUES, Output
from ladle.sources.formats.audio.track import AudioError, Header, Waveform
from ladle.sources.io.files import File

# A file up to this size is read at once. A larger one is read in pages, as excerpts need them.
_HELD_BYTES = 2**20
_LOCAL_PAGE, _REMOTE_PAGE = 2**16, 2**18
_STATE_VERSION = 1
_UNNAMED = "<audio bytes>"


class EncodedAudio:
    """A recording that has not been decoded yet. Taking an excerpt decodes only that part.

    `Audio(decode=False)` gives these in place of waveforms. You can also build one from the bytes
    of a file. Lengths and positions count frames after resampling.

    - `data`: the bytes of a WAV, FLAC, Ogg or MP3 file, or a dict of `"bytes"` and `"path"`, as
      Hugging Face stores audio.
    - `path`: a name for the recording in error messages.
    - `rate`: the rate to resample to, in Hz, or `"stored"` to keep the file's own.
    - `channels`: 1 averages the file's channels, and gives the shape `(frames,)`. A larger number,
      or `"stored"` for the file's own channels, gives `(frames, channels)`.
    - `max_seconds`: a longer recording raises `FormatError`.

    Attributes:

    - `path`: the recording's file, or `"<audio bytes>"` if no path is known.
    """

    def __init__(
        self,
        data: Any,
        path: str | None = None,
        *,
        rate: int | Literal["stored"],
        channels: int | Literal["stored"] = 1,
        max_seconds: float = MAX_SECONDS,
    ) -> None:
        if isinstance(data, Mapping) and "bytes" in data:
            data, path = data["bytes"], path or data.get("path")
        is_array = isinstance(data, np.ndarray) and data.dtype == np.uint8
        if not (is_array or isinstance(data, (bytes, bytearray, memoryview))):
            raise TypeError(
                f"data is a {type(data).__name__}. Give the bytes of an audio file. For paths, use "
                "ladle.Audio."
            )
        output = Output.checked(rate, channels, max_seconds)
        self._hold(bytes(data), _UNNAMED if path is None else str(path), output, None)

    def _hold(self, held: bytes | File, path: str, output: Output, header: Header | None) -> None:
        self._held, self.path, self._output, self._known = held, path, output, header

    @property
    def data(self) -> bytes:
        """The bytes of the file."""
        return self._held.read() if isinstance(self._held, File) else self._held

    @property
    def rate(self) -> int:
        """The rate of the decoded waveform, in Hz."""
        return self._output.rate or self._header.rate

    @property
    def length(self) -> int:
        """The length of the whole recording, in frames at `rate`."""
        return self._output.length(self._header)

    def decode(self, length: int | None = None, *, start: int = 0) -> Waveform:
        """Decode the recording, or a part of it, to a float32 array.

        A part that does not lie within the recording raises `ValueError`.

        - `length`: the number of frames to decode. None decodes to the end.
        - `start`: the first frame to decode.
        """
        start, total = whole("start", start, 0), self.length
        stop = total if length is None else start + whole("length", length, 0)
        if not start <= stop <= total:
            raise ValueError(
                f"The frames from {start:,} to {stop:,} do not lie within the {total:,} of "
                f"{self.path}. Count them at {self.rate:,} Hz."
            )
        try:
            track = decoding.track_of(self._data())
            return decoding.decode(track, self._header, self._output, start, stop)
        except AudioError as error:
            raise damage(self.path, error) from error.__cause__

    def random_crop(self, length: int, rng: np.random.Generator) -> Waveform:
        """Decode an excerpt from a random place, as a float32 array.

        - `length`: the number of frames. A shorter recording is padded with zeros at its end.
        - `rng`: the NumPy generator that chooses the place, such as the one given to `augment`.
        """
        channels = self._output.channels or self._header.channels
        length, total = whole("length", length, most=MAX_VALUES // channels), self.length
        start = int(rng.random() * (max(0, total - length) + 1))
        return decoding.padded(self.decode(min(length, total), start=start), length)

    @property
    def _header(self) -> Header:
        if self._known is None:
            try:
                track = decoding.track_of(self._data())
                header = decoding.header_of(track, self._output.max_seconds)
                self._output.check(header)
            except AudioError as error:
                raise damage(self.path, error) from error.__cause__
            self._known = header
        return self._known

    def _data(self) -> Data:
        if not isinstance(file := self._held, File):
            return Data(file)
        return PagedData(file, _LOCAL_PAGE if file.remote is None else _REMOTE_PAGE)

    def __getstate__(self) -> tuple[Any, ...]:
        # Disk caches store this state. So it holds plain values, and never a file's credentials.
        held: Any = self._held
        if isinstance(held, File):
            held = (held.size, held.stamp) if held.remote is None else held.read()
        header = self._known and tuple(self._known)
        return _STATE_VERSION, held, self.path, tuple(self._output), header

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, held, path, output, header = state
        held = held if isinstance(held, bytes) else File(path, *held)
        self._hold(held, path, Output(*output), header and Header(*header))

    def __repr__(self) -> str:
        return f"<encoded audio {self.path}>"


def encoded_file(file: File, header: Header, output: Output) -> EncodedAudio:
    """Build an `EncodedAudio` for a file whose header is already known from the index."""
    audio = EncodedAudio.__new__(EncodedAudio)
    file.check()
    held = file.read() if file.size <= _HELD_BYTES else file
    audio._hold(held, file.path, output, header)  # noqa: SLF001
    return audio


def damage(path: str, problem: AudioError | str) -> FormatError:
    return FormatError(f"In {path}: {problem}", path)
