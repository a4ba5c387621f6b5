"""The private state that a `DataLoader` keeps from one loop to the next."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from ladle.backends import Destinations
from ladle.torch.dataloader.workers import WorkerGroup


class Internals:
    """The part of a `DataLoader` that outlasts an epoch, apart from its progress.

    Attributes:
        is_pipe: whether the dataset is a DataPipe, which is left to torch's own workers.
        count_steps: gives the length of a loader, whatever its subclass makes of `len`.
        group: the persistent workers, once they have been started.
        row_bytes: the sizes of recent batches, by which shared memory is set aside for the next.
    """

    def __init__(self, is_pipe: bool, count_steps: Callable[[Any], int]) -> None:
        self.is_pipe, self.count_steps = is_pipe, count_steps
        self.group: WorkerGroup | None = None
        self.row_bytes: dict[object, Any] = {}

    @cached_property
    def destinations(self) -> Destinations:
        """The owner of the pinned buffers and the side stream, which all of the loops share."""
        return Destinations()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has workers and a transfer of its own."""
        kept = {name: own for name, own in vars(self).items() if name != "destinations"}
        return kept | {"group": None}


def internals_of(loader: Any) -> Internals:
    internals: Internals = loader._internals  # noqa: SLF001
    return internals
