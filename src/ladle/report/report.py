"""What a user holds. The page itself is imported when one is saved."""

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
    """Follows a loader through a run, and shows the run as one self-contained HTML page.

        report = ladle.Report(loader, ledger)
        for batch in loader.batches():
            ledger.record(batch, train(batch))
            report.record()
        report.save("run.html")

    Args:
        loader: whose work to follow. The clock starts now.
        ledger: gives the distribution of the losses, and the hardest samples.
        title: the heading of the page.
        hardest: how many samples to show.
        show: `f(sample)`, which returns what to show of a sample of the source.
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
        """Note that a step has ended. Time and memory stay small however long the run is."""
        self._history.step()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run so far to a file, which is replaced whole or not at all."""
        from ladle.report.page import page, write

        write(path, page(self._title, self._history, self._ledger, self._hardest, self._show))

    def __repr__(self) -> str:
        return f"<Report of {self._history.points()[-1].steps} steps>"
