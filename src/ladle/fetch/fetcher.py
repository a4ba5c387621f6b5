"""Starts the right kind of fetching at first need, and stops it with the loader."""

from __future__ import annotations

import copy
import os
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ladle._keys import Ids
from ladle.fetch import cache as caching
from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.inline import Inline
from ladle.fetch.recipe import Recipe
from ladle.fetch.repair import Repair, unmarked
from ladle.fetch.stats import Meter
from ladle.fetch.workers import Workers
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.sources.contents import Contents

if TYPE_CHECKING:
    from ladle.fetch.buffered import Buffered
    from ladle.fetch.drawer import Drawer
    from ladle.fetch.draws import Draw
    from ladle.fetch.engine import Engine
    from ladle.fetch.failure import Failure
    from ladle.fetch.tryout import Choose, Tryout


class Fetched(NamedTuple):
    data: Any
    ids: Ids
    repair: Repair | None = None
    draws: Any = None
    draw_ids: Any = None


class Fetcher:
    def __init__(
        self,
        recipe: Recipe,
        workers: Workers | None,
        cache: caching.Cache | None,
        marks: Bookmarks | None,
        draws: list[Draw],
        choose: Choose | None = None,
    ) -> None:
        """With `choose`, `workers` is None until a tryout has found better."""
        self.recipe, self.workers, self.cache, self.meter = recipe, workers, cache, Meter()
        self.marks, self.draws, self.choose = marks, draws, choose
        self.contents = Contents(None if recipe.streams else recipe.source)
        # Until a tryout has chosen to stay inline, each start begins with one.
        self._tries = choose is not None
        self._tryout: Tryout | None = None
        self._reset_drawer()
        self._cache_file: int | None = None
        self._engine: Engine | Inline | None = None
        self._stop: Any = None
        self._pid = 0

    @property
    def gathers_inline(self) -> bool:
        """Whether a batch is nothing but one gather on the training thread."""
        simple = self.recipe.gathers and not self.recipe.assembles and not self.draws
        return simple and self.workers is None and self.cache is None and not self._tries

    def fetch(self, plan: Plan, step: Step, peek: bool = False) -> Fetched:
        """Fetch `step`, the plan's next. A peek keeps the samples."""
        if not peek:
            self.meter.mark()
            if self._tryout is not None:
                self._follow(self._tryout)
        engine = self._started()
        try:
            data, ids = engine.fetch(plan, step, peek)
            data, repair = unmarked(data)
            if repair is not None:
                ids = np.array(repair.ids, np.int64)
                for failure in repair.failures:
                    self.meter.excuse(failure, self.recipe.max_errors)
            if self._drawer is None:
                return Fetched(data, ids, repair)
            return Fetched(data, ids, repair, *self._drawer.fetch(engine, plan, step, ids, repair))
        except BaseException:
            if not isinstance(engine, Inline):
                # So that another try reads the samples again, and starts from clean books.
                engine.forget()
            if not engine.usable:
                self.close()
            raise

    def look_ahead(self, plan: Plan, moved: bool = True) -> None:
        """For a stream, read far enough that the plan can tell its next step."""
        if self.marks is not None:
            cast("Buffered", self._started()).read_stream(self.marks, plan, moved)

    def describe_workers(self) -> str:
        workers = str((self._tryout or self).workers or 0)
        return workers if self.choose is None else f"'auto' (now {workers})"

    def _started(self) -> Engine | Inline:
        engine = self._running()
        if engine is None:
            self.close()
            engine = self._engine = self._start()
            self._pid = os.getpid()
            self._stop = weakref.finalize(self, _stop, engine, self._pid)
        return engine

    def _follow(self, tryout: Tryout) -> None:
        """Take up what the tryout has chosen, between two steps."""
        engine: Any = self._running()
        if engine is None:
            return
        tryout.count_step()
        self.workers = tryout.workers
        if not tryout.over:
            return
        if self.workers is None and not self.recipe.buffers:
            if engine.holds_samples:
                return  # They were peeked at, and must not be read again.
            self._stop()
            self._engine, self._tries = None, False
        self._tryout = None

    def forget(self) -> None:
        """Drop what was read ahead, after the cursor has jumped."""
        if engine := self._running():
            engine.forget()
        self._reset_drawer()

    def close(self) -> None:
        if self._engine is not None:
            self._engine = self._tryout = None
            self._reset_drawer()
            self._stop()

    def abort(self, failure: Failure) -> None:
        """From another thread, make the one that waits for the workers raise `failure`."""
        engine = self._running()
        if engine is not None and not isinstance(engine, Inline):
            engine._board.fail(failure)

    @property
    def all_started(self) -> bool:
        """Whether no worker is still starting."""
        engine = self._running()
        if engine is None or isinstance(engine, Inline):
            return True
        return all(worker.ready for worker in list(engine._pool._workers))

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy chooses for itself, as it may be on another machine.
        workers = None if self.choose else self.workers
        return Fetcher, (self.recipe, workers, self.cache, self.marks, self.draws, self.choose)

    def apart(self) -> Fetcher:
        """Return a fetcher for a copy of the loader, whose work leaves this one's as it is."""
        twin = copy.copy(self)
        twin.marks = self.marks and self.marks.apart()
        twin.draws = [
            draw._replace(drawing=draw.drawing._replace(ledger=ledger._apart()))
            if (ledger := draw.drawing.ledger) is not None
            else draw
            for draw in self.draws
        ]
        return twin

    def _reset_drawer(self) -> None:
        self._drawer: Drawer | None = None
        if self.draws:
            from ladle.fetch import drawer

            self._drawer = drawer.Drawer(self.draws, self.recipe, self.meter)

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
        if self._tries and self.choose is not None:
            return self._start_tryout(recipe, self.choose)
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
        pool = workers._pool(board, recipe)
        pace = Pace(recipe, workers._count, workers._prefetch, workers._threads)
        return (Buffered if recipe.buffers else ReadAhead)(recipe, pool, pace, self.meter)

    def _start_tryout(self, recipe: Recipe, choose: Choose) -> Engine:
        from ladle.fetch.tryout import Tryout
        from ladle.fetch.tryout_engines import TryoutBuffered, TryoutReadAhead

        tryout = Tryout(recipe, choose, self.meter)
        self.workers, self._tryout = None, tryout
        kind = TryoutBuffered if recipe.buffers else TryoutReadAhead
        return kind(recipe, tryout, tryout.pace, self.meter)


def _stop(engine: Engine | Inline, pid: int) -> None:
    if os.getpid() == pid:
        engine.close()
