"""Decides how large chunks are, and how far to prefetch. This never changes what is delivered."""

from ladle.fetch.pipeline.tasks import Outcome
from ladle.fetch.samples.spec import PipelineSpec
from ladle.sources.stream import Stream

_DEFAULT_BYTES = 256 * 2**20
_CHEAP_BYTES = 32 * 2**20
# How long a chunk should take. Each task costs the training process some time, so chunks should be
# long, and longer with more workers. But assemblies and automatic echo wait for a chunk to end, so
# those cases use brief ones.
_CHUNK_SECONDS, _BRIEF_CHUNK_SECONDS, _CHUNK_SECONDS_PER_WORKER = 0.1, 0.03, 0.002
_FIRST_CHUNK_SECONDS = 0.002
# Limits on a chunk of several batches, which stays in memory whole while any of them is held.
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 4 * 2**20
# The rows per read thread that a chunk should have, since some threads idle in the last round.
_ROUNDS = 4


class PrefetchPolicy:
    """Estimates the time and bytes per row from finished tasks, and derives prefetch limits.

    A `PooledEngine` feeds and consults it on the training thread.

    Attributes:
        budget: how many bytes may be prefetched.
        measured: whether any read has been measured yet.
        whole_steps: whether a chunk should cover at least a whole step.
        rows_since_jump: rows requested since the cursor last jumped. The caller counts them.
    """

    def __init__(
        self, spec: PipelineSpec, workers: int, prefetch: int | None, threads: int = 1
    ) -> None:
        self._spec, self._prefetch, self._needs_assembly = spec, prefetch, spec.needs_assembly
        self._stays_pickled = spec.collate is not None and not spec.uses_sample_buffer
        self._fit_to(workers, threads)
        self.measured = False
        self.budget = self.rows_since_jump = 0
        self._row_seconds = self._row_bytes = self._assembled_row_bytes = self._held_row_bytes = 0.0
        self._fewest_rows = self._most_rows = 1

    def _fit_to(self, workers: int, threads: int) -> None:
        """Set the limits that depend on the workers, and on the threads that read in each."""
        spec = self._spec
        self.workers, self.reads_ahead = max(1, workers), workers > 0
        self._threaded_rows = _ROUNDS * threads if threads > 1 and spec.can_use_read_threads else 0
        # In these cases it is better to read a whole batch at once, however long that takes.
        self.whole_steps = (
            spec.reads_by_column
            or spec.source.traits.bulk
            or not workers
            or self._threaded_rows > 0
        )
        brief = spec.needs_assembly or spec.uses_sample_buffer
        seconds = _BRIEF_CHUNK_SECONDS if brief else _CHUNK_SECONDS
        self._chunk_seconds = max(seconds, workers * _CHUNK_SECONDS_PER_WORKER)

    def measure_read(self, outcome: Outcome, rows: int) -> None:
        weight = 0.25 if self.measured else 1
        self._row_seconds += weight * (outcome.seconds / rows - self._row_seconds)
        self._row_bytes = max(outcome.nbytes / rows, 0.9 * self._row_bytes, 1)
        self.measured = True

    def measure_assembly(self, outcome: Outcome, rows: int) -> None:
        self._assembled_row_bytes = max(outcome.nbytes / rows, 0.9 * self._assembled_row_bytes)

    def update(self, step_rows: int) -> None:
        """Work out the limits for steps of `step_rows`."""
        row_bytes = self._held_row_bytes = self._row_bytes
        if self._needs_assembly:
            self._held_row_bytes += self._assembled_row_bytes or row_bytes
        if self._prefetch is None:
            self.budget = max(_DEFAULT_BYTES, int(2 * step_rows * self._held_row_bytes) + 1)
        else:
            self.budget = self._prefetch
        least = step_rows if self.whole_steps else 1
        if not self.measured:
            self._fewest_rows = self._most_rows = least
            return
        least = max(
            least, int(min(self._threaded_rows, self.budget / row_bytes / 2 / self.workers))
        )
        rows_a_second = 1 / (self._row_seconds + 1e-9)
        # A pickled result is unpickled a whole chunk at a time, for every batch that needs any of
        # its rows. So such a chunk covers at most one step.
        several_steps = 0 if self._stays_pickled else min(_CHUNK_ROWS, _CHUNK_BYTES / row_bytes)
        most = min(
            self._chunk_seconds * rows_a_second,
            max(self.budget / row_bytes / 2, step_rows) / self.workers,
            max(step_rows, several_steps),
        )
        self._most_rows = max(int(most), least)
        self._fewest_rows = max(int(_FIRST_CHUNK_SECONDS * rows_a_second), least)

    def chunk_rows(self) -> int:
        """Return the most rows for one task: part of a step, or some whole steps."""
        # Chunks start small and grow, so that all workers share the first batch.
        grown = max(self._fewest_rows, 2 * self.rows_since_jump // self.workers)
        return min(grown, self._most_rows)

    def rows_to_probe(self, left: int) -> int:
        """Return how many of the first step's `left` rows to read next, before any prefetching."""
        if self.measured:
            return 0
        return left if self.whole_steps else min(left, self.workers)

    def gives_stream_a_thread(self, stream: Stream) -> bool:
        return self.reads_ahead

    def wants_more(self, step_rows: int, rows: int, chunks: int, steps: int, limit: int) -> bool:
        """Tell whether to schedule another step, with `rows`, `chunks` and `steps` ahead already.

        An explicit `prefetch` budget is filled only up to `limit` rows, however large it is.
        """
        nbytes = (rows + max(step_rows, self._most_rows)) * self._held_row_bytes
        return nbytes <= self.budget and (
            # Per worker: one chunk running, one queued, and a third against jitter if it is cheap.
            chunks < (3 if nbytes < _CHEAP_BYTES else 2) * self.workers
            or steps < (2 * self.workers if self._needs_assembly else 2)
            or (self._prefetch is not None and rows < limit)
        )

    def wants_loads(self, step_rows: int, rows: int, extra_loads: int) -> bool:
        """Tell whether to request more loads for a sample buffer, with `rows` ahead already.

        Most steps need few loads, but `extra_loads` may be needed at once.
        """
        if not self.measured:
            return False
        if (rows + step_rows * self.steps_at_once(step_rows)) * self._held_row_bytes > self.budget:
            return False
        return rows < max(extra_loads, 3 * self.workers * self.chunk_rows(), 2 * step_rows)

    def steps_at_once(self, step_rows: int) -> int:
        """Return how many steps' loads to request together for a sample buffer."""
        return max(1, min(32, int(self.budget / 8 / (step_rows * self._held_row_bytes))))

    def assemblies_ahead(self, step_rows: int) -> int:
        """Return how many batches to assemble ahead. They share the budget with the loads."""
        if not (self.measured and self.reads_ahead):
            return 0
        return min(2 * self.workers, int(self.budget / (step_rows * self._held_row_bytes)))
