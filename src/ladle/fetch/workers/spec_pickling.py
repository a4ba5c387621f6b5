"""Pickles a pipeline spec for worker processes, without giving each a copy of the data."""

import io
import marshal
import os
import pickle
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from ladle import backends
from ladle._errors import WorkerError
from ladle.fetch.samples.failure import describe
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.transport.arena import Address, Arena, Bytes, Mappings
from ladle.fetch.transport.basics import file_behind
from ladle.fetch.transport.packed import pack_if_worthwhile
from ladle.fetch.transport.pickling import aligned, register_classes, set_aside
from ladle.sources.memory.dataset import Dataset

_SHARED_FROM_BYTES = 1024


class PickledSpec(NamedTuple):
    """A pipeline spec as it is sent to each worker process. `pack` makes it."""

    pickled: bytes
    # The large buffers of the pickle, as addresses in shared memory if that had room.
    buffers: list[Address] | list[bytearray]


def dump(
    spec: PipelineSpec, kind: "type[Pickler]", apart_from_bytes: int
) -> tuple[bytes, list[memoryview]]:
    """Pickle a spec and its classes. Return the pickle, and the large buffers left out of it."""
    buffers: list[memoryview] = []
    file = io.BytesIO()
    pickler = kind(file, 5, set_aside(buffers, apart_from_bytes))
    pickler.classes = {}
    try:
        pickler.dump(spec)
        pickler.dump(dict(pickler.classes))
    except Exception as error:
        raise WorkerError(
            f"The source or a callback cannot be sent to worker processes: {describe(error)}. "
            "Open files and connections in the dataset's open_worker method, or use Threads."
        ) from error
    register_classes(pickler.classes)
    return file.getvalue(), buffers


def load(pickled: bytes, buffers: list[Any]) -> tuple[PipelineSpec, dict[int, type]]:
    """Return the spec, and its classes, which stay registered while they are referenced."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled), buffers=buffers)
    spec, classes = unpickler.load(), unpickler.load()
    register_classes(classes)
    return spec, classes


def pack(spec: PipelineSpec, arena: Arena) -> tuple[PickledSpec, Bytes | None]:
    """Return what to send to each worker, and the shared memory to keep while any may start."""
    pickled, buffers = dump(spec, Pickler, _SHARED_FROM_BYTES)
    sizes = [aligned(buffer.nbytes) for buffer in buffers]
    memory = arena.allocate(sum(sizes)) if buffers else None
    if memory is None:
        return PickledSpec(pickled, [bytearray(buffer) for buffer in buffers]), None
    places, offset = [], 0
    for buffer, size in zip(buffers, sizes, strict=True):
        shared = memory[offset : offset + buffer.nbytes]
        shared[:] = np.frombuffer(buffer, np.uint8)
        address = arena.locate(shared)
        assert address is not None
        places.append(address)
        offset += size
    return PickledSpec(pickled, places), memory


def unpack(pickled_spec: PickledSpec, mappings: Mappings) -> tuple[PipelineSpec, dict[int, type]]:
    buffers = [
        buffer if isinstance(buffer, bytearray) else mappings.view(buffer, private=True)
        for buffer in pickled_spec.buffers
    ]
    return load(pickled_spec.pickled, buffers)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a spec so that workers can share its arrays, memory maps and long lists.

    `classes` collects the classes that are pickled by value, such as those of the main script.
    """

    classes: dict[int, type]

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_array(value)
        if type(value) is CodeType:
            # cloudpickle may leave out the file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is Dataset:
            return _dataset, (vars(value) | {"dataset": pack_if_worthwhile(value.dataset)},)
        reduced = backends.reduce_tensor(value)
        if reduced is NotImplemented:
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented:
                self.classes[id(value)] = value
        return reduced


def _dataset(fields: dict[str, Any]) -> Dataset:
    # Not through `__init__`: a dataset may know its length only in the process that built it.
    dataset = Dataset.__new__(Dataset)
    vars(dataset).update(fields)
    return dataset


def _reduce_array(array: NDArray[Any]) -> Any:
    """Send a memory map by its path, and any other array as one buffer that can be shared."""
    if array.dtype.hasobject or array.nbytes < _SHARED_FROM_BYTES:
        return NotImplemented
    if (behind := file_behind(array)) is not None:
        path, offset = behind
        return mapped_array, (
            path,
            os.stat(path).st_ino,
            offset,
            array.shape,
            array.dtype,
            array.strides,
        )
    low, high = byte_bounds(array)
    first = array.__array_interface__["data"][0]
    if high - low > array.nbytes:
        return _reduce_array(np.ascontiguousarray(array))
    # Overlapping views, such as windows and broadcasts, go as the little memory under them.
    memory = np.asarray(_Window(array, low, high - low))
    return array_over, (
        pickle.PickleBuffer(memory.data),
        first - low,
        array.shape,
        array.dtype,
        array.strides,
    )


class _Window:
    """The bytes that an array spans."""

    def __init__(self, owner: NDArray[Any], pointer: int, nbytes: int) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (pointer, False),
        }


def array_over(
    buffer: Any, offset: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]
) -> NDArray[Any]:
    """Rebuild an array that was sent as the memory under it."""
    return np.ndarray(shape, dtype, buffer, offset, strides)


def mapped_array(path: str, inode: int, *geometry: Any) -> NDArray[Any]:
    """Rebuild a memory map that was sent by its path."""
    if os.stat(path).st_ino != inode:
        raise OSError(f"{path} was replaced while the loader was running")
    return array_over(np.memmap(path, np.uint8, "r"), *geometry)
