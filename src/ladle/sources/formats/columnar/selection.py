"""Records the rows that `where` keeps. A partly kept block takes one bit for each row."""

import zlib
from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.io.indexes import Index

KIND = "where-1"

# The result for one block: keep all or none, a mask of kept rows, or the error from reading it.
Verdict = bool | NDArray[np.bool_] | FormatError


def as_index(verdicts: Sequence[Verdict], rows: Ids) -> Index:
    """Pack one file's verdicts into an index. A damaged block keeps all rows, which then fail."""
    counts, bits, damage = rows.astype("<i8"), [np.empty(0, np.uint8)], []
    for number, verdict in enumerate(verdicts):
        if isinstance(verdict, FormatError):
            # Without the path, since an index may be used for a copy of the file.
            problem = str(verdict).removeprefix(f"In {verdict.path}").partition(": ")[2]
            damage.append([number, verdict.offset, problem])
        elif isinstance(verdict, bool):
            counts[number] *= verdict
        elif 0 < (kept := np.count_nonzero(verdict)) < rows[number]:
            counts[number] = kept
            bits.append(np.packbits(verdict))
        else:
            counts[number] = kept
    return Index({"damage": damage}, {"counts": counts, "bits": np.concatenate(bits)})


class Selection:
    """The kept rows of all the files. Blocks are numbered as they are stored.

    Attributes:
        counts: the kept rows of each block.
        damage: the offset and the problem of each block whose filtered columns cannot be read.
        digest, checksum: identify the kept rows, for disk caches and for states, in every release.
    """

    def __init__(self, found: Sequence[Index], rows: Ids) -> None:
        """`found` has the index of each file, and `rows` the stored rows of each block."""
        self._rows = rows
        self.counts = np.concatenate([index.arrays["counts"] for index in found], dtype=np.int64)
        self._bits = np.concatenate([index.arrays["bits"] for index in found])
        is_divided = (self.counts > 0) & (self.counts < rows)
        self._starts = np.append(0, np.cumsum((rows + 7) // 8 * is_divided))
        self.damage: dict[int, tuple[int | None, str]] = {}
        first = 0
        for facts, arrays in found:
            self.damage |= {first + own: (at, problem) for own, at, problem in facts["damage"]}
            first += len(arrays["counts"])
        kept = self._kept(0, len(rows))
        self.digest, self.checksum = sha256(kept).hexdigest(), zlib.crc32(kept)

    def digest_of(self, first: int, stop: int) -> str:
        """Identify the kept rows of some blocks. Token files are named after the value."""
        return sha256(self._kept(first, stop)).hexdigest()

    def _kept(self, first: int, stop: int) -> bytes:
        bits = self._bits[self._starts[first] : self._starts[stop]]
        return self.counts[first:stop].astype("<i8").tobytes() + bits.tobytes()

    def mask(self, number: int) -> NDArray[np.bool_] | None:
        """Return the mask of kept rows of a block that has some. None if all its rows are kept."""
        bits = self._bits[self._starts[number] : self._starts[number + 1]]
        return np.unpackbits(bits, count=self._rows[number]).view(bool) if len(bits) else None
