"""Has the kernel parse or pack the next few batches while the caller is busy with this one."""

from collections import deque
from collections.abc import Callable
from itertools import islice, pairwise
from typing import Any

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.upcoming import Reply, Upcoming

_BATCHES = 4
# How many rows ahead the hints should be. Hints come as whole batches, often many at once.
LOOKAHEAD = 1024
# Stop prefetching after this many hints in a row without a read that matches them.
_MOST_UNREAD = 40


class BatchPrefetcher:
    """Starts the hinted batches of one opened reader ahead of time. It is not thread-safe.

    It starts work only as long as the reads match the hinted batches exactly.
    """

    def __init__(self, begin: Callable[[Ids], Any]) -> None:
        """`begin(ids)` hands a batch to the kernel's thread, and returns a ticket for it."""
        self._begin = begin
        self._coming: deque[Ids] = deque()
        self._tickets: deque[Any] = deque()  # for the first few batches in `_coming`
        self._unread = 0

    def expect(self, upcoming: Upcoming) -> Reply:
        self._unread = 0 if upcoming.anew else self._unread + 1
        unread = self._unread > _MOST_UNREAD
        if upcoming.anew or unread:
            self._coming.clear()
            self._tickets.clear()
        if unread:
            return Reply.ENOUGH
        ids, bounds = upcoming.ids, pairwise([0, *upcoming.ends.tolist()])
        self._coming.extend([ids[start:end] for start, end in bounds if end > start])
        return Reply.MORE

    def last_ticket(self) -> Any:
        """Return the ticket of the latest batch that has been begun, or None."""
        return self._tickets[-1] if self._tickets else None

    def ticket_for(self, ids: Ids) -> Any:
        """Return the ticket for `ids`, or None if it has none, and start the following batches."""
        coming, tickets = self._coming, self._tickets
        if not coming or len(coming[0]) != len(ids) or coming[0].tobytes() != ids.tobytes():
            return None
        coming.popleft()
        self._unread = 0
        ticket = tickets.popleft() if tickets else None
        # Start at least two at a time, because waking the kernel's thread is costly.
        if len(tickets) <= _BATCHES - 2:
            try:
                for later in islice(coming, len(tickets), _BATCHES):
                    tickets.append(self._begin(later))
            except (OSError, FormatError):
                pass  # A file that cannot be opened raises at its own batch.
        return ticket
