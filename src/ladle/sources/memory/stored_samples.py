"""Checksums the datasets whose samples can be read without running a user's code."""

import sys
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from ladle import _trees, backends
from ladle.sources.memory.array import Array, plain_bytes
from ladle.sources.reader import spread_ids


def dataset_checksum(dataset: Any, length: int) -> int:
    """Checksum a few samples as they are stored. A dataset of unknown type contributes no data."""
    samples = (_stored(dataset, index) for index in spread_ids(length))
    return zlib.crc32(b"".join(_spelt(leaf) for one in samples for leaf in _trees.leaves(one)))


def _stored(dataset: Any, index: int) -> Any:
    # Exact types, as a subclass may do anything.
    kind, torch = type(dataset), sys.modules.get("torch.utils.data")
    if kind in (list, range):
        return dataset[index]
    if torch is not None and kind is torch.Subset:
        return int(dataset.indices[index]), _stored(dataset.dataset, int(dataset.indices[index]))
    if torch is not None and kind is torch.TensorDataset:
        return dataset[index]
    if kind is getattr(sys.modules.get("datasets"), "Dataset", None):
        return _arrow_row(dataset, index)
    return None


def _arrow_row(dataset: Any, index: int) -> tuple[Any, ...]:
    # `shuffle`, `select` and `filter` leave the table as it is, and list rows in `_indices`.
    chosen = dataset._indices  # noqa: SLF001
    values = [row := index if chosen is None else chosen.column(0)[index].as_py()]
    for column in dataset.data.columns:
        # Images and sounds are records, which hold the paths of one machine.
        if "struct" not in str(column.type):
            with suppress(ValueError, OverflowError):  # a time that Python cannot hold
                values.append(column[row].as_py())
    return tuple(values)


def _spelt(leaf: Any) -> bytes:
    if backends.is_tensor(leaf):
        try:
            leaf = backends.to_numpy(leaf)
        except (TypeError, ValueError):
            return b""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return Array(np.asarray(leaf)[None]).probe(0)
    return plain_bytes(leaf)
