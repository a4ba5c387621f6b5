"""Starts the right kind of fetching at first need, and stops it with the loader."""

from __future__ import annotations

import copy
import os
import weakref
from typing import TYPE_CHECKING, Any, cast

from ladle._keys import Ids
from ladle.fetch import cache as caching
from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.inline import Inline
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.workers import Processes, Threads
from ladle.plan.plan import Plan, Step

if TYPE_CHECKING:
    from ladle.fetch.buffered import Buffered
    from ladle.fetch.engine import Engine


class Fetcher:
    def __init__(
        self,
        recipe: Recipe,
        workers: Threads | Processes | None,
        cache: caching.Cache | None,
        marks: Bookmarks | None,
    ) -> None:
        self.recipe, self.workers, self.cache, self.meter = recipe, workers, cache, Meter()
        self.marks = marks
        self._cache_file: int | None = None
        self._engine: Engine | Inline | None = None
        self._stop: Any = None
        self._pid = 0

    @property
    def gathers_inline(self) -> bool:
        """Whether a batch is nothing but one gather on the training thread."""
        simple = self.recipe.gathers and not self.recipe.assembles
        return simple and self.workers is None and self.cache is None

    def fetch(self, plan: Plan, step: Step, peek: bool = False) -> tuple[Any, Ids]:
        """Return the data and ids of `step`, the plan's next. A peek keeps the samples."""
        return self._started().fetch(plan, step, peek)

    def look_ahead(self, plan: Plan, moved: bool = True) -> None:
        """For a stream, read far enough that the plan can tell its next step."""
        if self.marks is not None:
            cast("Buffered", self._started()).read_stream(self.marks, plan, moved)

    def _started(self) -> Engine | Inline:
        engine = self._running()
        if engine is None:
            self.close()
            engine = self._engine = self._start()
            self._pid = os.getpid()
            self._stop = weakref.finalize(self, _stop, engine, self._pid)
        return engine

    def forget(self) -> None:
        """Drop what was read ahead, after the cursor has jumped."""
        if engine := self._running():
            engine.forget()

    def close(self) -> None:
        if self._engine is not None:
            self._engine = None
            self._stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.recipe, self.workers, self.cache, copy.copy(self.marks))

    def _running(self) -> Engine | Inline | None:
        # A forked child inherits the engine, but neither its threads nor the right to its workers.
        engine = self._engine
        return engine if engine and engine.usable and self._pid == os.getpid() else None

    def _with_cache(self) -> Recipe:
        if self.cache is None:
            return self.recipe
        if self._cache_file is None:
            self._cache_file = caching.open_file(
                self.cache, self.recipe.source, self.recipe.prepare
            )
            weakref.finalize(self, caching.close_file, self._cache_file)
        return self.recipe._replace(cache=(self._cache_file, self.cache._budget))

    def _start(self) -> Engine | Inline:
        recipe, workers = self._with_cache(), self.workers
        if workers is None and not recipe.buffers:
            return Inline(recipe, self.meter)
        # Imported here, to keep `import ladle` quick.
        from ladle.fetch.board import Board
        from ladle.fetch.buffered import Buffered
        from ladle.fetch.no_pool import NoPool
        from ladle.fetch.pace import Pace
        from ladle.fetch.readahead import ReadAhead

        board = Board(self.meter.in_workers)
        if workers is None:
            return Buffered(recipe, NoPool(board, recipe), Pace(recipe, 0, None), self.meter)
        kind: Any
        if isinstance(workers, Threads):
            from ladle.fetch.threads import ThreadPool as kind
        else:
            from ladle.fetch.processes import ProcessPool as kind
        pool = kind(board, recipe, workers._count, workers._timeout)
        pace = Pace(recipe, workers._count, workers._prefetch)
        return (Buffered if recipe.buffers else ReadAhead)(recipe, pool, pace, self.meter)


def _stop(engine: Engine | Inline, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()
