"""Implements `Echo("auto")`: picks the smallest factor at which loading keeps up with training."""

import math
from time import perf_counter

from ladle import backends
from ladle._errors import StateError
from ladle.fetch.fetcher import Fetcher
from ladle.fetch.samples.stats import StatsCollector
from ladle.fetch.samples.stats_snapshot import Stats
from ladle.fetch.workers.kinds import pool_spec
from ladle.plan.cursor import Cursor
from ladle.plan.echo import SCALE
from ladle.plan.rank_signature import RankSigner

_STEPS = 8
# Loading should be this much faster than needed, so that prefetching recovers after a stall.
_MARGIN = 1.15
# Without workers, loading never overlaps training. It may take this share of the loop's time.
_INLINE_SHARE = 0.07
_GRAIN = 0.25
_LOADING = ("read", "prepare", "cache")
_USING = ("augment", "collate", "batch_transform")


class AutoEcho:
    """A hook that runs before each step. It times the loop, and sets the factor every few steps."""

    def __init__(self, max_factor: int, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._policy = EchoPolicy(max_factor / SCALE, in_workers=fetcher.spec.needs_assembly)
        self._last: tuple[int, float, float] | None = None  # step, start time, total wait
        self._calls = -1

    def __call__(self, cursor: Cursor, collector: StatsCollector, signer: RankSigner) -> None:
        if not cursor.plan.auto_echo or cursor.plan.history.future:
            self._last = None
            return
        step, now = cursor.plan.place.step, perf_counter()
        last, self._last = self._last, (step, now, collector.waited)
        if last is not None:
            last_step, came, waited = last
            if last_step == step:
                return
            self._policy.note_step(now - came - (collector.waited - waited))
        # Count calls, not steps. Ranks that disagree on the step would never meet in a collective.
        self._calls += 1
        if self._calls % _STEPS:
            return
        plan = cursor.sharded()
        current = cursor.echo_factor
        # Asked each time, since `workers="auto"` chooses them while the loop runs.
        workers = self._fetcher.workers
        count = 0 if workers is None else pool_spec(workers).size
        rows = plan.global_size() / plan.shard.world_size
        wanted = self._policy.choose(collector.snapshot(), rows, count, current)
        group = cursor.group
        if plan.shard.world_size > 1 or group.may_share_rows:
            group.require_mesh("Echo('auto')")
            if group.own is None and backends.process_group() is None:
                raise StateError(
                    f"Echo('auto') cannot make {plan.shard.world_size} ranks agree without a "
                    "process group. Start one, or give a fixed factor."
                )
            from ladle.steering.agreement import exchange

            wanted = float(exchange(signer(plan), [wanted], group.gather_numbers_over_mesh).max())
        if wanted != current:
            cursor.set_echo(round(wanted * SCALE), auto=True)
        # Waiting for the other ranks is not the loop's own work.
        self._last = (step, perf_counter(), collector.waited)


class EchoPolicy:
    """Chooses an echo factor from measured times of the loop and of loading. It reads no clock."""

    def __init__(self, max_factor: float, *, in_workers: bool) -> None:
        """`in_workers` is true if the workers also augment and collate each use of a sample."""
        self._max_factor, self._in_workers = max_factor, in_workers
        self._busy: list[float] = []
        self._before: Stats | None = None
        self._load_seconds = 0.0
        self._low_windows = 0

    def note_step(self, seconds: float) -> None:
        """Record how long the loop spent on one step, not counting its wait for the batch."""
        self._busy.append(seconds)

    def choose(self, stats: Stats, rows: float, workers: int, current: float) -> float:
        """Return the factor for batches of `rows` rows, from the timings since the last call."""
        before, self._before = self._before, stats
        # Leave out the longest step, which may hold an evaluation or a checkpoint.
        busy, self._busy = sorted(self._busy)[:-1], []
        if before is None or not busy or stats.samples <= before.samples:
            return current

        def spent(stages: tuple[str, ...]) -> float:
            return sum(stats.stages[stage] - before.stages[stage] for stage in stages)

        if loads := stats.reads + stats.cache_hits - before.reads - before.cache_hits:
            self._load_seconds = spent(_LOADING) / loads
        loop = sum(busy) / len(busy) / rows
        use = spent(_USING) / (stats.samples - before.samples)
        if not workers:
            room = _INLINE_SHARE * (loop + use)
        elif self._in_workers:
            # If augmenting alone fills the workers, echo can only make loading negligible.
            room = max(workers * loop - use, 0.1 * use) / _MARGIN
        else:
            room = workers * loop / _MARGIN
        needed = math.ceil(self._load_seconds / max(room, 1e-12) / _GRAIN) * _GRAIN
        needed = min(max(needed, 1.0), self._max_factor)
        # Raise the factor at once. Lower it only by a clear margin, and when two windows agree.
        if 1 < needed < current < needed * _MARGIN + _GRAIN / 2:
            needed = current
        self._low_windows = self._low_windows + 1 if needed < current else 0
        return current if self._low_windows == 1 else needed
