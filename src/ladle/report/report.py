"""Defines `Report`. The code that builds the page is imported at the first `save`."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ladle import _arguments as arguments
from ladle._checks import instance, whole
from ladle.loader import Loader
from ladle.report.history import History
from ladle.steering.loader_view import view_of

if TYPE_CHECKING:
    from ladle.steering.ledger.ledger import Ledger


class Report:
    """Records how a loader performs during a run, and saves it as one self-contained HTML page.

    Call `record()` after each step, and `save(path)` whenever you want the page.

    - `loader`: the `Loader` to record. Timing starts when the report is created.
    - `ledger`: a `Ledger` for the loader's source. It adds the distribution of the losses and
      the hardest samples to the page.
    - `title`: the heading of the page.
    - `hardest`: how many of the hardest samples to show.
    - `show`: a function that takes a sample of the source and returns what to show in its place.
    """

    def __init__(
        self,
        loader: Loader,
        ledger: Ledger | None = None,
        *,
        title: str = "Ladle report",
        hardest: int = 24,
        show: Callable[[Any], Any] | None = None,
    ) -> None:
        from ladle.steering.ledger.ledger import Ledger

        instance("loader", loader, Loader)
        if not isinstance(title, str):
            raise TypeError(f"title is {title!r:.80}. Pass a string.")
        self._ledger = arguments.optional("ledger", ledger, Ledger)
        spec = view_of(loader).spec
        if ledger is not None and not spec.streams and len(ledger) != len(spec.source):
            raise ValueError(
                f"The ledger has {len(ledger)} samples and the loader's source "
                f"{len(spec.source)}, so its ids would show other samples. Pass the ledger "
                "that is kept for this source."
            )
        self._title, self._hardest = title, whole("hardest", hardest, 0)
        self._show = arguments.callback("show", show)
        self._history = History(loader)

    def record(self) -> None:
        """Record that a step has ended. Its time and memory stay small however long the run is."""
        self._history.step()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run so far as an HTML file. You may call it any number of times.

        - `path`: the file to write. It is replaced atomically, and its folder is created if needed.
        """
        from ladle.report.page import page, write

        write(path, page(self._title, self._history, self._ledger, self._hardest, self._show))

    def __repr__(self) -> str:
        return f"<Report of {self._history.points()[-1].steps} steps>"
