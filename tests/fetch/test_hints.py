"""An engine tells its reader which ids are coming, and `batches()` repeats equal steps."""

import numpy as np
import pytest
from support import flat, ids_of

import ladle
from ladle import Loader, Passes, Shard, Steps
from ladle.sources.memory.array import Array
from ladle.sources.upcoming import Reply


class Listening(Array):
    """Keeps the batches that it has been told to expect, and notes each read that was not."""

    def __init__(self, length):
        super().__init__(np.arange(length))
        self.traits = self.traits._replace(lookahead=50)
        self.expected, self.surprises, self.restarts = [], [], 0

    def expect(self, upcoming):
        if upcoming.anew:
            self.expected, self.restarts = [], self.restarts + 1
        self.expected += [ids.tolist() for ids in np.split(upcoming.ids, upcoming.ends[:-1])]
        return Reply.MORE

    def gatherer(self):
        def gather(ids):
            if not self.expected or self.expected.pop(0) != ids.tolist():
                self.surprises.append(ids)
            return self.array[ids]

        return gather


@pytest.mark.parametrize("shard", [None, Shard(1, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "shuffle": True},
        {"global_batch_size": 7, "epoch_length": Passes(2.5), "last": "pad"},
        {"batch_size": ladle.Ramp(2, 9, samples=900), "epoch_length": Steps(400)},
        {"batch_size": 4, "order": ladle.ShuffleBatches()},
    ],
)
def test_every_read_of_this_rank_is_announced_and_no_other(options, shard):
    source = Listening(2003)
    ids_of(Loader(source, shard=shard, **options))
    assert (source.surprises, source.restarts) == ([], 1)


def test_hints_start_again_after_steering_and_stop_with_the_last_pass():
    source = Listening(2003)
    loader = Loader(source, 4, shuffle=True)
    for batch in loader.batches():
        if batch.step in (3, 100):
            loader.batch_size += 1
    assert (source.surprises, source.restarts, source.expected) == ([], 3, [])


def test_ids_that_are_announced_far_ahead_are_computed_once():
    class Counted:
        rows = 0

        def ids(self, positions, this_pass):
            self.rows += len(positions)
            return positions.copy()

    source, order = Listening(2**20), Counted()
    source.traits = source.traits._replace(lookahead=2**19)
    source.expect, source.gatherer = lambda upcoming: Reply.MORE, lambda: source.array.take
    assert np.array_equal(np.concatenate(list(Loader(source, 1000, order=order))), source.array)
    assert order.rows < 1.1 * len(source)


@pytest.mark.parametrize(
    "options", [{"workers": ladle.Threads(2)}, {"echo": ladle.Echo(2, buffer=64)}]
)
def test_hints_reach_a_reader_on_threads_and_under_echo(options):
    source = Listening(600)
    source.gatherer = lambda: source.array.take
    with Loader(source, 4, shuffle=True, **options) as loader:
        # Under echo, only the first use of a sample reads it.
        assert list(dict.fromkeys(flat(ids_of(loader)))) == flat(source.expected)


@pytest.mark.parametrize("shard", [None, Shard(1, 2)])
@pytest.mark.parametrize("order", [ladle.Shuffle(), ladle.Runs(), ladle.Lanes()])
def test_repeated_steps_have_the_facts_of_planned_ones(order, shard):
    def facts(**options):
        source = ladle.Windows(np.arange(103.0), 3)
        loader = Loader(source, 4, order=order, shard=shard, **options)
        for batch in (batch for _ in range(2) for batch in loader.batches()):
            arrays = batch.ids, batch.data, batch.mask, batch.loss_weights
            yield batch.step, batch.epoch, batch.weight, [array.tolist() for array in arrays]
            batch.ids[:] = 0

    assert list(facts()) == list(facts(batch_transform=lambda data, rng: data))
