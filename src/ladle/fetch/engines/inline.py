"""The engine for `workers=0`, which reads on the training thread and prefetches nothing."""

from __future__ import annotations

from contextlib import closing
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ladle._keys import Ids
from ladle.fetch.copying import size_in_bytes
from ladle.fetch.engines.engine import Engine, Gatherers
from ladle.fetch.pipeline.context import ALL_ROWS, ROW, WorkerContext
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.samples.failure import name_samples
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import StatsCollector
from ladle.plan.plan import Plan
from ladle.plan.step import Step
from ladle.sources.reader import Reader
from ladle.sources.traffic import metered

if TYPE_CHECKING:
    from ladle.fetch.workers.pool import Pool

_WEIGHED_SAMPLES = 8


def largest_sample(spec: PipelineSpec, collector: StatsCollector) -> int:
    """Prepare a few evenly spread samples, and return the bytes of the largest."""
    last = len(spec.source) - 1
    ids = sorted({last * turn // (_WEIGHED_SAMPLES - 1) for turn in range(_WEIGHED_SAMPLES)})
    with closing(
        Pipeline(spec._replace(augment=None, echoes=False, draw_specs=()), 0, WorkerContext())
    ) as pipeline:
        pipeline.context.counters = collector.in_loop
        groups = pipeline.samples(0, ids, ids, {}, group=1, one_by_one=True)
        return metered(collector.meter, lambda: max(size_in_bytes(one[0]) for one in groups))()


class InlineEngine(Engine):
    """Reads each batch on the training thread, when it is asked for.

    It is the reference: the other engines must deliver the same batches.
    """

    def __init__(self, spec: PipelineSpec, collector: StatsCollector) -> None:
        self._spec, self._needs_assembly, self._collector = spec, spec.needs_assembly, collector
        self._pipeline = Pipeline(spec, 0, WorkerContext())
        self._pipeline.context.counters = collector.in_loop
        self._peeked: dict[tuple[int, int], Any] = {}
        self._version: object = None  # the timeline version that `_peeked` belongs to

    @cached_property
    def pool(self) -> Pool:
        # Only draws need a pool. The imports are local, to keep `import ladle` quick.
        from ladle.fetch.workers.inline_pool import InlinePool
        from ladle.fetch.workers.job_queue import JobQueue

        return InlinePool(JobQueue(self._collector.in_loop), self._pipeline)

    @property
    def reader(self) -> Reader:
        return self._pipeline.source

    def gatherers(self) -> Gatherers | None:
        return self._gatherers if self._pipeline.spec.reads_by_column else None

    @cached_property
    def _gatherers(self) -> Gatherers | None:
        spec = self._spec._replace(source=self._pipeline.source)
        if not spec.only_gathers:
            return None
        return Gatherers(
            spec.gatherer(), spec.source.range_gatherer() if spec.reads_by_column else None
        )

    def fetch(self, plan: Plan, step: Step, peek: bool) -> tuple[Any, Ids]:
        ids, pipeline = step.ids(), self._pipeline
        # Checked at each step, since a Hugging Face dataset can be given a transform at any moment.
        if not pipeline.spec.reads_by_column:
            listed = ids.tolist()
            return pipeline.batch(self._samples(step, listed, peek), listed, step.spans[0]), ids
        try:
            data = pipeline.gather(ids)
        except Exception:
            data = None
        if data is None:
            from ladle.fetch.samples.columnar import Part

            parts = [
                Part(
                    pipeline.gather_columnar(*span, step.timeline.ids(span)), 0, len(span.positions)
                )
                for span in step.spans
            ]
            from ladle.fetch.samples.columnar import join

            data = join(parts, ids.tolist(), [], private=True)
        return pipeline.finish(
            data, ids.tolist(), step.spans[0]
        ) if self._needs_assembly else data, ids

    def forget(self) -> None:
        self._peeked.clear()

    def close(self) -> None:
        self._pipeline.close()

    def _samples(self, step: Step, ids: list[int], peek: bool) -> list[Any]:
        """Read a step's samples. Peeked samples are kept until their batch is delivered."""
        if step.timeline.version != self._version:
            self._version, self._peeked = step.timeline.version, {}
        samples: list[Any] = []
        heartbeat = self._pipeline.context.heartbeat
        for pass_index, positions in step.spans:
            keys = [(pass_index, position) for position in positions if peek or self._peeked]
            known = {row: self._peeked[key] for row, key in enumerate(keys) if key in self._peeked}
            own = ids[len(samples) :][: len(positions)]
            heartbeat[ROW] = ALL_ROWS
            try:
                read = next(self._pipeline.samples(pass_index, positions, own, known))
            except KeyboardInterrupt as interrupt:
                # Name the sample, since no other thread watches for an inline read that hangs.
                at = own if heartbeat[ROW] == ALL_ROWS else own[heartbeat[ROW] :][:1]
                interrupt.add_note(f"Ladle was reading {name_samples(at)}.")
                raise
            samples += read
            if peek:
                self._peeked.update(zip(keys, read, strict=True))
        if self._peeked and not peek:
            last = (step.spans[-1].pass_index, step.spans[-1].positions[-1])
            self._peeked = {key: sample for key, sample in self._peeked.items() if key > last}
        return samples
