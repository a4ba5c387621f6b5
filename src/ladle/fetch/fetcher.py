"""Starts the right kind of fetching at first need, and stops it with the loader."""

import os
import weakref
from typing import Any, Protocol

from ladle._keys import Ids
from ladle.fetch.inline import Inline
from ladle.fetch.pipeline import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.workers import Processes, Threads
from ladle.plan.plan import Plan, Step


class _Engine(Protocol):
    @property
    def usable(self) -> bool: ...
    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]: ...
    def forget(self) -> None: ...
    def close(self) -> None: ...


class Fetcher:
    def __init__(self, recipe: Recipe, workers: Threads | Processes | None) -> None:
        self.recipe, self.workers, self.meter = recipe, workers, Meter()
        self._engine: _Engine | None = None
        self._stop: Any = None
        self._pid = 0

    def fetch(self, plan: Plan, step: Step, peek: bool = False) -> tuple[Any, Ids]:
        """Return the data and ids of `step`, the plan's next. A peek keeps the samples."""
        engine = self._running()
        if engine is None:
            self.close()
            engine = self._engine = self._start()
            self._pid = os.getpid()
            self._stop = weakref.finalize(self, _stop, engine, self._pid)
        return engine.fetch(plan, step, peek)

    def forget(self) -> None:
        """Drop what was read ahead, after the cursor has jumped."""
        if engine := self._running():
            engine.forget()

    def close(self) -> None:
        if self._engine is not None:
            self._engine = None
            self._stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.recipe, self.workers)

    def _running(self) -> _Engine | None:
        # A forked child inherits the engine, but neither its threads nor the right to its workers.
        engine = self._engine
        return engine if engine and engine.usable and self._pid == os.getpid() else None

    def _start(self) -> _Engine:
        workers = self.workers
        if workers is None:
            return Inline(self.recipe, self.meter)
        # Imported here, to keep `import ladle` quick.
        from ladle.fetch.board import Board
        from ladle.fetch.pace import Pace
        from ladle.fetch.readahead import ReadAhead

        kind: Any
        if isinstance(workers, Threads):
            from ladle.fetch.threads import ThreadPool as kind
        else:
            from ladle.fetch.processes import ProcessPool as kind
        pool = kind(Board(self.meter.in_workers), self.recipe, workers._count, workers._timeout)
        pace = Pace(self.recipe, workers._count, workers._prefetch)
        return ReadAhead(self.recipe, pool, pace, self.meter)


def _stop(engine: _Engine, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()
