"""Requests the loads of an echo or a stream before their first use, and frees them after the last.

A load is one read of a sample into the sample buffer. Loads are numbered within each pass.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.fetch.engines.load_index import NONE, LoadIndex
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.engines.sample_buffer import SampleBuffer
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.tasks import Outcome, Pick, ReadSamples
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.streams.stream_reader import StreamReader
from ladle.fetch.workers.job_queue import Job
from ladle.fetch.workers.pool import Pool

if TYPE_CHECKING:
    from ladle.fetch.streams.mix_reader import MixReader

# What `LoadTracker.locate` gives in place of a chunk's number, which is 1 or more.
IN_BUFFER, ABSENT = 0, -1


@dataclass
class _ReadLoads(ReadSamples):
    """A read that returns a sample's failure as a value, even on the training thread.

    Several batches may need the loads of one read, and a failure must be raised at its own batch.
    Workers always return failures. An ordinary inline read would raise them at once.
    """

    def run(self, pipeline: Pipeline) -> Any:
        context = pipeline.context
        throws, context.throws = context.throws, False
        try:
            return super().run(pipeline)
        finally:
            context.throws = throws


class _Chunk:
    """The loads that one task reads. More can be added until it has a job."""

    def __init__(self, number: int, pass_index: int, step: int) -> None:
        self.number, self.pass_index, self.step = number, pass_index, step
        self.loads: list[int] = []
        self.ids: list[int] = []
        self.places: list[int] = []
        self.job: Job | None = None


class LoadTracker:
    """Groups loads into chunks for the pool, and moves the results into a `SampleBuffer`.

    `BufferedEngine` calls it on the training thread. A load is identified by its pass and number.

    Attributes:
        ahead: how many loads have been requested, and not yet moved into the buffer.
        in_buffer: how many loads have been used, and are kept for another use.
    """

    def __init__(
        self, spec: PipelineSpec, pool: Pool, policy: PrefetchPolicy, *, early: bool
    ) -> None:
        """`early` says that even without workers, loads are read before their first batch."""
        self._read = _ReadLoads if early else ReadSamples
        self._pool, self._queue, self._policy = pool, pool.queue, policy
        self.stream_reader: StreamReader | MixReader | None = None
        self.buffer = SampleBuffer()
        # If no callback runs at load time, a stream's items go into the buffer without a worker.
        self._as_read = spec.streams and spec.prepare is None and not len(spec.source)
        self._as_read &= spec.echoes or spec.augment is None
        self._indexes: dict[int, LoadIndex] = {}
        self._chunks: deque[_Chunk] = deque()  # not yet in the buffer, in order of number
        self._numbered = self.ahead = self.in_buffer = 0
        self._weighed_rows = self._weighed_bytes = 0

    def places(self, pass_index: int, ids: Ids, loads: Ids, step: int) -> Ids:
        """Return each load's buffer place, and request the missing loads in order of use."""
        if pass_index not in self._indexes:
            self._indexes[pass_index] = LoadIndex()
        index = self._indexes[pass_index]
        places = index.find(loads)
        if places.min() != NONE:
            return places
        missing = np.flatnonzero(places == NONE)
        missing = missing[np.sort(np.unique(loads[missing], return_index=True)[1])]
        fresh = self.buffer.reserve(len(missing))
        index.add(loads[missing], np.array(fresh))
        self._ask(pass_index, ids[missing].tolist(), loads[missing].tolist(), fresh, step)
        return index.find(loads)

    def find(self, pass_index: int, loads: Ids) -> Ids:
        """Return each load's buffer place, or -1 if it has not been requested or has been freed."""
        index = self._indexes.get(pass_index)
        return np.full(len(loads), NONE) if index is None else index.find(loads)

    def known(self, pass_index: int) -> Ids:
        """Return the loads of a pass that have been requested, and not freed."""
        index = self._indexes.get(pass_index)
        return np.zeros(0, np.int64) if index is None else index.loads[index.loads != NONE]

    def locate(self, pass_index: int, loads: Ids) -> tuple[Ids, Ids]:
        """Return where each load is, as two arrays, without requesting any.

        A load that is being read gives its chunk's number and its row in that chunk. A load that
        has arrived gives `IN_BUFFER` and its buffer place. Any other gives `ABSENT`.
        """
        rows = self.find(pass_index, loads)
        numbers = np.where(rows == NONE, ABSENT, IN_BUFFER)
        if self._chunks:
            own = self.buffer.chunk[rows]
            coming = (rows != NONE) & (own >= self._chunks[0].number)
            numbers[coming], rows[coming] = own[coming], self.buffer.row[rows[coming]]
        return numbers, rows

    def job(self, number: int) -> Job:
        """Return the job of a chunk that `locate` has named."""
        return self._post(next(chunk for chunk in self._chunks if chunk.number == number))

    def keep_busy(self) -> None:
        """Post the partly filled chunk, if a worker would otherwise go idle."""
        if 0 < len(self._chunks) <= 2 * self._policy.workers:
            self._post(self._chunks[-1])

    def wait_for(self, places: Ids) -> None:
        """Block until the loads at `places` are in the buffer."""
        newest = self.buffer.chunk[places].max()
        while self._chunks and self._chunks[0].number <= newest:
            self._move_to_buffer(self._chunks[0])

    def have_arrived(self, places: Ids) -> bool:
        """Tell whether all of `places` are filled, after moving in any finished chunks."""
        newest = self.buffer.chunk[places].max()
        while self._chunks and (chunk := self._chunks[0]).number <= newest:
            if chunk.job is None or chunk.job.outcome is None:
                return False
            self._move_to_buffer(chunk)
        return True

    def sources(self, places: Ids) -> tuple[list[Any], list[Job]]:
        """Return the samples at `places`, and the jobs that are still to supply some of them.

        For each sample that is not in the buffer yet, a `Pick` points into those jobs' results.
        """
        samples, chunks = self.buffer.samples(places), self.buffer.chunk[places]
        coming = {chunk.number: chunk for chunk in self._chunks}
        inputs: dict[Job, int] = {}
        for row, (number, own) in enumerate(
            zip(chunks.tolist(), self.buffer.row[places].tolist(), strict=True)
        ):
            if number in coming:
                samples[row] = Pick(inputs.setdefault(self._post(coming[number]), len(inputs)), own)
        return samples, list(inputs)

    def used(
        self, pass_index: int, loads: Ids, last: Ids, room: int, held: NDArray[np.bool_] | None
    ) -> bool:
        """Record a use of `loads`, and free those that `last` flags as used for the last time.

        Loads that `held` flags stay in the buffer, since they may be drawn as partners. If more
        than `room` loads would remain, evict some of `loads` early, and return True.
        """
        index, buffer = self._indexes[pass_index], self.buffer
        places = index.find(loads)
        new = ~buffer.used[places]
        buffer.used[places] = True
        done = last.astype(bool) if held is None else last.astype(bool) & ~held
        self.in_buffer += int(np.count_nonzero(new) - np.count_nonzero(done))
        excess = self.in_buffer - room
        if excess > 0:
            kept = np.flatnonzero(~done)
            dropped = (kept if held is None else kept[held[kept].argsort(kind="stable")])[:excess]
            done[dropped] = True
            self.in_buffer -= len(dropped)
        index.remove(loads[done])
        buffer.clear(places[done])
        return bool(excess > 0)

    def sweep(self, pass_index: int, oldest: int) -> None:
        """Drop the loads behind the cursor, whose last use went to another rank or was skipped."""
        while self._chunks and self._chunks[0].pass_index < pass_index:
            self._cancel(self._chunks.popleft())
        for own in [own for own in self._indexes if own < pass_index]:
            self._drop_pass(own)
        loads = self.known(pass_index)
        self.drop(pass_index, loads[loads < oldest])

    def drop_after(self, pass_index: int) -> None:
        """Drop all that has been requested for later passes."""
        chunks, self._chunks = self._chunks, deque()
        for chunk in chunks:
            if chunk.pass_index > pass_index:
                self._cancel(chunk)
            else:
                self._chunks.append(chunk)
        for own in [own for own in self._indexes if own > pass_index]:
            self._drop_pass(own)

    def drop(self, pass_index: int, loads: Ids) -> None:
        """Free some distinct loads, whether they have arrived or not."""
        places = self.find(pass_index, loads)
        if (present := places != NONE).any():
            places = places[present]
            self.in_buffer -= int(np.count_nonzero(self.buffer.used[places]))
            self.buffer.chunk[places] = NONE
            self.buffer.clear(places)
            self._indexes[pass_index].remove(loads[present])

    def _drop_pass(self, pass_index: int) -> None:
        self.drop(pass_index, self.known(pass_index))
        del self._indexes[pass_index]

    def _cancel(self, chunk: _Chunk) -> None:
        self.ahead -= len(chunk.ids)
        if chunk.job is not None:
            self._queue.release(chunk.job)

    def fitting(self, nbytes: int) -> float:
        """Return how many loads of the average size so far fit in `nbytes`."""
        return nbytes * self._weighed_rows / max(1, self._weighed_bytes)

    def _ask(
        self, pass_index: int, ids: list[int], loads: list[int], places: list[int], step: int
    ) -> None:
        self.ahead += len(ids)
        while ids:
            chunk = self._chunks[-1] if self._chunks else None
            if chunk is None or chunk.job is not None or chunk.pass_index != pass_index:
                if chunk is not None:
                    self._post(chunk)
                self._numbered += 1
                self._chunks.append(chunk := _Chunk(self._numbered, pass_index, step))
            most, start = self._policy.chunk_rows(), len(chunk.ids)
            count = min(len(ids), max(1, most - start))
            self.buffer.chunk[places[:count]] = chunk.number
            self.buffer.row[places[:count]] = range(start, start + count)
            for mine, theirs in ((ids, chunk.ids), (loads, chunk.loads), (places, chunk.places)):
                theirs += mine[:count]
                del mine[:count]
            if len(chunk.ids) >= most:
                self._post(chunk)

    def _post(self, chunk: _Chunk) -> Job:
        if chunk.job is None:
            self._policy.rows_since_jump += len(chunk.ids)
            items = (
                []
                if self.stream_reader is None
                else self.stream_reader.items(chunk.pass_index, chunk.ids)
            )
            task = self._read(chunk.pass_index, chunk.loads, chunk.ids, None, [], items)
            chunk.job = Job(task, (chunk.pass_index, chunk.step))
            if self._as_read:
                self._queue.finish(chunk.job, Outcome.of(items))
            else:
                self._queue.post(chunk.job)
        return chunk.job

    def _move_to_buffer(self, chunk: _Chunk) -> None:
        job = self._post(chunk)
        outcome, count = self._pool.result(job), len(chunk.ids)
        self._chunks.popleft()
        self.ahead -= count
        self._queue.disown(job)
        samples = outcome.value
        if isinstance(samples, Failure):
            samples = [samples] * count
        else:
            self._policy.measure_read(outcome, count)
            self._weighed_rows += count
            self._weighed_bytes += outcome.nbytes
        places = np.array(chunk.places)
        # Skip places that were swept in the meantime, since they may belong to other loads.
        rows = np.flatnonzero(self.buffer.chunk[places] == chunk.number)
        if rows.size:
            self.buffer.fill(places[rows], rows, samples)
