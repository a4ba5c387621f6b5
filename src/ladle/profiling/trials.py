"""Takes the measurements of one profile, within its time limit."""

import statistics
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from ladle._errors import LadleError
from ladle.fetch.auto.cost_meter import Cost, CostMeter
from ladle.fetch.auto.user_code import Handles, user_code
from ladle.fetch.pipeline.global_seeds import GlobalSeeds
from ladle.fetch.samples.failure import describe
from ladle.fetch.samples.stats import STAGES
from ladle.fetch.samples.stats_snapshot import Stats
from ladle.fetch.workers.kinds import Processes, Threads, Workers, pool_spec, spelled
from ladle.profiling import timing, torch_baseline
from ladle.profiling.clones import LoaderClone, LoaderClones
from ladle.profiling.diagnosis import Setting
from ladle.profiling.result import Trial
from ladle.profiling.timing import OutOfTime, TimeLimit

T = TypeVar("T")

# A trial lasts this share of the whole. The rest is for starting and stopping workers.
_SLOT = 1 / 9
# More workers than this prefetch far ahead, so their trial is twice as long to let them settle.
_MANY = 32
_TIMED_STEPS = 5
_GUESSED_ROWS, _MOST_PROBED_ROWS = 64, 4096
_LATE = "out of time."


class Trials:
    """Measures a loader inline on construction, and then with each setting that it is given.

    Attributes:
        cost, stages: the inline cost of one row, in total and by stage.
        drawn: whether the user's code drew from a global generator.
        rows: the loader's batch size.
        fewer_rows: a smaller batch size for the trials, if `rows` would take too long, or else
            None. It is 0 if even one row takes too long.
        batch_seconds: for each timed setting, the seconds that `rows` rows take.
        refused: the classes of worker that failed.
    """

    def __init__(self, clones: LoaderClones, seconds: float) -> None:
        self._clones, self._handles = clones, Handles(user_code(clones.spec))
        self._seconds, self._slot, self._time_limit = seconds, seconds * _SLOT, TimeLimit(seconds)
        self.cost, self.stages = Cost(0, 0, 0), dict.fromkeys(STAGES, 0.0)
        # Under a budget of tokens, this is a guess until batches have been seen.
        self.rows = clones.size if isinstance(clones.size, int) else _GUESSED_ROWS
        self.fewer_rows: int | None = None
        self.results: list[Trial] = []
        self.batch_seconds: dict[Setting, float] = {}
        self.refused: set[type] = set()
        self._data: list[Any] = []  # one of the loader's own batches
        generators = GlobalSeeds.snapshot()
        self._measure_inline()
        self.drawn = GlobalSeeds.snapshot() != generators

    def try_workers(self, workers: Workers) -> None:
        if self.fewer_rows == 0:
            return
        note, left = _LATE, self._time_limit.left
        seconds = self._slot * (2 if pool_spec(workers).readers > _MANY else 1)
        if not isinstance(workers, (Threads, Processes)):
            note = "a profile tries only threads and processes."
        elif left >= seconds:
            clone = self._clone(workers)
            try:
                figures = self._run(partial(timing.clone_rate, clone, seconds, left / 2), clone)
                return self._record(workers, *figures)
            except OutOfTime:
                pass
            except LadleError as error:
                note = str(error)
                self.refused.add(type(workers))
        self.results.append(Trial("ladle", spelled(workers), note=note))

    def try_torch(self, processes: int) -> None:
        clones, time_limit, began = self._clones, self._time_limit, perf_counter()
        if self.fewer_rows == 0 or clones.stream or (backend := torch_baseline.load()) is None:
            return
        time_limit.deadline += perf_counter() - began
        spec = clones.spec if self.fewer_rows is None else clones.small_spec
        for count in torch_baseline.worker_counts(processes):
            trial = Trial("torch", f"num_workers={count}", note=_LATE)
            if (left := time_limit.left) >= self._slot:
                plan = self._clone(None).cursor.next_plan()
                work = partial(torch_baseline.rate, backend, spec, plan, count, self._slot, left)
                try:
                    trial = Trial(trial.loader, trial.workers, *self._run(work))
                except OutOfTime:
                    pass
                except Exception as error:
                    # From a worker, torch's message is a whole traceback.
                    trial = trial._replace(note=describe(error).strip().splitlines()[-1])
            self.results.append(trial)

    def time_step(self, step: Callable[[Any], object], workers: Setting) -> float | None:
        """Return the seconds of a step, or None if `workers` make no batch for it in time."""
        if not self._data:
            clone = self._clones.whole(workers)
            try:
                self._data = [self._run(clone.next, clone)]
            except OutOfTime:
                return None
        times: list[float] = []
        while len(times) < 2 or (len(times) <= _TIMED_STEPS and sum(times[1:]) < self._slot):
            began = perf_counter()
            step(self._data[0])
            times.append(perf_counter() - began)
        self._time_limit.deadline += sum(times)
        # The first may have compiled the model.
        return statistics.median(times[1:])

    def _run(self, work: Callable[[], T], clone: LoaderClone | None = None, **options: Any) -> T:
        try:
            with self._handles.watching():
                return self._time_limit.run(work, clone, **options)
        finally:
            self._handles.release()

    def _clone(self, workers: Setting) -> LoaderClone:
        if self.fewer_rows is None:
            return self._clones.whole(workers)
        return self._clones.small(workers, self.fewer_rows)

    def _record(self, workers: Setting, rate: float, first: float, note: str = "") -> None:
        self.results.append(Trial("ladle", spelled(workers), rate, first, note))
        self.batch_seconds[workers] = self.rows / rate

    def _measure_inline(self) -> None:
        try:
            self._probe()
        except OutOfTime:
            raise
        except LadleError:
            # Some handles, such as SQLite's, work only on the thread that made them.
            self._time_limit.on_a_thread = False
        if not self._time_limit.on_a_thread:
            self._probe()
        if self.cost.seconds * self.rows > self._slot / 2:
            self.fewer_rows = int(self._slot / 3 / self.cost.seconds)
        if self.fewer_rows == 0:
            self.batch_seconds[None] = self.cost.seconds * self.rows
            return
        clone = self._clone(None)
        try:
            work = partial(self._run_inline, clone)
            self._record(None, *self._run(work, clone, needed=lambda: True))
        except OutOfTime:
            raise self._too_slow("batch") from None

    def _probe(self) -> None:
        clone, cost_meter = self._clones.small(None, 1), CostMeter()
        before, rows = clone.fetcher.collector.snapshot(), min(self.rows, _MOST_PROBED_ROWS)
        with suppress(OutOfTime):
            work = partial(timing.probe, clone, cost_meter, rows, self._slot / 4)
            self._run(work, clone, needed=lambda: not cost_meter)
        if not cost_meter:
            raise self._too_slow("sample")
        self._note(clone, cost_meter, before)

    def _run_inline(self, clone: LoaderClone) -> tuple[float, float]:
        cost_meter = CostMeter()
        data, first = timing.warm_up(clone, cost_meter, self._slot / 3)
        before, step = clone.fetcher.collector.snapshot(), clone.cursor.plan.place.step
        rate, _ = timing.steady_rate(clone.take, self._slot / 2)
        self._note(clone, cost_meter, before)
        if self.fewer_rows is None:
            self._data = [data]
            if not isinstance(self._clones.size, int):
                steps = clone.cursor.plan.place.step - step
                self.rows = max(1, round((clone.samples - before.samples) / steps))
        return rate, first

    def _note(self, clone: LoaderClone, cost_meter: CostMeter, before: Stats) -> None:
        stats = clone.fetcher.collector.snapshot()
        rows = max(1, stats.samples - before.samples)
        self.stages = {name: (stats.stages[name] - before.stages[name]) / rows for name in STAGES}
        self.cost = cost_meter.row_cost()

    def _too_slow(self, what: str) -> OutOfTime:
        seconds = max(self._seconds, timing.PATIENCE)
        return OutOfTime(
            f"A {what} takes too long to be timed in {seconds:g} s. Give the profile more "
            "seconds, or find what it waits for."
        )
