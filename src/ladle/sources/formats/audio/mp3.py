"""Reads MP3 files. Ladle finds and counts their packets, and libsndfile decodes them.

libsndfile alone is not enough. It estimates the length of a file without a Xing tag, and stops at
that estimate. It also gives wrong values just after a seek.

A packet is what the MP3 standard calls a frame.
"""

import math
import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ladle.sources.formats.audio import sndfile
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.track import AudioError, Header, Track, Waveform

# The first two bytes of a packet of layer III, in any version.
_SYNC = re.compile(rb"\xff[\xfa\xfb\xf2\xf3\xe2\xe3]")
_MPEG_1 = 3
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_KILOBITS = {
    True: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    False: (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
# `_RUN` valid packets in a row identify an MP3. They must begin within `_SEARCHED_BYTES`.
_RUN, _SEARCHED_BYTES = 3, 2**16
_WINDOW_BYTES, _LARGEST_PACKET = 2**20, 1441
_CHECKSUM_BYTES, _ID3V1_BYTES = 2, 128
_LARGE_TAGS = (b"APETAGEX", b"LYRICSBEGIN", b"ID3")
_DECODER_DELAY = 529
# A packet's audio depends on the two packets before it, and a packet may keep its bits up to 511
# bytes earlier in the file (the bit reservoir).
_OVERLAP, _RESERVOIR_BYTES = 2, 511


class _Tag(NamedTuple):
    """The Xing tag in a file's first packet, which describes the other packets."""

    packets: int
    size: int  # in bytes, with the tag's own packet. 0 if it does not say
    start: int  # the frames from here to `stop` are the recording, and the rest is padding
    stop: int


@cache
def _packet_sizes(version: int, rate_code: int) -> dict[bytes, int]:
    """Return the size of each possible packet of a stream, by its first three bytes."""
    if version not in _RATES or rate_code == 3:
        return {}
    rate, eighth = _RATES[version][rate_code], 144 if version == _MPEG_1 else 72
    return {
        bytes([0xFF, 0xE2 | version << 3 | unchecked, code << 4 | rate_code << 2 | low]): (
            eighth * 1000 * kilobits // rate + (low >> 1)
        )
        for code, kilobits in enumerate(_KILOBITS[version == _MPEG_1], 1)
        for unchecked in range(2)
        for low in range(4)
    }


def _sizes_like(head: bytes) -> dict[bytes, int]:
    return _packet_sizes(head[1] >> 3 & 3, head[2] >> 2 & 3) if len(head) > 2 else {}


def first_packet(data: Data, offset: int) -> int | None:
    """Return where a run of packets begins, at `offset` or soon after it."""

    def is_run(place: int) -> bool:
        sizes = _sizes_like(data.read(place, 3))
        for _ in range(_RUN):
            if (size := sizes.get(data.read(place, 3))) is None:
                return False
            if data.size - (place := place + size) in (0, _ID3V1_BYTES):
                break
        return True

    if is_run(offset):
        return offset
    places = (offset + sync.start() for sync in _SYNC.finditer(data.read(offset, _SEARCHED_BYTES)))
    return next(filter(is_run, places), None)


class Mp3Track(Track):
    """An MP3 file, whose first packet is at the offset `start`."""

    def __init__(self, data: Data, start: int) -> None:
        super().__init__(data)
        head = data.read(start, 4)
        version, self._sizes = head[1] >> 3 & 3, _sizes_like(head)
        self._rate = _RATES[version][head[2] >> 2 & 3]
        self._channels = 1 if head[3] >> 6 == 3 else 2
        self._packet_frames = 1152 if version == _MPEG_1 else 576
        side_bytes = ((17, 32) if version == _MPEG_1 else (9, 17))[self._channels - 1]
        self._overhead = 4 + side_bytes
        packet = data.read(start, self._sizes[head[:3]])
        body = packet[self._overhead :]
        is_tagged = body.startswith((b"Xing", b"Info"))
        self._start, self._audio = start, start + len(packet) * is_tagged
        self._tag = self._parsed_tag(body) if is_tagged else None

    def header(self, max_seconds: float) -> Header:
        most = math.ceil(max_seconds * self._rate / self._packet_frames) + 1
        if (tag := self._tag) is None:
            frames = (len(self._offsets(most)) - 1) * self._packet_frames
        else:
            frames = max(0, tag.stop - tag.start)
            # The tag is believed if it has the file's size right.
            spare = self.data.size - self._start - tag.size
            if spare not in (0, _ID3V1_BYTES) and tag.packets <= most:
                self._check(tag, len(self._offsets(tag.packets + 2)) - 1)
        return Header(frames, self._rate, self._channels)

    def read(self, header: Header, start: int, stop: int) -> Waveform:
        tag, is_whole, each = self._tag, stop - start == header.frames, self._packet_frames
        if tag is not None:
            start, stop = start + tag.start, stop + tag.start
        first, end = max(0, start // each - _OVERLAP), math.ceil(stop / each)
        offsets = self._offsets(tag.packets + 2 if tag and is_whole else end)
        if tag and (is_whole or len(offsets) <= end):
            self._check(tag, len(offsets) - 1)
        needed, reservoir = first, 0
        while first and reservoir < _RESERVOIR_BYTES:
            first -= 1
            reservoir += offsets[first + 1] - offsets[first] - self._overhead - _CHECKSUM_BYTES
        piece = self._piece(offsets[first : end + 1], needed - first)
        with sndfile.opened(piece, whole=True) as sound:
            return sndfile.take(sound, stop - first * each)[start - first * each :]

    def _piece(self, offsets: list[int], silent: int) -> Data:
        """Return the packets at `offsets` as a small MP3 file.

        The first `silent` packets are included only because they carry bits of later packets. Their
        own bits may be missing, which would make the decoder complain on stderr. So they are
        rewritten as silence.
        """
        piece, carried = bytearray(self.data.view(offsets[0], offsets[-1] - offsets[0])), 0
        side_bytes, width = self._overhead - 4, 9 if self._packet_frames == 1152 else 8
        for start, stop in pairwise(offset - offsets[0] for offset in offsets[: silent + 1]):
            side = start + 4 + _CHECKSUM_BYTES * (not piece[start + 1] & 1)
            # Its first field says how many bytes of earlier packets the decoder is to keep.
            kept = min(carried, 2**width - 1) << 8 * side_bytes - width
            piece[side : side + side_bytes] = kept.to_bytes(side_bytes)
            carried += max(0, stop - side - side_bytes)
        # The decoder needs at least two packets. It also estimates their number from the size of
        # the first, so pad the file to keep that estimate from being too low.
        piece *= 2 if len(offsets) == 2 else 1
        return Data(bytes(piece).ljust((len(offsets) + 1) * (offsets[1] - offsets[0] + 1), b"\0"))

    def _offsets(self, most: int) -> list[int]:
        """Return the offsets of up to `most` audio packets, followed by the end of the last."""
        offsets, size_of, place = [self._audio], self._sizes.get, self._audio
        while len(offsets) <= most and size_of(self.data.read(place, 3)):
            wanted = most + 1 - len(offsets)
            window, at = self.data.read(place, min(_WINDOW_BYTES, wanted * _LARGEST_PACKET)), 0
            for _ in range(wanted):
                if (size := size_of(window[at : at + 3])) is None:
                    break
                offsets.append(place + (at := at + size))
            place += at
        if place > self.data.size:
            raise AudioError(f"it is cut short, within the packet at byte {offsets[-2]:,}")
        if len(offsets) <= most:
            self._check_end(place)
        return offsets

    def _check_end(self, place: int) -> None:
        """Raise unless what follows the last packet is a tag, or a little padding."""
        rest, head = self.data.size - place, self.data.read(place, 16)
        if rest < 3 and head.startswith(b"\xff"):
            raise AudioError(f"it is cut short, within the packet at byte {place:,}")
        is_large = rest > _SEARCHED_BYTES and not head.startswith(_LARGE_TAGS)
        if is_large or first_packet(self.data, place) is not None:
            raise AudioError(f"its audio breaks off at byte {place:,} of {self.data.size:,}")

    def _check(self, tag: _Tag, packets: int) -> None:
        # Encoders differ on whether the tag's own packet counts.
        if packets * self._packet_frames < tag.stop or packets > tag.packets + 1:
            held = "more" if packets > tag.packets else f"{packets:,}"
            raise AudioError(f"its header promises {tag.packets:,} packets, and it holds {held}")

    def _parsed_tag(self, body: bytes) -> _Tag | None:
        flags, place, fields = int.from_bytes(body[4:8]), 8, []
        # The packets, the bytes, a table for seeking and the quality, each if its flag is set.
        for bit, length in enumerate((4, 4, 100, 4)):
            length *= flags >> bit & 1
            fields.append(int.from_bytes(body[place : (place := place + length)]))
        if not (packets := fields[0]):
            return None
        # LAME's part of the tag begins with the encoder's name, and tells what it has added.
        lame = body[place : place + 24]
        delay, padding = divmod(
            int.from_bytes(lame[21:]) if len(lame) == 24 and lame[0] else 0, 4096
        )
        stop = packets * self._packet_frames - max(0, padding - _DECODER_DELAY)
        return _Tag(packets, fields[1], delay + _DECODER_DELAY, stop)
