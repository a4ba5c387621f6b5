"""The real loader and balancer on each of some threads, fed times from a model of the ranks."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from queue import SimpleQueue

import numpy as np
import pytest

import ladle
from ladle import Loader, RankBalancer, Shard


def together(ranks, main):
    """Run `main(rank, all_gather)` for every rank at once, and return the futures."""
    wires = [[SimpleQueue() for _ in range(ranks)] for _ in range(ranks)]

    def run(rank):
        def all_gather(row):
            for wire in wires[rank]:
                wire.put(row)
            return np.stack([own[rank].get() for own in wires])

        try:
            return main(rank, all_gather)
        finally:
            # A rank that still waits for this one fails, and does not hang.
            for wire in wires[rank]:
                wire.put(None)

    with ThreadPoolExecutor(ranks) as pool:
        return [pool.submit(run, rank) for rank in range(ranks)]


def simulate(cost, ranks=2, steps=60, size=128, noise=0.0, limits=lambda rank: {}, steer=None):
    """Return the rows and the noiseless seconds of each step and rank."""

    def main(rank, all_gather):
        loader = Loader(range(10**6), global_batch_size=size, shard=Shard(rank, ranks))
        balancer = RankBalancer(loader, all_gather=all_gather, **limits(rank))
        rng, seen = np.random.default_rng(rank), []
        for batch in islice(loader.batches(), steps):
            seen.append((len(batch), cost(rank, batch.step, len(batch))))
            balancer.report(seen[-1][1] * rng.lognormal(0, noise))
            if steer:
                steer(loader, batch.step)
        return seen

    rows, seconds = np.array([future.result() for future in together(ranks, main)]).T
    return rows.astype(int), seconds


def moves(rows):
    return sum((before != after).any() for before, after in pairwise(rows))


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("fixed", [0, 10, 40])
@pytest.mark.parametrize("slowdown", [1.5, 3, 10])
def test_shares_settle_within_20_steps_of_a_change_and_stay(slowdown, fixed, noise):
    def cost(rank, step, rows):
        return (fixed + rows) * (slowdown if rank == step // 60 else 1)

    _, seconds = simulate(cost, steps=180, noise=noise)
    for start in (0, 60, 120):
        best = min(max(cost(0, start, n), cost(1, start, 128 - n)) for n in range(1, 128))
        assert seconds[start + 20 : start + 60].max() <= best * (1.12 if noise else 1.03)


def test_a_fixed_cost_on_one_rank_alone_is_allowed_for():
    rows, _ = simulate(lambda rank, step, rows: rows + 80 * rank)
    assert (rows[12:] == (104, 24)).all()


def test_a_time_that_is_flat_for_small_batches_does_not_swing():
    rows, seconds = simulate(lambda rank, step, rows: max(rows, 48) * (1 + rank), steps=120)
    assert (np.diff(rows[:, 0]) >= 0).all() and moves(rows[32:]) == 0
    assert seconds[20:].max() <= 96 * 1.03


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_hardly_moves_equal_ranks(ranks, noise):
    rows, seconds = simulate(lambda rank, step, rows: 5 + rows, ranks, 200, 64 * ranks, noise)
    assert seconds.max(1).mean() < 1.02 * 69 and moves(rows) <= 4


def test_spikes_move_nothing():
    def cost(rank, step, rows):
        return rows * (50 if rank and step in (0, 7, 19, 30, 31) else 1)

    assert moves(simulate(cost)[0]) == 0


def test_no_rank_starves_and_one_that_recovers_gets_its_share_back():
    def cost(rank, step, rows):
        return (60 + rows) * (1000 if rank and step < 40 else 1)

    rows, _ = simulate(cost, steps=80)
    assert rows.min() == rows[39, 1] == 1 and abs(rows[60:, 1] - 64).max() <= 3
    assert simulate(cost, limits=lambda rank: {"min_batch_size": 4})[0].min() == 4


def test_a_cap_holds_from_the_first_step_and_through_a_resize():
    def steer(loader, step):
        loader.global_batch_size = 150 if step > 30 else 120

    rows, _ = simulate(
        lambda rank, step, rows: rows * (1, 2, 4)[rank],
        ranks=3,
        size=120,
        limits=lambda rank: {"max_batch_size": (30, 100, None)[rank]},
        steer=steer,
    )
    assert (rows[:, 0] == 30).all()
    assert rows[[0, 30, -1]].tolist() == [[30, 45, 45], [30, 60, 30], [30, 80, 40]]


def test_a_size_beyond_the_caps_is_refused():
    def main(rank, all_gather):
        loader = Loader(range(99), 4, shard=Shard(rank, 2))
        state = loader.state_dict()
        RankBalancer(loader, max_batch_size=3 + 3 * rank, all_gather=all_gather)
        with pytest.raises(ValueError, match=r"size is 10, .* at most 9 rows"):
            loader.batch_size = 5
        loader.load_state_dict(state)
        return loader.shares

    assert [future.result() for future in together(2, main)] == [(3, 5)] * 2


def test_short_epochs_and_a_growing_batch_are_balanced_too():
    def main(rank, all_gather):
        size = ladle.Ramp(40, 120, samples=3000)
        loader = Loader(range(301), global_batch_size=size, shard=Shard(rank, 2))
        balancer = RankBalancer(loader, all_gather=all_gather)
        for _ in range(14):
            for batch in loader.batches():
                balancer.report(len(batch) * (1 + 2 * rank))
        return loader.shares

    assert [future.result() for future in together(2, main)] == [(90, 30)] * 2


def test_a_model_parallel_group_is_as_slow_as_its_slowest():
    def main(rank, all_gather):
        loader = Loader(range(9999), global_batch_size=40, shard=Shard(rank // 2, 2))
        balancer = RankBalancer(loader, all_gather=all_gather)
        for batch in islice(loader, 20):
            balancer.report(len(batch) * (3 if rank == 3 else 1))
        return loader.shares

    assert [future.result() for future in together(4, main)] == [(30, 10)] * 4


def skip_a_batch(loader, loop):
    next(loop)


def resize(loader, loop):
    loader.batch_size = 5


def share(loader, loop):
    loader.shares = (1, 2)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 7}, "the seed: rank 0 has 0 and rank 1 has 7"),
        ({"batch_size": 3}, "the global batch size: rank 0 has 8 and rank 1 has 6"),
        ({"source": np.arange(240)}, "the dataset's length: rank 0 has 200 and rank 1 has 240"),
        ({"source": -np.arange(200)}, "the dataset's contents: see ranks 0 and 1"),
        ({"shuffle": False}, "the order"),
        ({"last": "drop"}, "epoch_length or last"),
        ({"shard": Shard(1, 3)}, "the number of ranks: rank 0 has 2 and rank 1 has 3"),
        ({"shard": Shard(0, 2)}, r"who takes what: none is Shard\(1, 2\)"),
        (skip_a_batch, "the step: rank 0 has 4 and rank 1 has 5"),
        (resize, "the global batch size: rank 0 has 8 and rank 1 has 10"),
        (share, "the shares"),
    ],
)
def test_every_rank_names_a_disagreement(other, message):
    def main(rank, all_gather):
        same = {"source": np.arange(200), "batch_size": 4, "shuffle": True, "shard": Shard(rank, 2)}
        loader = Loader(**same | (other if rank and not callable(other) else {}))
        balancer, loop = RankBalancer(loader, all_gather=all_gather), iter(loader)
        if rank and callable(other):
            other(loader, loop)
        for _ in loop:
            balancer.report(1.0)

    for future in together(2, main):
        with pytest.raises(ladle.StateError, match=f"The ranks disagree on {message}"):
            future.result()


def test_one_process_is_left_as_it_is_and_bad_input_is_named():
    loader = Loader(range(99), 4)
    balancer = RankBalancer(loader)
    with pytest.raises(ladle.StateError, match="no batch yet"):
        balancer.report(1.0)
    for _ in loader:
        balancer.report(np.float32(0.1))
    assert loader.shares == (4,)
    for seconds, error in [(-1, ValueError), (np.nan, ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="seconds is"):
            balancer.report(seconds)
    with pytest.raises(ValueError, match=r"max_batch_size is 2\. Use 3"):
        RankBalancer(loader, min_batch_size=3, max_batch_size=2)
    with pytest.raises(TypeError, match=r"Pass a ladle\.Loader"):
        RankBalancer([1])
    with pytest.raises(ladle.StateError, match="without a process group"):
        RankBalancer(Loader(range(99), 4, shard=Shard(0, 2)))
    with pytest.raises(ValueError, match="all_gather returned the shape"):
        RankBalancer(loader, all_gather=lambda row: row)
