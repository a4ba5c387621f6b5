"""Builds the draws of `Draws(within="echo")` from the sample buffer, and reads missing samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from ladle import _trees
from ladle._keys import Ids
from ladle.fetch.draws.partners import FRESH, Partners
from ladle.fetch.draws.pending import PendingDraws
from ladle.fetch.engines.load_tracker import ABSENT, IN_BUFFER, LoadTracker
from ladle.fetch.pipeline.tasks import AssembleDraws, ReadSamples, Unreadable
from ladle.fetch.samples.columnar import ColumnarSamples, Part, failures, join
from ladle.fetch.samples.failure import Failure
from ladle.fetch.samples.stats import Counters
from ladle.fetch.workers.job_queue import Job

_ROW_BITS = 32
_Partner = tuple[int, int, int]  # its id, pass and load


@dataclass
class AssemblePartners(AssembleDraws):
    """Makes a draw from the samples in `parts`, followed by some `rows` of each input's result."""

    rows: Sequence[Ids] = ()

    def with_inputs(self, results: Sequence[Any]) -> AssembleDraws:
        parts = [*self.parts, *map(_taken, results, self.rows)]
        return AssembleDraws(self.source_index, self.ids, self.shape, self.keys, parts, self.picks)

    def collated(self, counters: Counters, results: Sequence[Any]) -> Any:
        """Make the draw without a worker, if no callback is to run."""
        started, parts = perf_counter(), self.with_inputs(results).parts
        if failed := failures(parts):
            return Unreadable(list(failed.values()))
        data = join(parts, self.ids.tolist(), [], private=True, picks=self.picks)
        counters.seconds["collate"] += perf_counter() - started
        return _trees.with_rows_as(self.shape, data)


def _taken(samples: Any, rows: Ids) -> Part:
    """Return only the given rows of a task's result, so that failures in others are ignored."""
    own = rows.tolist()
    if isinstance(samples, ColumnarSamples):
        columns = [
            [column[row] for row in own] if isinstance(column, list) else column[rows]
            for column in samples.columns
        ]
        return Part(ColumnarSamples(samples.layout, columns), 0, len(own))
    taken = [samples if isinstance(samples, Failure) else samples[row] for row in own]
    return Part(taken, 0, len(own))


class FromBuffer:
    """Schedules one step's draws from the echo buffer. All of them use the same callbacks.

    A *partner* is a sample that is drawn for a row. It comes from the buffer, from a chunk that is
    still being read for the buffer, or from a separate read. The jobs keep references to their
    samples, so the buffer may free those samples before the jobs run.
    """

    def __init__(
        self, loads: LoadTracker, jobs: PendingDraws, fresh_key: int, workers: int
    ) -> None:
        """`fresh_key` seeds the global generators for the fresh reads, along with each id."""
        self._loads, self._jobs, self._fresh_key, self._workers = loads, jobs, fresh_key, workers
        self._reads: dict[int, Job] = {}  # by numbers below `ABSENT`, which no chunk has

    def schedule(
        self, draws: Sequence[tuple[AssembleDraws, Partners]], inline: Counters | None
    ) -> None:
        """Post the draws' jobs. Given `inline` counters, collate on the training thread."""
        wanted = Partners(*np.concatenate([np.reshape(own, (3, -1)) for _, own in draws], axis=1))
        numbers, rows = np.full((2, len(wanted.ids)), ABSENT)
        for pass_index in np.unique(wanted.passes[wanted.passes != FRESH]).tolist():
            own = wanted.passes == pass_index
            numbers[own], rows[own] = self._loads.locate(pass_index, wanted.loads[own])
        if (absent := np.flatnonzero(numbers == ABSENT)).size:
            missing = list(zip(*(column[absent].tolist() for column in wanted), strict=True))
            found = self._read(sorted(set(missing)), draws[0][0].source_index)
            numbers[absent], rows[absent] = zip(*map(found.get, missing), strict=True)
        ends = np.cumsum([len(task.ids) for task, _ in draws])[:-1]
        addresses = np.split((numbers << _ROW_BITS) + rows, ends)
        for (task, _), own_addresses in zip(draws, addresses, strict=True):
            assembly, inputs = self._assembly(task, own_addresses)
            if inline is None:
                self._jobs.assemble(assembly, inputs)
            else:
                self._jobs.assemble_here(partial(assembly.collated, inline), inputs)

    def _read(self, missing: list[_Partner], source_index: int) -> dict[_Partner, tuple[int, int]]:
        """Post reads of missing partners. Return each partner's job number, and its row there.

        A partner that belongs to the buffer, but is not on this rank, is read under its own pass
        and load number. It then gets the same random seeds as the copy in the buffer.
        """
        by_pass, found = defaultdict(list), dict[_Partner, tuple[int, int]]()
        for partner in missing:
            by_pass[partner[1]].append(partner)
        size = -(-len(missing) // self._workers)
        for pass_index, partners in by_pass.items():
            key = self._fresh_key if pass_index == FRESH else pass_index
            for start in range(0, len(partners), size):
                chunk, number = partners[start : start + size], ABSENT - 1 - len(self._reads)
                ids, _, loads = map(list, zip(*chunk, strict=True))
                read = ReadSamples(key, loads, ids, None, [], source_index=source_index)
                self._reads[number] = self._jobs.read(read)
                found |= {partner: (number, row) for row, partner in enumerate(chunk)}
        return found

    def _assembly(self, task: AssembleDraws, addresses: Ids) -> tuple[AssemblePartners, list[Job]]:
        """Return the task for the samples at some addresses, and the jobs that it waits for."""
        # The buffer's number is 0, so this sorts its samples first.
        distinct, picks = np.unique(addresses.view(np.uint64), return_inverse=True)
        numbers, rows = np.divmod(distinct.view(np.int64), 2**_ROW_BITS)
        parts, inputs, taken = [], [], []
        for number in dict.fromkeys(numbers.tolist()):
            own = rows[numbers == number]
            if number == IN_BUFFER:
                parts.append(Part(self._loads.buffer.take(own), 0, len(own)))
            else:
                inputs.append(self._reads.get(number) or self._jobs.borrow(self._loads.job(number)))
                taken.append(own)
        fields = task.source_index, task.ids, task.shape, task.keys
        return AssemblePartners(*fields, parts, picks, taken), inputs
