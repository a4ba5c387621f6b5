"""Identifies the files and joined sources within a source, for a saved state."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """One file of a source, or one in-memory source among several. `Contents` compares parts."""

    name: str  # for messages alone, so that a state holds for a copy of the files elsewhere
    checksum: int  # goes into states, so it must stay the same in every release
    is_file: bool


def combined(numbers: Iterable[int]) -> int:
    """Return one checksum for some numbers, in their order."""
    return zlib.crc32(np.fromiter(numbers, "<i8").tobytes())
