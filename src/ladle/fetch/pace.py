"""How much to read at once, and how far ahead. None of it can change what is delivered."""

from ladle.fetch.pipeline import Recipe
from ladle.fetch.tasks import Outcome

_DEFAULT_BYTES = 256 * 2**20
# Long enough to hide the cost of handing a task over, and short enough to be given up quickly.
_CHUNK_SECONDS = 0.03
# Limits on a chunk of several batches, all of which stays in memory while any batch is held.
_CHUNK_ROWS = 4096
_CHUNK_BYTES = 4 * 2**20
_CHUNKS_PER_WORKER = 3


class Pace:
    def __init__(self, recipe: Recipe, workers: int, prefetch: int | None) -> None:
        self.workers, self._prefetch = workers, prefetch
        self._assembles = recipe.per_batch
        self._sealed = recipe.collate is not None
        # Such a source is better asked for a whole batch, however long that takes.
        self.whole_steps = recipe.gathers or recipe.source._bulk
        self.measured = False
        self._row_seconds = self._row_bytes = self._assembled_row_bytes = 0.0

    def measure_read(self, outcome: Outcome, rows: int) -> None:
        weight = 0.25 if self.measured else 1
        self._row_seconds += weight * (outcome.seconds / rows - self._row_seconds)
        self._row_bytes = max(outcome.nbytes / rows, 0.9 * self._row_bytes, 1)
        self.measured = True

    def measure_assembly(self, outcome: Outcome, rows: int) -> None:
        self._assembled_row_bytes = max(outcome.nbytes / rows, 0.9 * self._assembled_row_bytes)

    def budget(self, step_rows: int) -> int:
        """Return the bytes that may be held ahead of the loop."""
        if self._prefetch is not None:
            return self._prefetch
        return max(_DEFAULT_BYTES, int(2 * step_rows * self._held_row_bytes()) + 1)

    def chunk_rows(self, step_rows: int) -> int:
        """Return the most rows for one task: part of a step, or some whole steps."""
        if not self.measured:
            return step_rows if self.whole_steps else 1
        rows = min(
            _CHUNK_SECONDS / max(self._row_seconds, 1e-9),
            max(self.budget(step_rows) / self._row_bytes / 2, step_rows) / self.workers,
            # Sealed samples are unpacked a chunk at a time, for every batch that needs any.
            step_rows if self._sealed else max(step_rows, self._several_steps()),
        )
        return max(int(rows), step_rows if self.whole_steps else 1)

    def wants_more(self, step_rows: int, *, rows: int, chunks: int, steps: int, limit: int) -> bool:
        """Tell whether to book another step, given what is ahead of the loop already.

        `limit` is the number of rows beyond which even a generous `prefetch` is not filled.
        """
        more = max(step_rows, self.chunk_rows(step_rows))
        if (rows + more) * self._held_row_bytes() > self.budget(step_rows):
            return False
        return (
            chunks < _CHUNKS_PER_WORKER * self.workers
            or steps < (2 * self.workers if self._assembles else 2)
            or (self._prefetch is not None and rows < limit)
        )

    def _several_steps(self) -> float:
        return min(_CHUNK_ROWS, _CHUNK_BYTES / self._row_bytes)

    def _held_row_bytes(self) -> float:
        assembled = (self._assembled_row_bytes or self._row_bytes) if self._assembles else 0
        return self._row_bytes + assembled
