"""Gathers rows straight from the memory maps of Arrow files that are local and not compressed.

The index says where each batch keeps the buffers of each column. So a gather is some arithmetic
and one copy for each column, however many batches it touches, and nothing is decoded ahead.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.orders.blocks import Stretches
from ladle.sources.formats.arrow.messages import Message
from ladle.sources.io.files import File
from ladle.sources.schema.arrow_types import arrow, innermost, is_list, is_number
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.schema.ragged import Ragged

# The places of a column that cannot be mapped. A buffer that a column does not need is at 0.
ELSEWHERE = (-1, -1, -1)

_BYTE = np.dtype(np.uint8)


def places_in(array: Any, batch: Message) -> tuple[int, int, int]:
    """Return the file offsets of an array's three buffers: validity bits, offsets and values.

    Numbers, times, text and lists of numbers with nothing missing can be mapped. Any other array
    gives `ELSEWHERE`.
    """
    if array is None or not len(array):
        return 0, 0, 0  # Its rows are damaged, or there are none, so they are never gathered.
    array = array.storage if hasattr(array.type, "storage_type") else array
    if batch.is_compressed or not _is_mappable(array.type):
        return ELSEWHERE
    buffers = array.buffers()
    offsets = buffers[1] if _offset_type(array.type) else None
    validity = buffers[0] if array.null_count else None
    while is_list(array.type):
        if array.null_count or array.values.null_count or len(array.flatten()) != len(array.values):
            return ELSEWHERE
        array = array.values
    body, places = arrow().py_buffer(batch.body), []
    for buffer in (validity, offsets, buffers[-1]):
        if buffer is None or not buffer.size:
            places.append(0)
            continue
        place = buffer.address - body.address
        # Pyarrow copies what is not aligned, or is in the other byte order.
        if not 0 <= place <= body.size or (batch.stop - body.size + place) % 8:
            return ELSEWHERE
        places.append(batch.stop - body.size + place)
    return places[0], places[1], places[2]


def _is_mappable(kind: Any) -> bool:
    types = arrow().types
    if is_list(kind):
        while is_list(kind):
            kind = kind.value_type
        return is_number(kind) and not types.is_boolean(kind)
    is_time = types.is_temporal(kind) and not types.is_interval(kind)
    return bool(is_number(kind) or is_time or types.is_decimal(kind) or _offset_type(kind))


def _offset_type(kind: Any) -> str | None:
    types = arrow().types
    if types.is_list(kind) or types.is_string(kind) or types.is_binary(kind):
        return "<i4"
    is_large = types.is_large_list(kind) or types.is_large_string(kind)
    return "<i8" if is_large or types.is_large_binary(kind) else None


class MappedColumn(NamedTuple):
    """How to gather one column.

    Attributes:
        kind: its Arrow type in all the files, without any extension.
        dtype: of its numbers as they are stored, or None if it holds something else.
        places: the offsets of its validity bits, of its offsets and of its values, for each batch.
    """

    kind: Any
    dtype: np.dtype[Any] | None
    offset_type: str | None
    is_nested: bool
    has_gaps: bool
    places: Ids

    @classmethod
    def of(cls, kind: Any, places: Ids) -> "MappedColumn":
        kind = getattr(kind, "storage_type", kind)
        inner, depth = innermost(kind)
        is_plain = is_number(inner) and not arrow().types.is_boolean(inner)
        dtype = np.dtype(inner.to_pandas_dtype()) if is_plain else None
        return cls(
            kind, dtype, _offset_type(kind), depth > 0, bool(places[:, 0].any()), places.T.copy()
        )


class MappedRows:
    """Some rows of mapped files, whose columns can be taken one by one."""

    def __init__(self, files: Sequence[File], owners: Ids, batches: Stretches, ids: Ids) -> None:
        """`owners` has the file of each of the `batches`."""
        self._batches = batches.find(ids)
        self._rows = ids - batches.starts.take(self._batches)
        self._maps = np.empty(len(ids), object)
        self._only = files[0].map().data if len(files) == 1 else None
        if self._only is not None:
            self._maps.fill(self._only)
        else:
            distinct, places = np.unique(owners.take(self._batches), return_inverse=True)
            maps = (files[owner].map().data for owner in distinct.tolist())
            np.fromiter(maps, object, len(distinct)).take(places, out=self._maps)

    def numbers(self, column: MappedColumn, column_type: ColumnType) -> NDArray[Any] | Ragged:
        """Return numbers, or lists of them, in their stored type. None of them may be missing."""
        assert column.dtype is not None
        values, dtype = column.places[2].take(self._batches), column.dtype
        if column_type.shape == "ragged":
            starts, lengths = self._spans(column)
            return Ragged(dtype, self._maps, values // dtype.itemsize + starts, lengths)
        count = math.prod(column_type.shape)
        taken = self._take(values + self._rows * (count * dtype.itemsize), count * dtype.itemsize)
        return taken.view(dtype).reshape(len(self._rows), *column_type.shape)

    def array(self, column: MappedColumn) -> Any:
        """Return a column that holds no lists, as an Arrow array."""
        pa, kind, rows = arrow(), column.kind, self._rows
        validity, _, values = column.places.take(self._batches, axis=1)
        buffers: list[Any] = [None]
        if column.has_gaps:
            is_valid = self._bits(validity, rows * (validity > 0)) | (validity == 0)
            buffers = [np.packbits(is_valid, bitorder="little")]
        if column.offset_type:
            starts, lengths = self._spans(column)
            offsets = np.append(0, lengths.cumsum())
            buffers += [offsets, np.empty(offsets[-1], _BYTE)]
            Ragged(_BYTE, self._maps, values + starts, lengths).copy_to(buffers[-1], offsets[:-1])
            kind = pa.large_string() if "string" in str(kind) else pa.large_binary()
        elif kind.bit_width == 1:
            buffers.append(np.packbits(self._bits(values, rows), bitorder="little"))
        else:
            buffers.append(self._take(values + rows * (kind.bit_width // 8), kind.bit_width // 8))
        held = [None if own is None else pa.py_buffer(own) for own in buffers]
        return pa.Array.from_buffers(kind, len(rows), held)

    def _spans(self, column: MappedColumn) -> tuple[Ids, Ids]:
        """Return where each row starts among its batch's values, and its length."""
        dtype = np.dtype(column.offset_type)
        places = column.places[1].take(self._batches) + self._rows * dtype.itemsize
        pairs = self._take(places, 2 * dtype.itemsize).view(dtype).astype(np.int64)
        return pairs[::2], pairs[1::2] - pairs[::2]

    def _bits(self, places: Ids, rows: Ids) -> NDArray[np.bool_]:
        bits: NDArray[np.bool_] = self._take(places + (rows >> 3), 1) >> (rows & 7) & 1 > 0
        return bits

    def _take(self, places: Ids, width: int) -> NDArray[np.uint8]:
        """Return `width` bytes from each place, end to end."""
        if self._only is not None:
            # An item starts at each byte of this view.
            items = np.ndarray(len(self._only) - width + 1, f"V{width}", self._only, strides=(1,))
            return items[places].view(_BYTE)
        out = np.empty(len(places) * width, _BYTE)
        spans = Ragged(_BYTE, self._maps, places, np.full(len(places), width))
        spans.copy_to(out, np.arange(0, len(out), width))
        return out
