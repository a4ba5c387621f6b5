"""A progress bar for slow work, such as indexing."""

import sys
import threading
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

# Seconds before the first drawing, and between two.
DELAY = 0.2


class Progress:
    """Counts work on stderr, if that is a terminal or a notebook. Threads may share one."""

    def __init__(self, title: str, total: int, *, of_bytes: bool = True) -> None:
        self._of_bytes = of_bytes
        self._title, self._total, self._done = title, max(total, 1), 0
        terminal = getattr(sys.stderr, "isatty", bool)()
        self._shown = terminal or type(sys.stderr).__module__.startswith("ipykernel")
        self._due = monotonic() + DELAY
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._shown and monotonic() >= self._due:
                self._due = monotonic() + DELAY
                self._bar = self._bar or _started(self._title, self._total, self._of_bytes)
                self._bar.update(self._bar.task_ids[0], completed=self._done, refresh=True)

    def close(self) -> None:
        with self._lock:
            self._shown = False
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], completed=self._done)
                self._bar.stop()


def _started(title: str, total: int, of_bytes: bool) -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    # A notebook gets the bar as text, since rich's own way there needs ipywidgets.
    console = Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
    bar = Progress(
        *Progress.get_default_columns(),
        *[DownloadColumn()] * of_bytes,
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(title, total=total)
    bar.start()
    return bar
