"""Counts the work that readers do ahead of need, with no clock."""

import threading
from collections import Counter

from ladle.sources.adapt import as_reader

PREFETCHER = "ladle-prefetch"


def finish_prefetching():
    """Wait until nothing is being decoded in the background."""
    for thread in threading.enumerate():
        if thread.name in (PREFETCHER, "ladle-decode") and thread.is_alive():
            thread.join()


class Decodes:
    """Watches the tables within some sources.

    Attributes:
        counts: how often each block was decoded. Those of later tables count from 1000, and so on.
        ahead: likewise, but only in the background.
    """

    def __init__(self, *sources):
        self.counts, self.ahead, self.lock = Counter(), Counter(), threading.Lock()
        tables = [leaf for source in sources for leaf in as_reader(source).leaves()]
        for number, table in enumerate(one for one in tables if hasattr(one, "decode")):
            table.decode = self.counted(table.decode, 1000 * number)

    def counted(self, decode, first):
        def count_and_decode(block):
            with self.lock:
                self.counts[first + block] += 1
                self.ahead[first + block] += threading.current_thread().name == PREFETCHER
            return decode(block)

        return count_and_decode

    @property
    def waited_for(self):
        """How many blocks were decoded only when a batch needed them."""
        return self.counts.total() - self.ahead.total()


def patiently(batches):
    """Yield batches to a loop that is slower than any prefetching."""
    for batch in batches:
        finish_prefetching()
        yield batch
