"""Indexes files of tokens: parses their headers, and finds where their documents end."""

import io
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ladle.sources.formats import npy_headers
from ladle.sources.formats.tokens.stored import StoredArray
from ladle.sources.io.files import File
from ladle.sources.io.held import holding_an_end
from ladle.sources.io.indexes import Index

HEADER, MEGATRON, ENDS = "tokens-1", "megatron-1", "token-ends-1"

Advance = Callable[[int], None]

# The magic, the version, the type of the tokens, and the counts of sequences and of documents.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# The files of llm.c begin with 256 int32: a magic number, a version and the count of tokens.
_LLM_C_MAGICS, _LLM_C_BYTES = (20240520, 20240801), 1024
_SCANNED_TOKENS = 2**22


def header(file: File, advance: Advance) -> Index:
    """Find the offset of a file's tokens, and their dtype and row width if it has a header."""
    held = holding_an_end(file, last=False)
    head = held.read(0, 2**14)
    facts: dict[str, Any] = {"offset": 0, "dtype": None, "width": 0, "checksum": held.checksum()}
    if head.startswith(npy_headers.MAGIC):
        stream = io.BytesIO(head)
        shape, dtype, fortran, _ = npy_headers.read_header(file, stream, 0, file.size)
        if dtype.kind not in "iu" or not dtype.isnative or len(shape) not in (1, 2):
            raise file.damage(
                None,
                f"the array is {dtype} of shape {shape}. Tokens are whole numbers in this "
                "machine's byte order, flat or with one row for each document.",
            )
        if fortran and math.prod(shape) > max(shape):
            raise file.damage(None, "the array is in Fortran's order. Save it in C's order.")
        facts |= {"offset": stream.tell(), "dtype": dtype.str, "width": sum(shape[1:])}
    elif (
        len(head) >= _LLM_C_BYTES and (first := struct.unpack_from("<3i", head))[0] in _LLM_C_MAGICS
    ):
        widths = [own for own in (2, 4) if own * first[2] == file.size - _LLM_C_BYTES]
        if not widths:
            raise file.damage(
                file.size,
                f"the header promises {first[2]:,} tokens, and {file.size - _LLM_C_BYTES:,} bytes "
                "follow. Copy the file again.",
            )
        facts |= {"offset": _LLM_C_BYTES, "dtype": f"<u{widths[0]}"}
    return Index(facts, {})


def megatron(file: File, advance: Advance) -> Index:
    """Read a .idx file: the dtype of the tokens, and the token offset of each document's end."""
    data, start = file.read(), _MEGATRON_HEADER.size
    if len(data) < start or not data.startswith(_MEGATRON_MAGIC):
        raise file.damage(0, "this is not the index that Megatron writes. Move it away.")
    _, version, code, sequences, marks = _MEGATRON_HEADER.unpack_from(data)
    if version != 1 or code not in _MEGATRON_TYPES:
        raise file.damage(
            len(_MEGATRON_MAGIC),
            f"the index has version {version} and type {code}. Ladle reads version 1, of whole "
            "numbers.",
        )
    if len(data) < start + 12 * sequences + 8 * marks:
        raise file.damage(len(data), "the index was cut short. Copy the file again.")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = np.frombuffer(data, "<i4", sequences, start)
    pointers = np.frombuffer(data, "<i8", sequences, start + 4 * sequences)
    # The first sequence of each document, and then their count. Some writers list none.
    firsts = np.frombuffer(data, "<i8", marks, start + 12 * sequences)
    firsts = firsts if marks > 1 else np.arange(sequences + 1)
    bounds = np.append(0, np.cumsum(lengths, dtype=np.int64))
    follow = lengths.min(initial=0) >= 0 and np.array_equal(pointers, bounds[:-1] * dtype.itemsize)
    if not follow or firsts[0] or firsts[-1] != sequences or (np.diff(firsts) < 0).any():
        raise file.damage(start, "the documents do not follow one another. Write the index again.")
    return Index({"dtype": dtype.str}, {"ends": bounds[firsts[1:]].astype("<i8")})


def ends(arrays: Mapping[File, StoredArray], eos: int, file: File, advance: Advance) -> Index:
    """Scan a file for the place after each `eos`."""
    stored, found = arrays[file], [np.empty(0, "<i8")]
    step = _SCANNED_TOKENS * stored.dtype.itemsize
    for start in range(0, stored.size, _SCANNED_TOKENS):
        data = file.read(stored.offset + start * stored.dtype.itemsize, step)
        found.append(np.flatnonzero(np.frombuffer(data, stored.dtype) == eos) + (start + 1))
        advance(len(data))
    return Index({}, {"ends": np.concatenate(found, dtype="<i8")})
