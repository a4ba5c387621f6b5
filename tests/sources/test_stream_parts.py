"""A stream in parts obeys the laws, and a rank reads only its own parts."""

import copy
import json
import math
import pickle
import warnings
from collections import Counter
from functools import partial
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GOLDEN, Counting, every_worker, flat, ids_of, ship_by_value
from support.effort import examples

import ladle
from ladle import Echo, Loader, Passes, Ramp, Shard, StateError, Steps, Stream, merge_states

ship_by_value(__name__)
pytestmark = pytest.mark.filterwarnings("ignore:Each of the .* ranks reads")


def value(part, pass_index, number):
    return (part * 1000 + pass_index) * 1000 + number


def part_of(item):
    return item // 1_000_000


class Plain:
    """One part, whose items tell their part and pass. Its passes differ in length."""

    def __init__(self, length, read, part):
        self.length, self.read, self.part, self.next = length + 3 * part, read, part, 0
        read.append(("start", part))

    def set_epoch(self, pass_index):
        self.pass_index = pass_index

    def __iter__(self):
        while self.next < self.length + self.pass_index % 2:
            self.next += 1
            self.read.append(item := value(self.part, self.pass_index, self.next - 1))
            yield item


class Stateful(Plain):
    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def make(parts=4, length=10, kind=Plain, shuffle_buffer=0, read=None, size=12, **options):
    function = partial(kind, length, [] if read is None else read)
    stream = Stream(function, parts=parts, shuffle_buffer=shuffle_buffer)
    return Loader(stream, global_batch_size=size, **{"epoch_length": Steps(7), **options})


def ranks_of(world, **options):
    return [make(shard=Shard(rank, world), **options) for rank in range(world)]


def expected(parts, length, positions, first_pass=0):
    """The items in order: the parts in turn, each one pass after another."""

    def endless(part):
        for index in count(first_pass):
            yield from (value(part, index, n) for n in range(length + 3 * part + index % 2))

    turns = zip(*map(endless, range(parts)), strict=True)
    return list(islice((item for row in turns for item in row), positions))


def take(loader, sizes):
    """One batch of each size, across epochs. None leaves the size as it is."""
    batches = []
    for size in sizes:
        if size is not None:
            loader.global_batch_size = size
        batches.append(next(iter(loader)).tolist())
    return batches


def together(loaders, sizes):
    """The global batches, with their rows in order of position."""
    position, world, batches = loaders[0].state_dict()["place"]["position"], len(loaders), []
    for own in zip(*(take(loader, sizes) for loader in loaders), strict=True):
        rows = list(map(iter, own))
        size = sum(map(len, own))
        batches.append([next(rows[p % world]) for p in range(position, position + size)])
        position += size
    return batches


def through_json(state):
    return json.loads(json.dumps(state))


def jitter(item, rng):
    return item + rng.random() / 2


streams = st.fixed_dictionaries(
    {
        "parts": st.sampled_from([1, 2, 3, 4, 6, 8]),
        "length": st.sampled_from([1, 5, 40, 150]),
        "kind": st.sampled_from([Plain, Stateful]),
        "shuffle_buffer": st.sampled_from([0, 3, 50]),
        "seed": st.integers(0, 3),
    }
)
worlds = st.sampled_from([1, 2, 3, 4, 6])
# All those numbers of ranks divide the first size, as echo needs to lay out its buffer alike.
sizes = st.lists(st.sampled_from([6, 7, 12, 25, 96]), max_size=10).map(lambda rest: [12, *rest])
echoes = st.sampled_from([None, None, Echo(2.5, buffer=1200)])
workers = st.sampled_from([0, 0, ladle.Threads(2)])


@settings(max_examples=examples(40))
@given(streams, worlds, sizes, echoes, workers)
def test_ranks_and_workers_change_no_batch(stream, world, sizes, echo, workers):
    options = {**stream, "echo": echo, "augment": jitter}
    assert together(ranks_of(world, workers=workers, **options), sizes) == take(
        make(**options), sizes
    )


@settings(max_examples=examples(40))
@given(streams, sizes, workers)
def test_a_new_size_holds_for_the_next_batch_and_loses_nothing(stream, sizes, workers):
    loader = make(**stream, workers=workers)
    batches = take(loader, sizes)
    assert list(map(len, batches)) == sizes
    items, parts = flat(batches), stream["parts"]
    assert items == take(make(**stream), [len(items)])[0]
    assert list(map(part_of, items)) == [p % parts for p in range(len(items))]
    reach = stream["shuffle_buffer"] + 2 * parts if stream["shuffle_buffer"] else 0
    in_order = expected(parts, stream["length"], len(items) + reach)
    assert len(set(items)) == len(items)
    assert set(in_order[: max(0, len(items) - reach)]) <= set(items) <= set(in_order)
    assert reach or items == in_order


@settings(max_examples=examples(40))
@given(streams, worlds, worlds, sizes, sizes, echoes, workers)
def test_merged_states_resume_under_any_ranks(stream, world, later, before, after, echo, workers):
    options = {**stream, "echo": echo}
    whole = make(**options)
    take(whole, before)
    stopped = ranks_of(world, workers=workers, **options)
    together(stopped, before)
    states = [through_json(loader.state_dict()) for loader in stopped]
    merged = merge_states(states[::-1])
    assert merged == through_json(whole.state_dict())
    rest = take(whole, after)
    for loaders, saved in [
        (ranks_of(later, **options), [merged] * later),
        (ranks_of(world, **options), states),
    ]:
        for loader, state in zip(loaders, saved, strict=True):
            loader.load_state_dict(state)
        assert merge_states(loader.state_dict() for loader in loaders) == merged
        assert together(loaders, after) == rest


@settings(max_examples=examples(40))
@given(streams, worlds, sizes, echoes, workers)
def test_a_rank_starts_only_its_parts_and_reads_each_item_once(stream, world, sizes, echo, workers):
    parts = stream["parts"]
    for rank in range(world):
        read = []
        with make(**stream, read=read, echo=echo, workers=workers, shard=Shard(rank, world)) as one:
            items = flat(take(one, sizes))
        touched = {p % parts for p in range(rank, parts * world, world)}
        assert {event[1] for event in read if isinstance(event, tuple)} <= touched
        counts = Counter(event for event in read if isinstance(event, int))
        assert set(counts.values()) == {1} and set(items) <= set(counts)


@pytest.mark.filterwarnings("ignore:Sample .* failed in prepare")
@every_worker
def test_every_kind_of_worker_prepares_and_skips(workers):
    def prepare(item):
        if item % 1000 == 4:
            raise ValueError("bad")
        return -item

    options = {"prepare": prepare, "on_error": "skip", "size": Ramp(4, 16, samples=40)}
    with make(workers=workers, shard=Shard(1, 2), **options) as loader:
        items = flat(batch.tolist() for batch in loader)
        own = expected(4, 10, loader.state_dict()["place"]["position"])[1::2]
    assert items == [-item for item in own if item % 1000 != 4]


def test_each_part_is_shuffled_in_its_own_way():
    rows = np.reshape(take(make(length=900, shuffle_buffer=200), [800])[0], (-1, 4)) % 1000
    assert len({tuple(column) for column in rows.T}) == 4
    assert 25 < abs(rows - np.arange(200)[:, None]).max() < 50


def test_the_shuffle_loses_nothing_between_its_windows():
    ids = ids_of(make(parts=100, length=999, shuffle_buffer=1000, size=20_000), 1)[0]
    assert len(set(ids)) == len(ids) and set(ids) >= set(range(19_000))


@pytest.mark.parametrize(("kind", "most"), [(Stateful, 96), (Plain, 500)])
def test_a_resume_reads_again_only_within_a_parts_present_pass(kind, most):
    stopped, read = make(2, 500, kind), []
    take(stopped, [3800])
    resumed = make(2, 500, kind, read=read)
    resumed.load_state_dict(stopped.state_dict())
    assert take(resumed, [2]) == take(stopped, [2])
    again = set(read) & set(expected(2, 500, 3800))
    assert max(Counter(map(part_of, again)).values()) <= most


def test_ranks_that_do_not_divide_the_parts_are_warned_once():
    loader = make(parts=6, shard=Shard(1, 4))
    with pytest.warns(UserWarning, match="reads 3 of the parts .* 2 times its share") as caught:
        list(loader)
        loader.set_epoch(0)
        list(loader)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(make(parts=6, shard=Shard(1, 3)))


def test_echo_stays_exact_under_ranks_that_do_not_divide_its_queues():
    options = {"echo": Echo(2, buffer=110), "size": 5, "length": 40}
    whole, ranks = make(**options), ranks_of(4, **options)
    take(whole, [None] * 9)
    for loader in ranks:
        loader.load_state_dict(whole.state_dict())
    with pytest.warns(UserWarning, match="echo buffer was laid out for other ranks"):
        assert together(ranks, [None] * 20) == take(whole, [None] * 20)


@pytest.mark.parametrize("kind", [Plain, Stateful])
def test_set_epoch_goes_back_exactly_also_after_a_resume(kind):
    loader, read = make(kind=kind, shuffle_buffer=8, size=96), []
    epochs = [take(loader, [None] * 7) for _ in range(3)]
    loader.set_epoch(0)
    assert take(loader, [None] * 19) == flat(epochs)[:19]
    resumed = make(kind=kind, shuffle_buffer=8, read=read)
    resumed.load_state_dict(loader.state_dict())
    take(resumed, [None])
    resumed.set_epoch(2)
    again = make(kind=kind, shuffle_buffer=8)
    again.load_state_dict(resumed.state_dict())
    assert take(resumed, [None] * 7) == take(again, [None] * 7) == epochs[2]
    assert not set(read) & set(flat(epochs[0]))


def test_a_jump_ahead_starts_every_part_at_that_pass():
    ranks = ranks_of(2)
    for loader in ranks:
        loader.set_epoch(5)
    assert flat(together(ranks, [None] * 7)) == expected(4, 10, 84, first_pass=5)
    resumed = make()
    resumed.load_state_dict(merge_states(loader.state_dict() for loader in ranks))
    assert take(resumed, [30]) == [expected(4, 10, 114, first_pass=5)[84:]]


def test_an_endless_epoch():
    loader = make(epoch_length=Passes(math.inf))
    assert flat(batch.tolist() for batch in islice(loader, 30)) == expected(4, 10, 360)


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
@pytest.mark.parametrize(
    "clone", [Loader.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_peeks_and_copies_move_nothing(clone, workers):
    options = {"kind": Stateful, "length": 100, "shuffle_buffer": 9, "shard": Shard(0, 2)}
    loader, batches = make(workers=workers, **options), take(make(**options), [96] * 20)
    take(loader, [96] * 9)
    assert loader.peek().tolist() == batches[9]
    other = clone(loader)
    assert other.state_dict() == loader.state_dict()
    assert take(other, [None] * 11) == take(loader, [None] * 11) == batches[9:]


def test_parts_may_be_objects_that_keep_their_place():
    objects = [Counting(150, lambda n, part=part: n + 1000 * part) for part in range(2)]
    loader = Loader(Stream(objects.__getitem__, parts=2), 100, epoch_length=Steps(9))
    batches = take(loader, [None] * 2)
    other = loader.copy()
    batches += take(other, [None] * 2)
    assert take(loader, [None] * 2) == batches[2:]
    assert flat(batches) == [n % 150 + 1000 * part for n in range(200) for part in range(2)]


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_an_error_names_the_part_and_another_try_goes_on(workers):
    failures = [OSError("gone")]

    def read(part):
        for number in range(30):
            if (part, number) == (1, 20) and failures:
                raise failures.pop()
            yield 100 * part + number

    loop, items = (
        iter(Loader(Stream(read, parts=2), 4, epoch_length=Steps(15), workers=workers)),
        [],
    )
    with pytest.raises(ladle.SampleError, match=r"at item 20 of part 1: .*gone"):
        for batch in loop:
            items += batch.tolist()
    assert items + flat(loop) == [100 * part + n for n in range(30) for part in range(2)]


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_an_empty_part_is_an_error(workers):
    stream = Stream(lambda part: range(part, 9, 3), parts=3, keep=lambda n: n % 3 != 2)
    with pytest.raises(ladle.SampleError, match=r"part 2 of Stream\(<lambda>, parts=3\) has no it"):
        list(Loader(stream, 4, epoch_length=Steps(3), workers=workers))


def test_what_cannot_work_is_refused():
    for length in (Passes(1), Passes(3), Passes(0.5)):
        with pytest.raises(ValueError, match=r"Use epoch_length=Steps\(n\)"):
            make(epoch_length=length)
    with pytest.raises(ValueError, match="cannot have unequal shares"):
        make(shard=Shard(0, 2)).shares = [1, 2]
    with pytest.raises(TypeError, match="a list cannot be called"):
        Stream([1, 2], parts=2)
    with pytest.raises(TypeError, match=r"make_iterator\(part\).* takes \(\)"):
        Stream(lambda: [1, 2], parts=2)
    for parts in (0, 2.5, True, 10**6):
        with pytest.raises((TypeError, ValueError), match="parts"):
            Stream(range, parts=parts)
    with pytest.raises(ladle.SampleError, match="holds no samples"):
        Loader(Stream(lambda part: "file", parts=2), 2, epoch_length=Steps(1)).peek()


def states_after(steps, world=2, **options):
    ranks = ranks_of(world, **options)
    together(ranks, [None] * steps)
    return [loader.state_dict() for loader in ranks]


def test_a_state_that_lacks_a_part_is_refused_and_changes_nothing():
    states, loader = states_after(5), make(shard=Shard(1, 2))
    take(loader, [None] * 2)
    before = loader.state_dict()
    with pytest.raises(StateError, match=r"needs the place in parts 1, 3 .* ladle.merge_states"):
        loader.load_state_dict(states[0])
    for damage in ("{}", "{", 3, '{"pass": [1], "epoch_pass": [0, 0]}'):
        with pytest.raises(StateError, match="damaged"):
            parts = states[1]["stream"]["parts"] | {"3": damage}
            loader.load_state_dict(states[1] | {"stream": {"part_count": 4, "parts": parts}})
    assert loader.state_dict() == before
    assert take(loader, [None]) == [expected(4, 10, 36)[25::2]]


def test_a_part_whose_place_is_lost_is_found_by_reading():
    state, loader, again = states_after(20)[0], make(), make()
    state["stream"]["parts"] |= {"1": None, "3": None}
    loader.load_state_dict(state)
    again.load_state_dict(loader.state_dict())
    assert take(loader, [None]) == take(again, [None]) == [expected(4, 10, 252)[240:]]


def test_the_state_of_another_stream_is_refused():
    state = merge_states(states_after(9, length=40))
    for other in (make(parts=2), Loader(Stream(range(9)), 12, epoch_length=Steps(7))):
        with pytest.raises(StateError, match=r"the order was Parts\(4\)"):
            other.load_state_dict(state)
    with pytest.raises(StateError, match="gives other ids"):
        make(shuffle_buffer=40).load_state_dict(state)
    (shorter := make(length=5)).load_state_dict(state)
    with pytest.raises(StateError, match=r"part 0 .* ended after 5 items"):
        shorter.peek()


def test_the_rank_is_looked_up_for_the_first_state(monkeypatch):
    loader = make()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(loader.state_dict()["stream"]["parts"]) == ["1", "3"]
    take(loader, [None] * 30)
    monkeypatch.delenv("RANK")  # as after the process group has ended
    assert list(loader.state_dict()["stream"]["parts"]) == ["1", "3"]


def test_a_state_may_be_loaded_before_the_rank_is_known(monkeypatch):
    states, merged, own = states_after(5), make(), make()
    merged.load_state_dict(merge_states(states))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    own.load_state_dict(states[0])
    monkeypatch.setenv("RANK", "1")
    assert merged.state_dict() == states[1]
    assert take(merged, [None]) == [expected(4, 10, 72)[61::2]]
    for use in (own.state_dict, own.peek):
        with pytest.raises(StateError, match="needs the place in parts 1, 3"):
            use()


def test_merge_states_refuses_what_does_not_belong_together():
    first, second = states_after(3)
    for states, message in [
        ([first], r"4 parts, and the 1 state\(s\) lack parts 1, 3"),
        ([first, first], "lack parts 1, 3"),
        ([], "no states"),
        ([first, None], "not a Ladle state"),
        ([first, {"version": 2}], "damaged"),
        ([first, states_after(4)[1]], "different steps: 'step' is 3 in state 0 and 4 in state 1"),
        ([first, states_after(3, seed=1)[1]], "different loaders: 'seed'"),
        ([first, states_after(3, parts=2)[1]], "different loaders: 'order'"),
        ([first, states_after(3, size=8)[1]], "different loaders: 'size'"),
    ]:
        with pytest.raises(StateError, match=message):
            merge_states(states)
    with pytest.raises(TypeError, match="Pass a list"):
        merge_states(second)


def test_merge_states_returns_the_state_that_all_ranks_share():
    def states(source):
        ranks = [Loader(source(rank), 50, shard=Shard(rank, 2)) for rank in range(2)]
        together(ranks, [None] * 2)
        return [loader.state_dict() for loader in ranks]

    for source in (lambda rank: np.arange(400), lambda rank: Stream(Counting(400))):
        first, second = states(source)
        assert merge_states([first, through_json(second)]) == first
    with pytest.raises(StateError, match="different loaders: 'stream'"):
        merge_states(states(lambda rank: Stream(range(rank, 800, 2))))


def test_a_profile_and_check_source_take_parts():
    from ladle.testing import check_source

    check_source(lambda: Stream(partial(Stateful, 80, []), parts=3), workers=0)
    with pytest.raises(AssertionError, match="ignores the part"):
        check_source(Stream(lambda part: range(9), parts=3), workers=0)
    loader = make(prepare=abs)
    assert "samples" in str(ladle.profile(loader, seconds=0.3))
    assert take(loader, [None]) == [expected(4, 10, 12)]


def golden_loader(**options):
    """The loader that saved the golden state. Neither it nor the file may ever change."""
    return make(3, 120, Stateful, shuffle_buffer=30, seed=5, epoch_length=Steps(40), **options)


def test_the_golden_state_opens():
    saved = json.loads((GOLDEN / "state-v2-parts.json").read_text())
    loader, ranks = golden_loader(), [golden_loader(shard=Shard(rank, 3)) for rank in range(3)]
    loader.load_state_dict(merge_states(saved["states"]))
    for own, state in zip(ranks, saved["states"], strict=True):
        own.load_state_dict(state)
        assert own.state_dict() == state
    steps = [None] * len(saved["next"])
    assert take(loader, steps) == together(ranks, steps) == saved["next"]
