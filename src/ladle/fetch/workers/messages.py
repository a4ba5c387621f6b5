"""Encodes tasks and outcomes as messages between a loader and its processes or actors.

Messages are tuples of plain values wherever possible: each class named in a pickle costs more than
all the rest of a typical message.

Large results travel through the arena, the memory shared with the workers. Columns whose layout is
known go into the task's slab (see `columnar.py`). Other large data goes into a result buffer, a
piece of the arena that the loader allocates for each task.
"""

import math
import pickle
from functools import lru_cache
from typing import Any

from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.tasks import Outcome, ReadSamples, Task, perform_seeded
from ladle.fetch.samples.columnar import ColumnarSamples, Layout, Slab
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.samples.stats import Counters
from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Address, Arena, Bytes, Mappings
from ladle.fetch.workers.supplier import Supplies, supplied

# Headroom in a result buffer, while the size of the results varies.
_BUFFER_SLACK = 1.25
_SMALLEST_BUFFER = 4096


class ResultBuffers:
    """Allocates result buffers, sized by what the last tasks of the same kind returned."""

    def __init__(self, arena: Arena, row_bytes: dict[object, tuple[float, bool]]) -> None:
        """`row_bytes` keeps, by kind, the estimated bytes per row and whether that is steady."""
        self.arena, self._row_bytes = arena, row_bytes

    def take(self, kind: object, rows: int) -> tuple[Bytes | None, Address | None]:
        guess, steady = self._row_bytes.get(kind, (0, False))
        wanted = math.ceil(rows * guess * (1 if steady else _BUFFER_SLACK))
        result_buffer = self.arena.allocate(wanted) if wanted >= _SMALLEST_BUFFER else None
        return result_buffer, None if result_buffer is None else self.arena.locate(result_buffer)

    def note(self, kind: object, rows: int, wanted: int) -> None:
        """Update the estimate, given that a result of `rows` rows needed `wanted` bytes."""
        guess, row_bytes = self._row_bytes.get(kind, (0, False))[0], wanted / rows
        self._row_bytes[kind] = max(row_bytes, 0.9 * guess), row_bytes == guess


class TaskCodec:
    """Turns tasks into messages and replies into outcomes, on the loader's feeder thread.

    The worker's side is `answer`.
    """

    def __init__(self, arena: Arena, spec: PipelineSpec) -> None:
        self._arena, self._echoes = arena, spec.echoes
        # Samples for a custom collate stay pickled: only a worker will need to look at them.
        self._keeps_pickled = spec.collate is not None and not spec.uses_sample_buffer
        self._result_buffers = ResultBuffers(arena, {})
        self._layout: Layout | None = None
        self._pickled_layout = pickle.dumps(None)

    def write(self, task: Task, supplies: Supplies) -> tuple[bytes, Bytes | None]:
        """Return the message for a task, and the result buffer to keep until it is answered."""
        arena = self._arena
        result_buffer, address = self._result_buffers.take(
            (type(task), task.source_index), len(task.ids)
        )
        body: Any
        if (plain := task.plain_fields()) is not None:
            if task.layout is not self._layout:
                self._layout, self._pickled_layout = task.layout, pickling.dumps(task.layout)
            slab = [None if column is None else arena.locate(column) for column in task.slab]
            body = *plain, self._pickled_layout, slab
        else:
            body = pickling.dumps(task, arena)
        return pickle.dumps((body, address, supplies), 5), result_buffer

    def read(self, message: bytearray, task: Task, result_buffer: Bytes | None) -> Outcome:
        frames, wanted, in_slab, nbytes, seconds, counters = pickle.loads(message)
        self._result_buffers.note((type(task), task.source_index), len(task.ids), wanted)
        value: Any = pickling.PickledResult(frames, result_buffer)
        if self._echoes and task.returns_samples:
            value.copy_out(self._arena)
        if not (self._keeps_pickled and task.returns_samples):
            try:
                value = value.open()
            except Exception as error:
                value, in_slab = Failure.of_batch(task.ids, "Unpickling a result", error), False
        if in_slab:
            assert task.layout is not None
            pairs = zip(value, task.slab, strict=True)
            columns = [own if shared is None else shared for own, shared in pairs]
            value = ColumnarSamples(task.layout, columns, in_slab=True)
        return Outcome(value, nbytes, seconds, Counters.from_plain(counters))


def answer(message: bytearray, pipeline: Pipeline, mappings: Mappings) -> bytes:
    """Run the task that a message holds, and return the reply."""
    body, place, supplies = pickle.loads(message)
    task = _read_task(body, mappings)
    with supplied(pipeline.block_stores, supplies):
        outcome = perform_seeded(task, pipeline)
    return _write_outcome(task, outcome, None if place is None else mappings.view(place))


def _read_task(body: Any, mappings: Mappings) -> Task:
    if isinstance(body, bytes):
        task: Task = pickle.loads(body)
        return task
    pass_index, positions, ids, pickled_layout, places = body
    layout = _layout(pickled_layout)
    slab: Slab = [None] * len(places)
    for number, place in enumerate(places):
        if place is not None:
            dtype, shape = layout.leaf_types[number]
            slab[number] = mappings.view(place).view(dtype).reshape(len(ids), *shape)
    return ReadSamples(pass_index, positions, ids, layout, slab)


def _write_outcome(task: Task, outcome: Outcome, result_buffer: Bytes | None) -> bytes:
    value, nbytes, seconds, counters = outcome
    in_slab = isinstance(value, ColumnarSamples) and value.in_slab
    loose = value
    if in_slab:
        pairs = zip(value.columns, task.slab, strict=True)
        loose = [own if shared is None else None for own, shared in pairs]
    try:
        frames, wanted = pickling.pickle_result(loose, result_buffer)
    except Exception as error:
        in_slab = False
        frames, wanted = pickling.pickle_result(_sendable(task, value, error), result_buffer)
    return pickle.dumps((frames, wanted, in_slab, nbytes, seconds, counters.plain()), 5)


@lru_cache(maxsize=1)
def _layout(pickled: bytes) -> Any:
    return pickle.loads(pickled)


def _sendable(task: Task, value: Any, error: Exception) -> Any:
    """Replace each sample that cannot be pickled, or else the whole batch, with a `Failure`."""
    if not task.returns_samples:
        return Failure.of_batch(task.ids, "The transfer from a worker process", error)
    samples = value.samples(0, len(task.ids)) if isinstance(value, ColumnarSamples) else list(value)
    for row, sample in enumerate(samples):
        try:
            pickling.dumps(sample)
        except Exception as own:
            samples[row] = Failure.of_sample(task.ids[row], "the transfer from its worker", own)
    return samples
