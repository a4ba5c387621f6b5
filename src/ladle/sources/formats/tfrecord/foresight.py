"""Has the kernel check and parse the next few batches while the caller is busy with this one."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ladle._errors import FormatError
from ladle._keys import Ids

_BATCHES = 4


class Foresight:
    """A gatherer. `begin(ids)` gives a ticket, with which `gather(ids, ticket)` is quicker."""

    def __init__(self, begin: Callable[[Ids], Any], gather: Callable[[Ids, Any], Any]) -> None:
        self._begin, self._gather = begin, gather
        self._coming: list[Ids] = []
        self._tickets: deque[tuple[Ids, Any]] = deque()

    def foresee(self, coming: list[Ids]) -> None:
        """Watch a list of batches, of which the last is gathered and then popped."""
        self._coming = coming
        self._tickets.clear()

    def __call__(self, ids: Ids) -> Any:
        coming, tickets = self._coming, self._tickets
        if tickets and tickets[0][0] is not ids:
            tickets.clear()
        ticket = tickets.popleft()[1] if tickets else None
        # Two at a time, since to wake the kernel's thread has its price.
        if coming and len(tickets) <= _BATCHES - 2:
            # What cannot be opened raises at its own batch.
            with suppress(OSError, FormatError):
                for later in coming[-2 - len(tickets) : -2 - _BATCHES : -1]:
                    tickets.append((later, self._begin(later)))
        return self._gather(ids, ticket)
