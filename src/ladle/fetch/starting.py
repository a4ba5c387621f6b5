"""Picks and starts the engine that suits a loader."""

from ladle.fetch.bookmarks import Bookmarks
from ladle.fetch.choice import WorkerChoice
from ladle.fetch.desk import Desk
from ladle.fetch.engine import Engine
from ladle.fetch.inline import Inline
from ladle.fetch.pipeline import Pipeline
from ladle.fetch.recipe import Recipe
from ladle.fetch.stats import Meter
from ladle.fetch.workers import pool_spec


def start_engine(
    recipe: Recipe, choice: WorkerChoice, marks: Bookmarks | None, meter: Meter
) -> Engine:
    """Return a new engine, whose workers have been started."""
    workers = choice.workers
    if workers is None and not (choice.times_samples or recipe.buffers):
        return Inline(recipe, meter)
    # Imported here, to keep `import ladle` quick.
    from ladle.fetch.board import Board
    from ladle.fetch.buffered import Buffered
    from ladle.fetch.no_pool import NoPool
    from ladle.fetch.pace import Pace
    from ladle.fetch.pool import Pool
    from ladle.fetch.readahead import ReadAhead

    pool: Pool
    pace: Pace
    if choice.times_samples:
        from ladle.fetch.tryout import Tryout

        pool = Tryout(recipe, choice, meter)
        pace = pool.pace
    elif workers is None:
        pool = NoPool(Board(meter.in_workers), Pipeline(recipe, 0, Desk()))
        pace = Pace(recipe, 0, None)
    else:
        asked = pool_spec(workers)
        pool = asked.start(Board(meter.in_workers), recipe)
        pace = Pace(recipe, asked.size, asked.prefetch, asked.threads)
    if recipe.buffers:
        return Buffered(recipe, pool, pace, meter, marks)
    return ReadAhead(recipe, pool, pace, meter)
