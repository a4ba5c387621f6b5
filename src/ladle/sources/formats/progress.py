"""A progress bar for work that keeps a person waiting."""

import sys
import threading
from time import monotonic

# Seconds before the first drawing, and between two.
DELAY = 0.2
_WIDTH = 24


class Progress:
    """Counts bytes on stderr, if that is a terminal or a notebook. Threads may share one."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, max(total, 1), 0
        terminal = getattr(sys.stderr, "isatty", bool)()
        self._shown = terminal or type(sys.stderr).__module__.startswith("ipykernel")
        self._started = monotonic()
        self._due = self._started + DELAY
        self._drawn = False
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._shown and monotonic() >= self._due:
                self._draw("")

    def close(self) -> None:
        if self._drawn:
            self._draw("\n")

    def _draw(self, end: str) -> None:
        now, share = monotonic(), min(1.0, self._done / self._total)
        self._due, self._drawn = now + DELAY, True
        bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, ".")
        sys.stderr.write(
            f"\r{self._title} [{bar}] {share:4.0%} of {self._total / 1e6:,.0f} MB, "
            f"{now - self._started:.0f} s{end}"
        )
        sys.stderr.flush()
