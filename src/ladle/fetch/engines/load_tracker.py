"""Requests the loads of an echo or a stream before their first use, and frees them after the last.

A load is one read of a sample into the sample buffer. Loads are numbered within each pass.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

import numpy as np

from ladle._keys import Ids
from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
from ladle.fetch.engines.sample_buffer import SampleBuffer
from ladle.fetch.pipeline.tasks import Outcome, Pick, ReadSamples
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.streams.stream_reader import StreamReader
from ladle.fetch.workers.job_queue import Job
from ladle.fetch.workers.pool import Pool

if TYPE_CHECKING:
    from ladle.fetch.streams.mix_reader import MixReader

_NONE = -1


class _Index:
    """Maps the loads of one pass to their buffer places, in a ring that grows to span them."""

    def __init__(self) -> None:
        self.loads, self.places = np.full((2, 1024), _NONE)

    def find(self, loads: Ids) -> Ids:
        slots = loads % len(self.loads)
        return np.where(self.loads[slots] == loads, self.places[slots], _NONE)

    def add(self, loads: Ids, places: Ids) -> None:
        size = len(self.loads)
        if np.ptp(loads) >= size or (self.loads[loads % size] != _NONE).any():
            present = self.loads != _NONE
            loads = np.concatenate([self.loads[present], loads])
            places = np.concatenate([self.places[present], places])
            size = 2 * int(np.ptp(loads)) + 1
            self.loads, self.places = np.full((2, size), _NONE)
        self.loads[loads % size], self.places[loads % size] = loads, places

    def remove(self, loads: Ids) -> None:
        self.loads[loads % len(self.loads)] = _NONE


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

    def __init__(self, spec: PipelineSpec, pool: Pool, policy: PrefetchPolicy) -> None:
        self._pool, self._queue, self._policy = pool, pool.queue, policy
        self.stream_reader: StreamReader | MixReader | None = None
        self.buffer = SampleBuffer()
        # If no callback runs at load time, a stream's items go into the buffer without a worker.
        self._as_read = spec.streams and spec.prepare is None and not len(spec.source)
        self._as_read &= spec.echoes or spec.augment is None
        self._indexes: dict[int, _Index] = {}
        self._chunks: deque[_Chunk] = deque()  # not yet in the buffer, in order of number
        self._numbered = self.ahead = self.in_buffer = 0
        self._weighed_rows = self._weighed_bytes = 0

    def places(self, pass_index: int, ids: Ids, loads: Ids, step: int) -> Ids:
        """Return each load's buffer place, and request the missing loads in order of use."""
        if pass_index not in self._indexes:
            self._indexes[pass_index] = _Index()
        index = self._indexes[pass_index]
        places = index.find(loads)
        if places.min() != _NONE:
            return places
        missing = np.flatnonzero(places == _NONE)
        missing = missing[np.sort(np.unique(loads[missing], return_index=True)[1])]
        fresh = self.buffer.reserve(len(missing))
        index.add(loads[missing], np.array(fresh))
        self._ask(pass_index, ids[missing].tolist(), loads[missing].tolist(), fresh, step)
        return index.find(loads)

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

    def used(self, pass_index: int, loads: Ids, last: Ids, room: int) -> bool:
        """Record a use of `loads`, and free those that `last` flags as used for the last time.

        If more than `room` loads would remain, evict some of the others too, and return True.
        """
        index, buffer = self._indexes[pass_index], self.buffer
        places = index.find(loads)
        new = ~buffer.used[places]
        buffer.used[places] = True
        done = last.astype(bool)
        self.in_buffer += int(np.count_nonzero(new) - np.count_nonzero(done))
        excess = self.in_buffer - room
        if excess > 0:
            dropped = np.flatnonzero(~done)[:excess]
            done[dropped] = True
            self.in_buffer -= len(dropped)
        index.remove(loads[done])
        buffer.clear(places[done])
        return bool(excess > 0)

    def sweep(self, pass_index: int, oldest: int) -> None:
        """Drop the loads behind the cursor, whose last use went to another rank or was skipped."""
        while self._chunks and self._chunks[0].pass_index < pass_index:
            chunk = self._chunks.popleft()
            self.ahead -= len(chunk.ids)
            if chunk.job is not None:
                self._queue.release(chunk.job)
        for own, index in list(self._indexes.items()):
            behind = index.loads != _NONE
            if own >= pass_index:
                behind &= (index.loads < oldest) & (own == pass_index)
            else:
                del self._indexes[own]
            places = index.places[behind]
            self.in_buffer -= int(np.count_nonzero(self.buffer.used[places]))
            self.buffer.chunk[places] = _NONE
            self.buffer.clear(places)
            index.loads[behind] = _NONE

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
            task = ReadSamples(chunk.pass_index, chunk.loads, chunk.ids, None, [], items)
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
