"""Builds the index of an .npy or .npz file: the headers of its arrays, and a checksum."""

import ast
import io
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ladle.sources.io.files import File
from ladle.sources.io.held import holding_an_end
from ladle.sources.io.indexes import Index

KIND = "npy-1"
MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"

_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
_HEADER_CHARACTERS = 10_000  # NumPy's own limit


class Stored(NamedTuple):
    """The location, shape and type of one array in a file."""

    member: str | None  # its name in the archive, if it is compressed there
    offset: int  # of its values, or of the member
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    unicode: bool  # its header is in UTF-8, and not all ASCII
    # What is read to unpack a member: its own bytes, and the archive's directory.
    ranges: Sequence[tuple[int, int]] = ()

    def over(self, data: Any, offset: int, rows: int) -> NDArray[Any]:
        order: Any = "F" if self.fortran else "C"
        return np.ndarray((rows, *self.shape[1:]), self.dtype, data, offset, order=order)


def build(wanted: list[str] | None, file: File, advance: Callable[[int], None]) -> Index:
    held = holding_an_end(file, last=False)
    arrays = {
        name: array and array._replace(dtype=repr(npy.dtype_to_descr(array.dtype)))
        for name, array in _contents(held, wanted).items()
    }
    return Index({"arrays": arrays, "checksum": held.checksum()}, {})


def contents(index: Index) -> dict[str, Any]:
    """Return a file's arrays by name, with None for unwanted ones. An .npy file's is named ""."""
    return {name: facts and _stored(*facts) for name, facts in index.facts["arrays"].items()}


def _stored(member: str | None, offset: int, shape: list[int], dtype: str, *rest: Any) -> Stored:
    return Stored(member, offset, tuple(shape), _dtype(dtype), *rest)


@lru_cache(64)
def _dtype(text: str) -> np.dtype[Any]:
    return np.dtype(npy.descr_to_dtype(ast.literal_eval(text)))


def _contents(file: File, wanted: list[str] | None) -> dict[str, Any]:
    stream = file.open(4096)
    if stream.read(2) != ZIP_MAGIC[:2]:
        stream.seek(0)
        facts = read_header(file, stream, 0, file.size)
        return {"": Stored(None, stream.tell(), *facts)}
    arrays: dict[str, Any] = {}
    try:
        archive = zipfile.ZipFile(stream)
        starts = sorted(info.header_offset for info in archive.infolist())
        ends = dict(pairwise([*starts, file.size]))
        directory = max(
            (own.header_offset + own.compress_size for own in archive.infolist()), default=0
        )
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if wanted is not None and name not in wanted:
                arrays[name] = None
                continue
            with archive.open(info) as member:
                facts = read_header(file, member, info.header_offset, info.file_size)
                if info.compress_type != zipfile.ZIP_STORED:
                    ranges = (info.header_offset, ends[info.header_offset]), (directory, file.size)
                    arrays[name] = Stored(info.filename, info.header_offset, *facts, ranges)
                    continue
                lengths = _ZIP_HEADER.unpack(file.read(info.header_offset, _ZIP_HEADER.size))
                offset = info.header_offset + _ZIP_HEADER.size + sum(lengths) + member.tell()
                arrays[name] = Stored(None, offset, *facts)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise file.damage(
            file.size, f"the archive is damaged or cut short ({error}). Copy the file again."
        ) from None
    return arrays


def read_header(
    file: File, stream: IO[bytes], start: int, size: int
) -> tuple[tuple[int, ...], np.dtype[Any], bool, bool]:
    """Read the header of an array that takes `size` bytes, from the offset `start` of the file."""
    try:
        major, _ = npy.read_magic(stream)
        unicode = False
        if major == 3:
            (shape, fortran, dtype), unicode = _header_in_utf8(stream)
        else:
            read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran, dtype = read(stream)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise file.damage(
            start, f"this is no NumPy array, or its header is damaged ({error}). Check the path."
        ) from None
    if dtype.hasobject:
        raise file.damage(
            start,
            "an array holds pickled objects, which can run code when loaded. Leave it out of "
            "`columns`, or load a file that you trust with numpy.load(path, allow_pickle=True).",
        )
    held, promised = size - stream.tell(), dtype.itemsize * math.prod(shape)
    if held != promised or min(shape, default=0) < 0:
        raise file.damage(
            start + stream.tell() + min(held, abs(promised)),
            f"the header promises {promised} bytes of values, and {held} follow. The file was "
            f"{'cut short' if held < promised else 'appended to'}: save it again.",
        )
    return shape, dtype, fortran, unicode


def _header_in_utf8(stream: IO[bytes]) -> tuple[Any, bool]:
    """Read a header of version 3, and tell whether it has characters beyond ASCII.

    NumPy has no public reader for it. With those characters escaped, it is a header of version 2.
    """
    length = int.from_bytes(stream.read(4), "little")
    text = stream.read(min(length, 4 * _HEADER_CHARACTERS + 1)).decode()
    if len(text) > _HEADER_CHARACTERS:
        raise ValueError(f"it has more than {_HEADER_CHARACTERS:,} characters, which is the limit")
    escaped = text.encode("ascii", "backslashreplace")
    header = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
    return npy.read_array_header_2_0(header, max_header_size=len(escaped)), not text.isascii()
