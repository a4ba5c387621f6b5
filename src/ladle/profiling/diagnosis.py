"""Turns measurements into a bottleneck and a recommended `workers` setting."""

from collections.abc import Mapping
from typing import NamedTuple

from ladle.fetch.auto.cost_meter import Cost
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.workers.kinds import Processes, Workers, pool_spec
from ladle.profiling.result import duration
from ladle.steering.auto_workers import mostly_waits

Setting = Workers | None

# A loop that waits for less than this share of its time is not held up.
_NEGLIGIBLE = 0.05
# Trials are short, so settings within these ratios are a tie: without a step, and with one.
_TIE, _TIE_WITH_A_STEP = 1.1, 1.05
# Workers should have this much to spare, so that read-ahead fills up again after a hitch.
_MARGIN = 1.2
_KINDS = {
    "memory": "copying memory",
    "python": "Python code that holds the GIL",
    "native": "computing outside the GIL, such as decoding",
    "latency": "waiting, as on storage or a network",
    "transfer": "handing batches to the framework or the device",
}


class LoopTimes(NamedTuple):
    """The seconds for each batch that a loop works, and that it waits."""

    step: float
    wait: float | None


def loop_so_far(collector: StatsCollector, rows: int) -> LoopTimes | None:
    first, last = collector.first_progress, collector.last_progress
    if first is None or last is None or last.samples == first.samples:
        return None
    batches, waited = (last.samples - first.samples) / rows, last.waited - first.waited
    return LoopTimes(max(0.0, last.time - first.time - waited) / batches, waited / batches)


def wait_for(setting: Setting, batch_seconds: float, step: float) -> float:
    """Return the wait for each batch. Workers load while the loop steps."""
    return batch_seconds if setting is None else max(0.0, batch_seconds - step)


def kind_of_work(stage: str, cost: Cost, *, copies: bool, ours: bool) -> str:
    """Classify a stage's work as one of `_KINDS`.

    `copies` says that the stage only copies arrays, and `ours` that it runs one of Ladle's readers.
    """
    if stage == "to":
        return "transfer"
    if mostly_waits(cost):
        return "latency"
    if copies:
        return "memory"
    return "python" if not ours and cost.gil > cost.cpu / 2 else "native"


def bottleneck(kind: str, stage: str, seconds: float, loop: LoopTimes | None) -> tuple[str, str]:
    """Return the name and the summary. `seconds` is what a sample spends in the stage."""
    cause = f"{_KINDS[kind]}, mostly in {stage} ({duration(seconds)} a sample)"
    if loop is None or loop.wait is None:
        return kind, f"Loading is bound by {cause}."
    if loop.wait < _NEGLIGIBLE * (loop.step + loop.wait):
        return "step", f"The training step is the bottleneck: loading keeps up. It is {cause}."
    return kind, f"Loading is the bottleneck. It is bound by {cause}."


def best(batch_seconds: Mapping[Setting, float], present: Setting, step: float | None) -> Setting:
    """Return the fastest setting. On a tie, prefer the current one, and then the cheapest."""

    def period(setting: Setting) -> float:
        own = batch_seconds[setting] * (_MARGIN if step and setting else 1)
        return (step or 0.0) + wait_for(setting, own, step or 0.0)

    def weight(setting: Setting) -> tuple[bool, bool, int]:
        count = 0 if setting is None else pool_spec(setting).readers
        return setting is not present, isinstance(setting, Processes), count

    limit = min(map(period, batch_seconds)) * (_TIE_WITH_A_STEP if step else _TIE)
    return min((setting for setting in batch_seconds if period(setting) <= limit), key=weight)
