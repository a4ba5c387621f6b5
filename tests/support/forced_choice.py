"""Makes `workers="auto"` choose what a test wants, when it wants, and not by the clock."""

import ladle
from ladle.fetch.auto import auto_pool
from ladle.fetch.auto.cost_meter import CostMeter
from ladle.steering import auto_workers
from support import until


class AwaitedProcesses(ladle.Processes):
    """They have started, or failed to, by the time that the auto_pool next looks."""

    def _pool(self, queue, spec):
        pool = super()._pool(queue, spec)
        until(lambda: queue.broken or any(pool.started()))
        return pool


def choose_after(monkeypatch, tasks):
    def has_seen(cost_meter, seconds):
        return sum(map(len, cost_meter._pieces.values())) >= tasks

    monkeypatch.setattr(CostMeter, "has_seen", has_seen)
    monkeypatch.setattr(auto_pool, "STEPS", tasks)


def force(monkeypatch, *workers, tasks=2):
    """Choose `workers`, the best first, after some tasks. Return a list of what each choice saw."""
    seen = []

    def ranked(cost, rows, share, **facts):
        seen.append(facts)
        return list(workers)

    choose_after(monkeypatch, tasks)
    monkeypatch.setattr(auto_workers, "ranked", ranked)
    return seen
