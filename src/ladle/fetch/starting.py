"""Chooses the engine for a loader's source and workers, and starts it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ladle.fetch.auto.choice import WorkerChoice
from ladle.fetch.engines.engine import Engine
from ladle.fetch.engines.inline import InlineEngine
from ladle.fetch.pipeline.context import WorkerContext
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.workers.kinds import pool_spec

if TYPE_CHECKING:
    from ladle.fetch.streams.stream_state import StreamState


def start_engine(
    spec: PipelineSpec,
    choice: WorkerChoice,
    stream_state: StreamState | None,
    collector: StatsCollector,
    *,
    holds_partners: bool,
) -> Engine:
    """Return a new engine, whose workers have been started.

    `holds_partners` says that some draws come from the echo buffer.
    """
    workers = choice.workers
    if workers is None and not (choice.times_samples or spec.uses_sample_buffer):
        return InlineEngine(spec, collector)
    # Imported here, to keep `import ladle` quick.
    from ladle.fetch.engines.buffered import BufferedEngine
    from ladle.fetch.engines.prefetch import PrefetchEngine
    from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
    from ladle.fetch.workers.inline_pool import InlinePool
    from ladle.fetch.workers.job_queue import JobQueue
    from ladle.fetch.workers.pool import Pool

    pool: Pool
    policy: PrefetchPolicy
    if choice.times_samples:
        from ladle.fetch.auto.auto_pool import AutoPool

        pool = AutoPool(spec, choice, collector)
        policy = pool.policy
    elif workers is None:
        pool = InlinePool(JobQueue(collector.in_workers), Pipeline(spec, 0, WorkerContext()))
        policy = PrefetchPolicy(spec, 0, None)
    else:
        asked = pool_spec(workers)
        pool = asked.start(JobQueue(collector.in_workers), spec)
        policy = PrefetchPolicy(spec, asked.size, asked.prefetch, asked.threads)
    if spec.uses_sample_buffer:
        return BufferedEngine(
            spec, pool, policy, collector, stream_state, holds_partners=holds_partners
        )
    return PrefetchEngine(spec, pool, policy, collector)
