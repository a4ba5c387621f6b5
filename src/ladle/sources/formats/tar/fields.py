"""Decodes the fields of one tar sample, and limits the memory that they unpack to."""

import io
import json
import math
import zipfile
from typing import Any

import numpy as np

from ladle.sources.formats.audio import decoding as audio
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.losses import Loss
from ladle.sources.io.deflate import inflate

IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")
MAX_JSON_DEPTH = 100

_NUMBERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
_TEXTS = ("txt", "text", "transcript")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


class LimitError(ValueError):
    """A field exceeds a limit. The message ends with the remedy."""


class FieldDecoder:
    """Decodes the fields of one sample, and counts the memory that they take together.

    Attributes:
        losses: what decoding its images has lost so far.
    """

    __slots__ = ("_channels", "_image_bytes", "_limit", "_max_pixels", "_rate", "_size", "losses")

    def __init__(
        self, size: int, limit: int, channels: images.Channels, max_pixels: int, rate: int | None
    ) -> None:
        """`size` is the bytes of the sample in its shard, and `limit` is `max_sample_size`."""
        self._size, self._limit, self._image_bytes = size, limit, 0
        self._channels, self._max_pixels, self._rate = channels, max_pixels, rate
        self.losses: list[Loss] = []

    def decode(self, extension: str, data: bytes) -> Any:
        """Return the value of a field. An unknown extension leaves it as bytes."""
        if extension in IMAGES:
            return self._image(data)
        if self._rate and extension in audio.EXTENSIONS:
            return self._audio(data, self._rate)
        if extension in _NUMBERS:
            return int(data)
        if extension in _TEXTS:
            return data.decode()
        if extension in ("json", "jsn"):
            return _json(data)
        if extension == "npy":
            return _npy(data)
        return self._npz(data) if extension == "npz" else data

    def gunzip(self, data: bytes) -> bytes:
        """Decompress a field, counting the bytes. Gzip's own size field cannot be trusted."""
        self._size -= len(data)
        pieces = []
        for piece in inflate(iter([data]), "gzip"):
            self._grow(len(piece))
            pieces.append(piece)
        return b"".join(pieces)

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > self._limit:
            raise self._too_large(self._size)

    def _too_large(self, size: int) -> LimitError:
        return LimitError(
            f"the sample unpacks to {size:,} bytes or more, and max_sample_size is "
            f"{self._limit:,}. If the file is sound, raise that limit."
        )

    def encoded(self, data: bytes) -> Any:
        """Return an `EncodedImage` for `RandomCrop`, after checking its header and its size."""
        head = images.header(data, self._max_pixels)
        # Only the header of a JPEG tells what its own channels are.
        if (channels := self._channels or head.jpeg_channels) is None:
            return self._image(data)
        self._check_images()
        self._image_bytes += head.height * head.width * (channels if type(channels) is int else 1)
        return EncodedImage(data, channels=channels, max_pixels=self._max_pixels)

    def _check_images(self) -> None:
        # `max_pixels` bounds each image. This bounds a sample of many, such as a video's frames.
        if self._image_bytes > self._limit and self._image_bytes > 4 * self._max_pixels:
            raise LimitError(
                f"the sample's images decode to over {self._image_bytes:,} bytes, and "
                f"max_sample_size is {self._limit:,}. If the file is sound, raise that limit."
            )

    def _image(self, data: bytes) -> Any:
        self._check_images()
        pixels = images.decode_image(
            data, max_pixels=self._max_pixels, channels=self._channels, losses=self.losses
        )
        self._image_bytes += pixels.nbytes
        return pixels

    def _audio(self, data: bytes, rate: int) -> Any:
        output, track = audio.Output(rate, 1, self._limit / 4 / rate), audio.track_of(Data(data))
        try:
            header = audio.header_of(track, output.max_seconds)
        except audio.TooLongError:
            raise self._too_large(self._limit + 1) from None
        output.check(header)
        # The waveform at its stored rate must fit the limit too, though only the result is kept.
        if (most := self._size + 4 * output.values(header)) > self._limit:
            raise self._too_large(most)
        self._grow(4 * (length := output.length(header)))
        return audio.decode(track, header, output, 0, length)

    def _npz(self, data: bytes) -> dict[str, Any]:
        arrays = {}
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self._grow(sum(member.file_size for member in archive.infolist()) - len(data))
            for member in archive.infolist():
                # zipfile puts no bound on what the other methods unpack in one call.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"{member.filename} is compressed otherwise than by deflate")
                with archive.open(member) as stream:
                    # Without a size, `read` would inflate past the size that the archive states.
                    held = stream.read(member.file_size)
                is_array = held.startswith(np.lib.format.MAGIC_PREFIX)
                arrays[member.filename.removesuffix(".npy")] = _npy(held) if is_array else held
        return arrays


def _npy(data: bytes) -> Any:
    stream, npy = io.BytesIO(data), np.lib.format
    version = npy.read_magic(stream)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(stream)
    promised, held = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if min(shape, default=0) < 0 or (promised > held and not dtype.hasobject):
        raise ValueError(f"its header promises {promised:,} bytes, and it holds {held:,}")
    if dtype.hasobject or version not in ((1, 0), (2, 0)):
        # NumPy refuses objects, and only this call reads the UTF-8 names of version 3.
        return npy.read_array(io.BytesIO(data), allow_pickle=False)
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran else "C").copy("K")


def _json(data: bytes) -> Any:
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    if data.count(b"[") + data.count(b"{") > MAX_JSON_DEPTH and _depth(text) > MAX_JSON_DEPTH:
        raise LimitError(
            f"the JSON is nested more than {MAX_JSON_DEPTH} deep. Flatten it, leave the field "
            "out, or pass decode=False."
        )
    return json.loads(text)


def _depth(text: str) -> int:
    """Return how deep the brackets of JSON are nested, not counting those within strings."""
    plain = text.encode(errors="ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    steps = np.frombuffer(plain.translate(_DEPTH_STEPS, _NOT_STRUCTURE), np.int8)
    quoted = np.logical_xor.accumulate(steps == 0)
    return int(steps[~quoted].cumsum(dtype=np.int32).max(initial=0))
