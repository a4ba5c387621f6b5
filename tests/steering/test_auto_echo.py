"""Automatic echo. The clock is the test's own, so that nothing depends on the machine's speed."""

import json

import pytest
from support import TESTS, Calls, on_two_ranks
from support.clock import use_clock

import ladle
from ladle import Echo, Loader
from ladle.fetch.samples.stats import StatsCollector
from ladle.steering.auto_echo import EchoPolicy


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    use_clock(clock, monkeypatch.setattr)
    return clock


def test_inline_echo_follows_the_storage(clock):
    read_seconds = 0.0

    def read(index):
        clock.now += read_seconds
        return index

    loader = Loader(Calls(10**6, read), 10, echo=Echo("auto", buffer=80, max_factor=6))
    loop, factors, waits = iter(loader), [], []
    for read_seconds in (0.005, 0.02, 1, 0.005):  # noqa: B007 - `read` sees it
        for step in range(200):
            if step == 100:
                waited, began = loader.stats.waited, clock.now
            next(loop)
            clock.now += 1
        factors.append(loader.echo_factor)
        waits.append((loader.stats.waited - waited) / (clock.now - began))
    assert factors == [1, 3, 6, 1]
    assert waits[1] < 0.1


@pytest.mark.parametrize(
    ("read", "augment", "factor"),
    [(0.1, 0, 1), (0.5, 0, 3), (0.5, 0.1, 5.75), (0.01, 9, 1), (9, 0, 8)],
)
def test_with_workers_only_what_they_cannot_hide_is_echoed(read, augment, factor):
    policy, collector, chosen = EchoPolicy(8, in_workers=True), StatsCollector(), 1.0
    for step in range(41):
        if step % 8 == 0:
            chosen = policy.choose(collector.snapshot(), rows=10, workers=2, current=chosen)
        # Two workers and a step of one second give each of ten rows 0.2 seconds.
        policy.note_step(100 if step == 35 else 1)
        collector.samples += 10
        collector.in_workers.reads += 5
        collector.in_workers.seconds["read"] += 5 * read
        collector.in_workers.seconds["augment"] += 10 * augment
    assert chosen == factor


def test_the_choice_is_in_the_state_and_a_number_replaces_auto(clock):
    def read(index):
        clock.now += 1
        return index

    first, second = (Loader(Calls(999, read), 2, echo=Echo("auto", buffer=16)) for _ in range(2))
    loop = iter(first)
    for _ in range(30):
        next(loop)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert first.echo_factor == second.echo_factor == 8
    first.echo_factor = second.echo_factor = 2
    assert [batch.tolist() for batch in second] == [batch.tolist() for batch in loop]
    assert second.echo_factor == 2
    second.echo_factor = "auto"
    list(second)
    assert second.echo_factor == 8


def test_ranks_need_a_process_group():
    loader = Loader(range(99), 2, echo=Echo("auto"), shard=ladle.Shard(0, 2))
    with pytest.raises(ladle.StateError, match="process group"):
        next(iter(loader))


def test_real_ranks_agree(tmp_path):
    program = f"""
        import json, sys, torch.distributed as dist, ladle
        sys.path.insert(0, {str(TESTS)!r})
        from support.clock import use_clock
        dist.init_process_group("gloo")
        now = [0.0]
        use_clock(lambda: now[0])

        def read(index):
            now[0] += 0.05 * dist.get_rank()  # only one rank's storage is slow
            return index

        loader = ladle.Loader(range(400), 4, prepare=read, echo=ladle.Echo("auto", buffer=64))
        factors, ids = [], set()
        for batch in loader:
            now[0] += 1
            factors.append(loader.echo_factor)
            ids.update(batch.tolist())
        ranks = [None, None]
        dist.all_gather_object(ranks, (factors, loader.state_dict(), sorted(ids)))
        if dist.get_rank() == 0:
            print(json.dumps(ranks))
        dist.destroy_process_group()
    """
    fast, slow = json.loads(on_two_ranks(tmp_path, program))
    assert fast[:2] == slow[:2] and (fast[0][0], fast[0][-1]) == (1, 3)
    assert sorted(fast[2] + slow[2]) == list(range(400))
