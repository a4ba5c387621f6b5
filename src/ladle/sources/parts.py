"""The files and joined sources that a source consists of, as a saved state knows them."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """One file of a source, or one source in memory among several."""

    name: str  # for messages alone, so that a state holds for a copy of the files elsewhere
    checksum: int  # goes into states, so it must stay the same in every release
    is_file: bool


def combined(numbers: Iterable[int]) -> int:
    """Return one checksum for some numbers, in their order."""
    return zlib.crc32(np.fromiter(numbers, "<i8").tobytes())
