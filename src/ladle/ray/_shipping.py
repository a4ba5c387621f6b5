"""Sends a recipe to other machines, with one copy of its large arrays for each."""

import io
import os
import pickle
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._errors import WorkerError
from ladle.fetch import shipping
from ladle.fetch.arena import Arena, Bytes
from ladle.fetch.failure import describe
from ladle.fetch.pickling import register_classes, set_aside
from ladle.fetch.recipe import Recipe

# Ray's store shares arrays read-only. Smaller ones are not worth that surprise.
_SHARED_FROM_BYTES = 2**20
_PROBES, _PROBE_BYTES = 16, 4096


class NoArena(Arena):
    """Shared memory of which there is none, so that all goes into the messages."""

    def __init__(self) -> None:
        pass

    def allocate(self, nbytes: int) -> None:
        return None

    def locate(self, array: NDArray[Any]) -> None:
        return None


class Shipment(NamedTuple):
    pickled: bytes
    buffers: list[Bytes]

    @classmethod
    def of(cls, recipe: Recipe) -> "Shipment":
        buffers: list[memoryview] = []
        file = io.BytesIO()
        pickler = _Pickler(file, 5, set_aside(buffers, _SHARED_FROM_BYTES))
        pickler.classes = {}
        try:
            pickler.dump(recipe)
            pickler.dump(dict(pickler.classes))
        except Exception as error:
            raise WorkerError(
                f"The source or a callback cannot be sent to actors: {describe(error)}. "
                "Open files and connections in the dataset's open_worker method."
            ) from error
        register_classes(pickler.classes)
        return cls(file.getvalue(), [np.frombuffer(buffer, np.uint8) for buffer in buffers])

    def unpack(self) -> tuple[Recipe, dict[int, type]]:
        """Return the recipe, and its classes, which stay registered while they are referenced."""
        unpickler = pickle.Unpickler(io.BytesIO(self.pickled), buffers=self.buffers)
        recipe, classes = unpickler.load(), unpickler.load()
        register_classes(classes)
        return recipe, classes


class _Pickler(shipping._Pickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if type(reduced) is tuple and reduced[0] is shipping._mapped_array:
            # A copy of the file will do on another machine, where its inode means nothing.
            path, _, *geometry = reduced[1]
            return _mapped_array, (path, _mark(path), *geometry)
        return reduced


def _mark(path: str) -> tuple[int, int]:
    """Identify a file by its size and some evenly spread bytes."""
    size, checksum = os.path.getsize(path), 0
    with open(path, "rb") as file:
        for turn in range(_PROBES):
            file.seek(max(0, size - _PROBE_BYTES) * turn // (_PROBES - 1))
            checksum = zlib.crc32(file.read(_PROBE_BYTES), checksum)
    return size, checksum


def _mapped_array(path: str, mark: tuple[int, int], *geometry: Any) -> NDArray[Any]:
    if _mark(path) != mark:
        raise OSError(f"{path} differs from the file that the trainer has mapped")
    return shipping._array(np.memmap(path, np.uint8, "r"), *geometry)
