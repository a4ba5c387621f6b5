"""Reads FLAC files.

`kernel.decode_flac(file, out)` decodes a whole file into `out`. It returns False if the file is
damaged, or has another number of frames than `out`. libsndfile decodes the file in that case, and
also when the kernel is not built.
"""

from contextlib import suppress

import numpy as np

from ladle import _native
from ladle.sources.formats.audio import sndfile
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.track import AudioError, Header, Waveform

MAGIC = b"fLaC"

# The offset from the magic number to the 64 bits that hold the rate, channels, depth and length.
_FACTS = 18
_LENGTH_BITS = 36
# The two possible headers of the block with those bits: with further blocks after it, and without.
_FIRST_BLOCKS = (b"\x00\x00\x00\x22", b"\x80\x00\x00\x22")


class FlacTrack(sndfile.SndfileTrack):
    """A FLAC file. `start` is the offset of its magic number, after any ID3 tags."""

    def __init__(self, data: Data, start: int) -> None:
        super().__init__(data)
        head = data.read(start, _FACTS + 8)
        if len(head) < _FACTS + 8 or head[4:8] not in _FIRST_BLOCKS:
            raise AudioError("its FLAC header is cut short or damaged")
        self._start, self._facts = start, int.from_bytes(head[_FACTS:])

    def header(self, max_seconds: float) -> Header:
        rate, channels = self._facts >> 44, (self._facts >> 41 & 7) + 1
        # An encoder that writes to a pipe leaves the length at 0.
        if not (frames := self._facts % 2**_LENGTH_BITS):
            with sndfile.opened(self.data) as sound:
                frames = sndfile.skip(sound, int(max_seconds * rate) + 1)
        return Header(frames, rate, channels)

    def read(self, header: Header, start: int, stop: int) -> Waveform:
        if stop - start < header.frames:
            return super().read(header, start, stop)
        if (kernel := _native.kernel) is not None:
            waveform = np.empty((header.frames, header.channels), np.float32)
            if kernel.decode_flac(self.data.view(self._start, self.data.size), waveform):
                return waveform
        return self._whole(header)

    def _whole(self, header: Header) -> Waveform:
        # libsndfile would stop at the stated length, and miss any extra audio. So it gets a copy
        # whose length field is 0.
        content, facts = self.data.whole()[self._start :], self._facts >> _LENGTH_BITS
        content = content[:_FACTS] + (facts << _LENGTH_BITS).to_bytes(8) + content[_FACTS + 8 :]
        with sndfile.opened(Data(content), whole=True) as sound:
            waveform = sndfile.take(sound, header.frames)
            has_more = None
            # A tag at the end makes the decoder fail, and so does a second file.
            with suppress(sndfile.soundfile().LibsndfileError):
                has_more = sndfile.skip(sound, 1) > 0
        if has_more is None:
            has_more = any(content.find(MAGIC + block, 1) > 0 for block in _FIRST_BLOCKS)
        if has_more:
            raise AudioError(f"its header promises {header.frames:,} frames, and it holds more")
        return waveform
