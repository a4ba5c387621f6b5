"""Checks and stores arguments that have one value for each sample: lengths, weights, labels."""

import binascii
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._casts import named_array
from ladle._keys import Ids

_PACKED_AT_ONCE = 2**18


def as_array(name: str, values: Any) -> NDArray[Any]:
    """Convert an argument to an array, without letting the cast merge distinct values."""
    array = backends.to_numpy(values) if backends.is_tensor(values) else named_array(name, values)
    if array.dtype.hasobject and array.ndim == 1 and isinstance(values, (list, tuple)):
        # A mix of numbers and text sorts only as text. Convert it, unless that merges values.
        text = np.asarray(values)
        if text.dtype.kind in "US" and _distinct(values) == len(np.unique(text)):
            return text
    return array


def _distinct(values: Any) -> int:
    """Count the distinct values by type and spelling, so that all NaNs are one."""
    return len({(isinstance(value, str), isinstance(value, bytes), str(value)) for value in values})


def column(name: str, values: Any) -> NDArray[Any]:
    array = as_array(name, values)
    if array.ndim != 1 or not array.size:
        raise ValueError(f"{name} has the shape {array.shape}. Give one value for each sample.")
    return array


def numbers(name: str, values: Any, *, least: float = -np.inf, whole: bool = False) -> NDArray[Any]:
    """Return finite numbers of at least `least`."""
    array = column(name, values)
    if array.dtype.kind not in ("iu" if whole else "biuf"):
        kind = "whole numbers" if whole else "numbers"
        raise TypeError(f"{name} holds values of type {array.dtype}. Give {kind}.")
    wrong = np.flatnonzero(~(np.isfinite(array) & (array >= least)))
    if wrong.size:
        bound = "" if least == -np.inf else f" of {least:g} or more"
        raise ValueError(
            f"{name}[{wrong[0]}] is {array[wrong[0]]}. Give every sample a finite number{bound}."
        )
    if whole and array.max() >= 2**63:
        raise ValueError(f"{name}[{array.argmax()}] is {array.max()}. Give less than 2**63.")
    return array


def classes(name: str, labels: NDArray[Any]) -> tuple[NDArray[Any], Ids]:
    """Return the sorted distinct labels, and each sample's index into them."""
    try:
        distinct, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise TypeError(
            f"The values of {name} cannot be sorted: {error}. Fill in the missing ones, and "
            "give them all one type."
        ) from None
    return distinct, codes.astype(np.int64, copy=False)


def check_count(name: str, count: int, samples: int) -> None:
    if count != samples:
        raise ValueError(
            f"{name} is for {count} samples, and the source has {samples}. Give one value for "
            "each sample of the source. For a part of a split, take values[part.ids]."
        )


def checksum(values: Ids) -> int:
    return zlib.crc32(np.ascontiguousarray(values, "<i8").data)


def packed(data: bytes, most: float = np.inf) -> str | None:
    """Return bytes as text for a state, or None if they do not compress to `most` bytes."""
    packer, pieces = zlib.compressobj(1), bytearray()
    for start in range(0, len(data), _PACKED_AT_ONCE):
        pieces += packer.compress(data[start : start + _PACKED_AT_ONCE])
        if len(pieces) > most:
            return None
    return binascii.b2a_base64(pieces + packer.flush(), newline=False).decode()


def unpacked(text: str, most: int) -> bytes:
    """Undo `packed`. Raise `ValueError` if the text is damaged, or holds over `most` bytes."""
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(binascii.a2b_base64(text), most + 1)
    except zlib.error as error:
        raise ValueError(f"its packed values cannot be read ({error}).") from None
    if len(data) > most or not unpacker.eof:
        raise ValueError("its packed values are cut short, or are too many.")
    return data
