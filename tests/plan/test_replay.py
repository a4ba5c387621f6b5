"""A replay together with breaks, looks, schedules, other ranks, edited mixes and streams."""

import json
from itertools import islice

import numpy as np
import pytest

import ladle
from ladle import Loader, Shard, StateError
from ladle.steering.auto_echo import EchoPolicy
from ladle.training.looks import AdapterLoop, peek_batch

DATA = np.arange(120)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def take(loader, steps):
    """Return the sorted data of some steps by their numbers."""
    taken = {}
    while len(taken) < steps:
        for batch in islice(loader.batches(), steps - len(taken)):
            taken[batch.step] = sorted(np.ravel(batch.data).tolist())
    return taken


def make(source=DATA, size=4, **options):
    shuffles = "order" not in options and not isinstance(source, ladle.Stream)
    return Loader(source, size, **{"shuffle": shuffles, "on_break": "continue"} | options)


def loaded(loader, state):
    loader.load_state_dict(state)
    return loader


def named(loader, steps):
    return {step: sorted(loader.ids_at(step).tolist()) for step in steps}


def halves(**more):
    return ladle.Mix({"a": DATA[:60], "b": DATA[60:], **more})


def uneven(samples):
    return 3 + samples // 20 % 3


class Steeper(ladle.Ramp):
    pass


@pytest.mark.parametrize("has_run", [False, True])
def test_taking_one_batch_at_each_of_several_steps_is_no_break(has_run):
    def run(loader):
        taken = {}
        for batch in loader.batches():
            taken[batch.step] = batch.ids.tolist()
            if has_run and batch.step == 9:
                loader.batch_size = 5
        return taken

    taken = run(loader := make(on_break="restart"))
    loader = loader if has_run else make(on_break="restart")
    for step in (3, 20, 1, 15):
        loader.seek(step)
        assert next(iter(loader)).tolist() == taken[step]
        assert not has_run or loader.ids_at(22).tolist() == taken[22]
    loader.seek(0)
    assert run(loader) == taken


@pytest.mark.parametrize("look", ["peek", "closed", "dropped", "plain"])
def test_a_look_does_not_bring_the_steering_of_a_replay_forward(look):
    loader = make(mix := halves())
    taken = take(loader, 3)
    loader.batch_size, mix.weights = 6, {"a": 1, "b": 0}
    loader.skip(2)
    taken |= take(loader, 2)
    loader.batch_size = 2
    taken |= take(loader, 2)
    loader.seek(2)
    if look == "peek":
        peek_batch(loader)
    elif look == "plain":
        next(iter(loader))
        AdapterLoop(loader).begin()
    else:
        next(loop := AdapterLoop(loader))
        if look == "closed":
            loop.close()
        del loop
    expected = {step: taken[step] for step in (2, 5, 6, 7, 8)}
    assert take(loader.copy(), 5) == expected == take(loader, 5)


def test_automatic_echo_waits_until_the_replay_has_passed_the_last_step(monkeypatch):
    loader = make(echo=ladle.Echo("auto", buffer=40))
    monkeypatch.setattr(EchoPolicy, "choose", lambda *arguments: 1.0)
    taken = take(loader, 25)
    monkeypatch.setattr(EchoPolicy, "choose", lambda *arguments: 3.0)
    loader.seek(0)
    assert take(loader, 25) == taken and loader.echo_factor == 1
    take(loader, 9)
    assert loader.echo_factor == 3


def test_echo_is_replayed_as_it_was_laid_out_on_other_ranks():
    def echoing(rank, ranks):
        echo, shard = ladle.Echo(2, buffer=40), Shard(rank, ranks)
        return make(size=None, global_batch_size=8, echo=echo, shard=shard)

    taken = take(first := echoing(0, 1), 70)
    ranks = [loaded(echoing(rank, 3), saved(first)) for rank in range(3)]
    coming = named(ranks[0], [95])
    for loader in ranks:
        loader.seek(25)
    own = [take(loader, 71) for loader in ranks]
    joined = {step: sorted(n for one in own for n in one[step]) for step in own[0]}
    assert all(joined[step] == taken[step] for step in range(25, 70)) and joined[95] == coming[95]


@pytest.mark.parametrize("schedule", [uneven, Steeper(2, 9, samples=150)])
def test_a_users_schedule_is_remembered_and_takes_over_again(schedule):
    whole, loader = take(make(size=schedule), 60), make(size=schedule)
    loader.seek(20)
    take(loader, 5)
    loader.seek(2)
    assert named(loader, whole) == whole
    for other in (loader.copy(retries=0), loaded(make(size=schedule), saved(loader)), loader):
        assert take(other, 58) == {step: whole[step] for step in range(2, 60)}
    with pytest.raises(StateError, match="schedule of your own"):
        loader.seek(2), make().load_state_dict(saved(loader))


@pytest.mark.parametrize("steer", ["weights", "break", "set_epoch"])
def test_steering_in_a_replay_leaves_a_users_schedule_in_force(steer):
    runs = []
    for replays in (False, True):
        loader = make(mix := halves(), uneven, on_break="restart")
        if replays:
            take(loader, 40)
            loader.seek(0)
        loop = loader.batches()
        next(loop), next(loop)
        if steer == "weights":
            mix.weights = {"a": 3, "b": 1}
        elif steer == "set_epoch":
            loader.set_epoch(2)
        runs.append([batch.ids.tolist() for batch in (loop if steer == "weights" else ())])
        runs[-1].append(take(loader, 20))
    assert runs[0] == runs[1]


def test_two_skips_in_a_row_under_a_users_schedule_are_both_replayed():
    taken = take(loader := make(size=uneven), 2)
    loader.skip(7), loader.skip(7)
    taken |= take(loader, 2)
    loader.seek(0)
    assert take(loader, 4) == taken


def test_a_script_that_sets_each_epoch_keeps_a_replayed_skip():
    taken = take(loader := make(size=20), 5)
    loader.skip(3)
    taken |= take(loader, 4)
    loader.seek(0)
    again = {}
    for epoch in range(2):
        loader.set_epoch(epoch)
        again |= {batch.step: sorted(batch.ids.tolist()) for batch in loader.batches()}
    assert again == taken


def test_the_steps_that_set_epoch_jumps_over_are_those_that_it_counted():
    take(loader := make(), 3)
    loader.batch_size = 30
    loader.set_epoch(3)
    assert list(take(loader, 1)) == [11]
    assert loader.ids_at(3).tolist() == make(size=30).ids_at(4).tolist()


def test_a_history_knows_whether_short_batches_were_dropped():
    taken = take(first := make(size=50, last="drop"), 6)
    later = loaded(make(size=50), saved(first))
    taken |= take(later, 4)
    assert named(later, taken) == taken == named(loaded(first, saved(later)), taken)
    with pytest.raises(StateError, match="build it with last='drop'"):
        later.seek(0)


def test_a_saved_replay_goes_on_under_other_ranks_or_says_that_it_ends():
    taken = take(loader := make(), 3)
    loader.batch_size = 6
    taken |= take(loader, 3)
    loader.seek(1)
    own = [take(loaded(make(shard=Shard(rank, 2)), saved(loader)), 5) for rank in range(2)]
    assert all(sorted(own[0][step] + own[1][step]) == taken[step] for step in range(1, 6))
    take(loader := make(order=ladle.Runs()), 5)
    loader.seek(1)
    with pytest.warns(UserWarning, match="during a replay, which ends here"):
        make(order=ladle.Runs(), shard=Shard(0, 2)).load_state_dict(saved(loader))


def test_ranks_that_share_a_mix_replay_its_weights_at_their_own_steps():
    mix = halves()
    ranks = [make(mix, shard=Shard(rank, 2)) for rank in range(2)]
    taken = [take(loader, 3) for loader in ranks]
    mix.weights = {"a": 1, "b": 0}
    taken = [own | take(loader, 3) for own, loader in zip(taken, ranks, strict=True)]
    state = saved(ranks[0])
    for loader in ranks:
        loaded(loader, state).seek(0)
    assert [take(loader, 6) for loader in ranks] == taken


def test_a_replay_keeps_the_limits_of_a_balancer():
    take(loader := make(size=8, shard=Shard(0, 2)), 3)

    def gather(own):
        other = own.copy()
        other[0] = 1  # the rank
        return np.stack([own, other])

    ladle.RankBalancer(loader, max_batch_size=9, all_gather=gather)
    loader.seek(1)
    loader.shares = [9, 1]
    assert loader.shares == (9, 7)


def test_a_replay_from_before_an_edit_is_saved_and_steered_like_any_run():
    take(first := make(halves(), 20), 8)
    later = loaded(make(halves(c=DATA + 200), 20), saved(first))
    take(later, 20)
    later.seek(2)
    resumed = loaded(make(halves(c=DATA + 200), 20), saved(later))
    assert take(resumed, 30) == take(later.copy(), 30)
    later.batch_size = 20
    resumed.load_state_dict(saved(later))
    assert take(resumed, 30) == take(later, 30) and len(later) == 12


def test_weights_that_were_too_many_to_keep_are_refused_before_a_replay_begins():
    count, rng = 300_000, np.random.default_rng(0)
    loader = make(range(count), order=(order := ladle.Weighted(np.ones(count))))
    taken = take(loader, 2)
    order.weights = rng.random(count)
    taken |= take(loader, 2)
    loader.seek(0)
    assert take(loader, 4) == taken
    order.weights = rng.random(count)
    with pytest.raises(StateError, match="From step 2 on, Weighted had other weights"):
        loader.seek(0)


def test_skipped_steps_of_a_feedback_order_have_the_losses_of_their_own_epoch():
    ledger = ladle.Ledger(120)
    loader = make(size=30, order=ladle.Hardest(ledger))
    for batch in islice(loader.batches(), 3):
        ledger.record(batch, batch.ids**2.0)
    loader.skip(3)
    ids = named(loader, [4, 5])
    loader.seek(4)
    assert take(loader, 2) == ids


def test_a_far_step_that_must_be_counted_singly_is_refused_at_once():
    for loader in (make(size=uneven), make(ladle.Stream(range(9)))):
        with pytest.raises(ValueError, match="counted singly"):
            loader.skip(10**9)


def packed_stream():
    documents = ladle.Stream(lambda: ([n] * (1 + n % 7) for n in range(90)))
    return ladle.Pack(documents, 4)


STREAMS = {
    "whole": lambda: ladle.Stream(range(45), shuffle_buffer=8),
    "parts": lambda: ladle.Stream(lambda part: range(part, 45, 3), parts=3, shuffle_buffer=6),
    "mixed": lambda: ladle.Mix({"a": ladle.Stream(range(200, 223)), "b": DATA}),
    "packed": packed_stream,
}


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)])
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_is_skipped_and_replayed(name, workers):
    def new():
        tokens = (lambda row: row["input_ids"]) if name == "packed" else None
        options = {"prepare": tokens, "workers": workers, "epoch_length": ladle.Steps(9)}
        return make(STREAMS[name](), **options)

    with new() as unbroken, new() as loader, new() as later:
        whole = take(unbroken, 30)
        taken = take(loader, 3)
        loader.skip(20)
        assert take(loaded(later, saved(loader)), 2) == {step: whole[step] for step in (23, 24)}
        taken |= take(loader, 4)
        assert taken == {step: whole[step] for step in taken}
        loader.batch_size = 7
        taken |= take(loader, 9)
        loaded(later, saved(loader)).seek(1)
        assert take(later, 15) == {step: taken[step] for step in list(taken)[1:]}
        assert take(later, 3) == take(loader, 3)


@pytest.mark.parametrize("parts", [None, 1])
def test_a_skip_reads_a_stream_on_from_where_it_is_and_prepares_nothing(parts):
    read, prepared = [], []
    stream = ladle.Stream(lambda *_: (read.append(n) or n for n in range(999)), parts=parts)
    loader = make(stream, prepare=lambda n: prepared.append(n) or n, epoch_length=ladle.Steps(99))
    take(loader, 5)
    loader.skip(10)
    assert take(loader, 1) == {15: [60, 61, 62, 63]}
    assert read == list(range(len(read))) and prepared == [*range(20), 60, 61, 62, 63]


def test_a_skip_that_fails_moves_nothing():
    failures = [OSError("gone")]

    def items():
        for number in range(99):
            if number == 50 and failures:
                raise failures.pop()
            yield number

    take(loader := make(ladle.Stream(items)), 1)
    with pytest.raises(ladle.SampleError, match="item 50"):
        loader.skip(20)
    assert take(loader, 1) == {1: [4, 5, 6, 7]}


class CountsItsPasses:
    passes = item = 0

    def __iter__(self):
        while self.item < 60:
            self.item += 1
            yield 100 * self.passes + self.item
        self.passes, self.item = self.passes + 1, 0

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_stream_that_counts_its_passes_goes_back_only_to_a_known_start():
    taken = take(loader := make(ladle.Stream(CountsItsPasses()), 20), 4)
    loader.batch_size = 30
    taken |= take(loader, 5)
    later = loaded(make(ladle.Stream(CountsItsPasses()), 30), saved(loader))
    with pytest.raises(StateError, match="how pass 1 began"):
        later.seek(5)
    for one, step in ((loader, 5), (later, 0)):
        one.seek(step)
        assert take(one, 9 - step) == {own: taken[own] for own in range(step, 9)}


class StartsLazily:
    """Its state shows a loaded place, or a new pass, only once an item has been taken."""

    item = start = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.item, self.start = self.start, 0
        while self.item < 150:
            self.item += 1
            yield 1000 * self.epoch + self.item

    def state_dict(self):
        return self.item

    def load_state_dict(self, state):
        self.start = state


def test_a_changed_copy_knows_how_its_stream_began():
    taken = take(loader := make(ladle.Stream(StartsLazily()), 10), 29)
    loader.seek(27), take(loader, 1), loader.close()
    other = loader.copy(retries=0)
    for step in (16, 0):
        other.seek(step)
        assert take(other, 1) == {step: taken[step]}
