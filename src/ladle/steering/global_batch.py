"""Finds this rank's rows in a batch of global arrays, which hold the rows of all ranks."""

from abc import ABC, abstractmethod
from typing import Any

from ladle.batch import Batch, internals_of


class GlobalConverter(ABC):
    """The converter of a batch of global arrays. It knows which of their rows are this rank's."""

    @abstractmethod
    def own_rows(self, values: Any) -> Any:
        """Replace each global array in `values` by this rank's rows of it, on the host."""


def global_converter(batch: Any) -> GlobalConverter | None:
    converter = internals_of(batch).converter if isinstance(batch, Batch) else None
    return converter if isinstance(converter, GlobalConverter) else None


def own_rows(batch: Any, values: Any) -> Any:
    """Cut any global arrays in `values` down to this rank's rows, to match `batch.ids`."""
    converter = global_converter(batch)
    return values if converter is None else converter.own_rows(values)
