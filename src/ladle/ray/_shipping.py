"""Pickles a pipeline spec for Ray actors, so that each machine holds its large arrays once."""

import os
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.arena import Arena, Bytes
from ladle.fetch.workers import spec_pickling

# Ray's store shares arrays read-only. Smaller arrays are copied, and so stay writable.
_SHARED_FROM_BYTES = 2**20
_PROBES, _PROBE_BYTES = 16, 4096


class NoArena(Arena):
    """An arena that never allocates. Actors share no memory, so all data goes in the messages."""

    def __init__(self) -> None:
        pass

    def allocate(self, nbytes: int) -> None:
        return None

    def locate(self, array: NDArray[Any]) -> None:
        return None


class ActorSpec(NamedTuple):
    """A pickled pipeline spec and its large buffers, which the pool puts in Ray's object store."""

    pickled: bytes
    buffers: list[Bytes]

    @classmethod
    def of(cls, spec: PipelineSpec) -> "ActorSpec":
        pickled, buffers = spec_pickling.dump(spec, _Pickler, _SHARED_FROM_BYTES)
        return cls(pickled, [np.frombuffer(buffer, np.uint8) for buffer in buffers])


class _Pickler(spec_pickling.Pickler):
    """Pickles a memory map by its path and a fingerprint, so that other machines can open it."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(reduced) is tuple and reduced[0] is spec_pickling.mapped_array:
            # A copy of the file will do on another machine, where its inode means nothing.
            path, _, *geometry = reduced[1]
            return _mapped_array, (path, _fingerprint(path), *geometry)
        return reduced


def _fingerprint(path: str) -> tuple[int, int]:
    """Identify a file by its size and some evenly spread bytes."""
    size, checksum = os.path.getsize(path), 0
    with open(path, "rb") as file:
        for turn in range(_PROBES):
            file.seek(max(0, size - _PROBE_BYTES) * turn // (_PROBES - 1))
            checksum = zlib.crc32(file.read(_PROBE_BYTES), checksum)
    return size, checksum


def _mapped_array(path: str, fingerprint: tuple[int, int], *geometry: Any) -> NDArray[Any]:
    if _fingerprint(path) != fingerprint:
        raise OSError(f"{path} differs from the file that the trainer has mapped")
    return spec_pickling.array_over(np.memmap(path, np.uint8, "r"), *geometry)
