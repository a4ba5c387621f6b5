"""Picks and starts the engine that suits a loader."""

from ladle.fetch.auto.choice import WorkerChoice
from ladle.fetch.engines.engine import Engine
from ladle.fetch.engines.inline import Inline
from ladle.fetch.pipeline.context import Desk
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.samples.spec import Recipe
from ladle.fetch.samples.stats import Meter
from ladle.fetch.streams.stream_state import Bookmarks
from ladle.fetch.workers.kinds import pool_spec


def start_engine(
    recipe: Recipe, choice: WorkerChoice, marks: Bookmarks | None, meter: Meter
) -> Engine:
    """Return a new engine, whose workers have been started."""
    workers = choice.workers
    if workers is None and not (choice.times_samples or recipe.buffers):
        return Inline(recipe, meter)
    # Imported here, to keep `import ladle` quick.
    from ladle.fetch.engines.buffered import Buffered
    from ladle.fetch.engines.prefetch import ReadAhead
    from ladle.fetch.engines.prefetch_policy import Pace
    from ladle.fetch.workers.inline_pool import NoPool
    from ladle.fetch.workers.job_queue import Board
    from ladle.fetch.workers.pool import Pool

    pool: Pool
    pace: Pace
    if choice.times_samples:
        from ladle.fetch.auto.auto_pool import Tryout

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
