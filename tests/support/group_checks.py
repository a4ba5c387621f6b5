"""What must hold on each of two ranks, whichever framework has joined them."""

import numpy as np
import pytest

import ladle
from ladle import Loader, backends
from support.clock import use_clock
from support.problems import dataset, truth

DATA = dataset(19)


def close(left, right):
    np.testing.assert_allclose(left, right, atol=1e-10)


def each_step(reduction):
    """The ranks get 5 and 4 rows, and so differ in micro-batches. In the end one has none."""
    for batch in Loader(DATA, global_batch_size=9).batches():
        rows = slice(9 * batch.step, 9 * batch.step + 9)
        yield batch, truth([column[rows] for column in DATA], reduction)


def check_collectives(rank):
    assert backends.process_group() == (rank, 2)
    assert Loader(range(8), 2).peek().tolist() == [rank, rank + 2]
    assert len(Loader(range(8), 2, shard=None)) == 4

    numbers = np.array([[1 / 3, 2.0**53 - 1, np.nan], [5e-324, -np.inf, -1e300]])
    np.testing.assert_array_equal(backends.all_gather_numbers(numbers[rank]), numbers, strict=True)
    values = [None, {"long": "x" * 100_000}]
    assert backends.gather_over_ranks(values[rank]) == values
    wide, narrow = backends.sum_over_ranks([np.full((2, 1), 1 + 1e-12 * rank), np.float16(rank)])
    assert (wide.tolist(), narrow, narrow.dtype) == ([[1 + (1 + 1e-12)]] * 2, 1, np.float16)


def check_steering(rank):
    evaluation, ledger = ladle.Evaluation(), ladle.Ledger(19)
    for batch, _ in each_step("none"):
        evaluation.add(batch, batch.data[1], first=batch.data[1][:, 0])
        ledger.record(batch, batch.ids.astype(float))
    ids, predictions, metrics = evaluation.result()
    assert ids.tolist() == list(range(19)) and (predictions == DATA[1]).all()
    close(metrics["first"], DATA[1][:, 0].mean())
    ledger.merge()
    assert list(ledger.hardest(4)) == [18, 17, 16, 15]

    loader, shares = Loader(range(800), global_batch_size=20), []
    balancer = ladle.RankBalancer(loader)
    for batch in loader:
        balancer.report(len(batch) * (1.0 + 2 * rank))
        shares.append(loader.shares)
    assert (shares[0], shares[-1]) == ((10, 10), (15, 5))
    with pytest.raises(ladle.StateError, match="disagree on the seed"):
        ladle.RankBalancer(Loader(range(8), 2, seed=rank))


def echoing(rank):
    """A loader on a clock of its own, by which only rank 1 has slow storage."""
    now = [0.0]
    use_clock(lambda: now[0])

    def read(index):
        now[0] += 0.05 * rank
        return index

    def take(batches):
        for _ in batches:
            now[0] += 1
        assert backends.gather_over_ranks(loader.echo_factor) == [3, 3]

    loader = Loader(range(400), 4, prepare=read, echo=ladle.Echo("auto", buffer=64))
    return loader, take
