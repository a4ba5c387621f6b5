"""Reads Ogg files, with Vorbis or Opus, and checks that they are whole."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from ladle.sources.formats.audio.sndfile import SndfileTrack
from ladle.sources.formats.audio.track import AudioError, Header, Waveform

MAGIC = b"OggS"

_PAGE = struct.Struct("<5sBqI8xB")  # magic and version, flags, granule, stream, segments
_PAGE_START, _FIRST_PAGE = MAGIC + b"\0", MAGIC + b"\0\2"
_ENDS_STREAM = 4
# How much of the file's end to search for pages. Most pages are small, so the first try is short.
# The second covers two pages of the largest size, and a tag.
_TAILS = (2**14, 2**17 + 2**12)
# The first pages of streams that play together lie within this many bytes.
_OPENING_BYTES = 1024
_LONGEST_VORBIS_BLOCK = 8192


class _Page(NamedTuple):
    """The header of one Ogg page."""

    flags: int
    granule: int  # the frames up to its end, or -1 if no packet ends on it
    stream: int


class OggTrack(SndfileTrack):
    """An Ogg file. It is checked for truncation, which libsndfile reads as a shorter recording."""

    def header(self, max_seconds: float) -> Header:
        last = next(self._pages_from_the_end(), None)
        if last is None or not last.flags & _ENDS_STREAM:
            raise AudioError("it is cut short: no page ends its stream")
        if last.stream != _PAGE.unpack(self.data.read(0, _PAGE.size))[3]:
            raise _several_streams()
        return super().header(max_seconds)

    def read(self, header: Header, start: int, stop: int) -> Waveform:
        if stop - start == header.frames and self.data.whole().rfind(_FIRST_PAGE) > _OPENING_BYTES:
            raise _several_streams()
        return super().read(header, start, stop)

    def seek_point(self, header: Header, start: int) -> int:
        if b"OpusHead" in self.data.read(0, 64):
            # The decoder needs some time to reach the state that it would have had.
            return max(0, start - header.rate)
        # libsndfile lands on the wrong frame if it seeks into the last page of a Vorbis file.
        granules = (page.granule for page in self._pages_from_the_end() if page.granule >= 0)
        last = next(granules, 0)
        before = next((granule for granule in granules if granule < last), 0)
        return max(0, min(start, header.frames - (last - before) - _LONGEST_VORBIS_BLOCK))

    def _pages_from_the_end(self) -> Iterator[_Page]:
        """Yield the last few pages that are complete."""
        done = self.data.size
        for length in _TAILS:
            offset = max(0, self.data.size - length)
            tail = self.data.read(offset, length)
            while (place := tail.rfind(_PAGE_START, 0, done - offset)) >= 0:
                done, table = offset + place, place + _PAGE.size
                if table <= len(tail):
                    _, flags, granule, stream, segments = _PAGE.unpack_from(tail, place)
                    if table + segments + sum(tail[table : table + segments]) <= len(tail):
                        yield _Page(flags, granule, stream)


def _several_streams() -> AudioError:
    return AudioError(
        "it holds several Ogg streams, and only the first could be read", "Convert it to FLAC"
    )
