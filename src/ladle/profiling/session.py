"""Defines `profile`, which chooses the settings to try and interprets their timings."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ladle.backends.generators import generators_kept
from ladle.fetch.auto.cost_meter import Cost
from ladle.fetch.auto.user_code import is_declared, name_of, stream_code, user_code
from ladle.fetch.workers.kinds import Threads, Workers, pool_spec, takes_turns
from ladle.loader import Loader
from ladle.profiling import diagnosis
from ladle.profiling.clones import LoaderClones
from ladle.profiling.diagnosis import LoopTimes
from ladle.profiling.result import Profile
from ladle.profiling.trials import Trials
from ladle.sources.combine.mix import streams_in
from ladle.steering import auto_workers
from ladle.steering.loader_view import view_of
from ladle.steering.machine import Resources, own_resources


def profile(
    loader: Loader, step: float | Callable[[Any], object] | None = None, *, seconds: float = 10.0
) -> Profile:
    """Find a loader's bottleneck and its best `workers` setting. Return a `Profile`.

    The profile reads the source in separate loops, so the loader keeps its position and its stats.

    - `loader`: the `Loader` to profile.
    - `step`: the seconds that a training step takes, or a function `step(data)`, which is called
      a few times on one batch and timed. The default is the step time that the loader has seen in
      your loop so far, if it has run.
    - `seconds`: the approximate time limit. Calls of `step` and importing torch are extra.
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"profile was given a {type(loader).__name__}. Pass a ladle.Loader, such as "
            "ladle.Loader(dataset, batch_size=32, shuffle=True)."
        )
    if not (step is None or callable(step)):
        step = _seconds("step", step, "Give its seconds, or a function of a batch.")
    seconds = _seconds("seconds", seconds, "Give the time that the profile may take.")
    # Silence warnings: the user's own loop will give the same ones.
    with generators_kept(), warnings.catch_warnings(action="ignore"):
        return _Session(loader, seconds).run(step)


def _seconds(name: str, value: Any, remedy: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, which is not a number. {remedy}")
    if not 0 < (number := float(value)) < math.inf:
        raise ValueError(f"{name} is {value}, and must be finite and above 0. {remedy}")
    return number


def candidate_workers(
    cost: Cost,
    resources: Resources,
    expected: Workers | None,
    present: Workers | None,
    *,
    threads: bool,
    processes: bool,
) -> list[Workers]:
    """Return the settings to time, each once, the most important first.

    `expected` is what `workers="auto"` would choose. `threads` and `processes` say whether to add
    the best setting of that kind.
    """
    candidates = [expected, present]
    if expected is not None and pool_spec(expected).threads == 1:
        candidates.append(type(expected)(max(1, pool_spec(expected).size // 2)))
    if threads:
        candidates.append(auto_workers.threads_for(cost._replace(gil=0.0), resources))
    if processes:
        candidates.append(auto_workers.processes_for(cost, resources))
    distinct: dict[object, Workers] = {}
    for workers in filter(None, candidates):
        key = type(workers), pool_spec(workers).size, pool_spec(workers).threads
        distinct[key] = workers if workers is present else distinct.get(key, workers)
    return list(distinct.values())


class _Session:
    """One call of `profile`: it runs the trials and builds the result."""

    def __init__(self, loader: Loader, seconds: float) -> None:
        self._view, self._resources = view_of(loader), own_resources()
        self._code, stream = user_code(self._view.spec), self._view.stream
        code = [*self._code, *(own for one in streams_in(stream) for own in stream_code(one))]
        self._undeclared = [name_of(one) for one in code if not is_declared(one)]
        clones = LoaderClones(loader)
        self._spec = clones.spec
        trials = self._trials = Trials(clones, seconds)
        # What workers could take over: all but the reading of a stream.
        rest = trials.cost.seconds - (0 if stream is None else trials.stages["read"])
        self._cost = Cost(*(max(0.0, min(rest, value)) for value in trials.cost))
        # What `workers="auto"` would choose from these costs.
        self._expected = auto_workers.choose(clones.spec, self._cost, trials.rows, trials.drawn)
        self._first = next(iter(self._expected), None)
        undecided = self._view.chooses_workers and not loader.stats.samples
        self._present = self._first if undecided else self._view.workers

    def run(self, step: float | Callable[[Any], object] | None) -> Profile:
        trials = self._trials
        if callable(step):
            step = trials.time_step(step, self._first)
        self._try_settings()
        loop, stage = self._loop(step), max(trials.stages, key=trials.stages.__getitem__)
        bottleneck, summary = diagnosis.bottleneck(
            self._kind(stage), stage, trials.stages[stage], loop
        )
        return Profile(
            bottleneck=bottleneck,
            stage=stage,
            summary=summary,
            stages=trials.stages,
            batch_size=trials.rows,
            cores=self._resources.cores,
            step_seconds=loop and loop.step,
            wait_seconds=loop and loop.wait,
            trials=sorted(trials.results, key=lambda trial: trial.loader),
            workers=diagnosis.best(trials.batch_seconds, self._present, loop and loop.step) or 0,
            advice=[*self._remedies(bottleneck, stage, loop), *self._caveats(loop)],
        )

    def _try_settings(self) -> None:
        """Those that matter most come first, in case time runs out."""
        trials = self._trials
        candidates = candidate_workers(
            self._cost,
            self._resources,
            self._first,
            self._present,
            # A user who gave the loader threads has declared its code thread-safe.
            threads=not trials.drawn and (self._threaded or not self._undeclared),
            processes=bool(self._code),
        )
        for workers in candidates[:2]:
            trials.try_workers(workers)
        trials.try_torch(pool_spec(auto_workers.processes_for(self._cost, self._resources)).size)
        for workers in candidates[2:]:
            trials.try_workers(workers)
        # If the most promising kind has been neither timed nor refused, an estimate stands in.
        promising = next((one for one in self._expected if type(one) not in trials.refused), None)
        if promising and type(promising) not in map(type, trials.batch_seconds):
            shared = auto_workers.row_seconds(self._cost, promising, self._resources)
            alone = trials.cost.seconds - self._cost.seconds
            trials.batch_seconds[promising] = max(shared, alone) * trials.rows

    @property
    def _threaded(self) -> bool:
        return isinstance(self._view.workers, Threads) and not takes_turns(self._view.workers)

    def _loop(self, step: float | None) -> LoopTimes | None:
        if step is None:
            return diagnosis.loop_so_far(self._view.collector, self._trials.rows)
        seconds = self._trials.batch_seconds.get(self._present)
        return LoopTimes(step, seconds and diagnosis.wait_for(self._present, seconds, step))

    def _kind(self, stage: str) -> str:
        spec = self._spec
        copies = stage == "collate" and spec.collate is None
        copies |= stage == "read" and spec.source.traits.in_memory
        ours = stage == "read" and not (self._code or spec.streams)
        return diagnosis.kind_of_work(stage, self._trials.cost, copies=copies, ours=ours)

    def _remedies(self, bottleneck: str, stage: str, loop: LoopTimes | None) -> Iterator[str]:
        if self._spec.streams and stage == "read":
            yield "A stream is read by one thread, however many workers there are."
        if self._trials.drawn:
            yield (
                "The samples draw from a global generator, which only processes seed. Prefer the "
                "rng that augment is given."
            )
        elif self._undeclared and bottleneck in ("latency", "native") and not self._threaded:
            yield (
                "Threads suit such work, and were not tried. Set thread_safe = True on these, if "
                f"they may run on several at once: {', '.join(self._undeclared)}."
            )
        if bottleneck == "transfer":
            yield "Batches are converted on the loop's own thread. Smaller dtypes go more quickly."
        loads = bottleneck in ("python", "native", "latency") and stage in ("read", "prepare")
        behind = loop and min(self._trials.batch_seconds.values()) > loop.step
        if loads and behind and not self._reuses:
            yield "No setting keeps up with the step. Reuse samples, by echo or a cache."

    @property
    def _reuses(self) -> bool:
        return self._view.has_cache or self._view.spec.echoes

    def _caveats(self, loop: LoopTimes | None) -> Iterator[str]:
        if self._reuses:
            yield "The trials read every sample afresh, without the loader's cache or echo."
        if (rows := self._trials.fewer_rows) == 0:
            yield "Samples are too slow for trials in this time, so the setting is an estimate."
        elif rows is not None:
            yield (
                f"To fit the time, the trials took {rows} rows at once, and left out draws and "
                "what is done to whole batches."
            )
        if loop is None:
            yield "To see whether the loop would wait, give the step, or train for a while first."
