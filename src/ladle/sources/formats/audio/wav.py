"""Reads WAV files, and checks their stated length. libsndfile silently corrects a wrong one."""

import struct

import numpy as np

from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.sndfile import SndfileTrack
from ladle.sources.formats.audio.track import AudioError, Header, Waveform

MAGIC = (b"RIFF", b"RIFX", b"RF64")

# Programs that write to a pipe cannot go back to the header, and leave one of these lengths there.
_OPEN_ENDED = (0xFFFFFFFF, 0x80000000, 0x7FFFFFFF, 0x7FFFF000)
_PCM, _EXTENSIBLE = 1, 0xFFFE
_MOST_CHUNKS, _MOST_CHANNELS = 1000, 1024
# After the audio, tolerate this many arbitrary bytes, or this many zeros.
_STRAY_BYTES, _PADDING_BYTES = 512, 2**16
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_SCALE = np.float32(2**-15)


class WavTrack(SndfileTrack):
    """A WAV file. NumPy converts 16-bit PCM, much faster than libsndfile and to equal values."""

    def __init__(self, data: Data) -> None:
        super().__init__(data)
        self._order = ">" if data.read(0, 4) == b"RIFX" else "<"
        # The rate and the channels, if the audio is 16-bit PCM.
        self._pcm16: tuple[int, int] | None = None
        self._start, self._size = self._find_audio()

    def header(self, max_seconds: float) -> Header:
        held = self.data.size - self._start
        if self._size > held or self._audio_follows():
            raise AudioError(
                f"its header promises {self._size:,} bytes of audio, and it holds {held:,}"
            )
        if self._pcm16 is None:
            return super().header(max_seconds)
        rate, channels = self._pcm16
        return Header(self._size // (2 * channels), rate, channels)

    def read(self, header: Header, start: int, stop: int) -> Waveform:
        if self._pcm16 is None:
            return super().read(header, start, stop)
        width = 2 * header.channels
        stored = self.data.view(self._start + start * width, (stop - start) * width)
        waveform = np.frombuffer(stored, f"{self._order}i2").astype(np.float32)
        waveform *= _SCALE
        return waveform.reshape(stop - start, header.channels)

    def _find_audio(self) -> tuple[int, int]:
        """Return the offset and the stated size of the audio, and note its format on the way."""
        place, long_size = 12, None
        for _ in range(_MOST_CHUNKS):
            if len(chunk := self.data.read(place, 8 + 26)) < 8:
                break
            name, size = struct.unpack_from(f"{self._order}4sI", chunk)
            place += 8
            if name == b"data":
                rest = self.data.size - place
                if long_size is not None:
                    return place, long_size
                return place, rest if size in _OPEN_ENDED else size
            if name == b"ds64":
                long_size = int.from_bytes(chunk[16:24], "little")
            elif name == b"fmt " and size >= 16:
                self._note_format(chunk[8:].ljust(26, b"\0"))
            place += size + size % 2
        raise AudioError("it is cut short or damaged before its audio begins")

    def _note_format(self, chunk: bytes) -> None:
        kind, channels, rate, width, bits, inner = struct.unpack(f"{self._order}HHI4xHH8xH", chunk)
        is_pcm = kind == _PCM or (kind, inner) == (_EXTENSIBLE, _PCM)
        if is_pcm and bits == 16 and width == 2 * channels and 0 < channels <= _MOST_CHANNELS:
            self._pcm16 = rate, channels

    def _audio_follows(self) -> bool:
        """Tell whether the stated end is followed by anything but a chunk, a tag or padding."""
        end = self._start + self._size
        if (rest := self.data.size - end) <= _STRAY_BYTES:
            return False
        # Some writers leave out the byte that makes a chunk's length even.
        for place in {end, end + self._size % 2}:
            chunk = self.data.read(place, 8)
            name, size = struct.unpack(f"{self._order}4sI", chunk)
            if chunk.startswith(_TAGS) or (all(32 <= byte < 127 for byte in name) and size < rest):
                return False
        return rest > _PADDING_BYTES or bool(self.data.read(end, rest).strip(b"\0"))
