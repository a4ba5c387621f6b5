"""Batches whose arrays hold the rows of all ranks, while their ids are one rank's."""

from abc import ABC, abstractmethod
from typing import Any

from ladle.batch import Batch, internals_of


class GlobalConverter(ABC):
    """The converter of such a batch. It knows where this rank's rows lie in the global arrays."""

    @abstractmethod
    def own_rows(self, values: Any) -> Any:
        """Replace each global array in `values` by this rank's rows of it, on the host."""


def global_converter(batch: Any) -> GlobalConverter | None:
    converter = internals_of(batch).converter if isinstance(batch, Batch) else None
    return converter if isinstance(converter, GlobalConverter) else None


def own_rows(batch: Any, values: Any) -> Any:
    """Return values that were computed from a batch, with one entry for each of its ids."""
    converter = global_converter(batch)
    return values if converter is None else converter.own_rows(values)
