"""A Mix that holds streams. The laws are in laws/, and edits at random in test_mix_names.py."""

import math
import pickle
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Counting, every_worker, flat
from support.corpora import corpus, mix_of, name_of, of, part_of, saved, take, together
from support.effort import examples

import ladle
from ladle import Echo, Loader, Mix, Passes, Shard, StateError, Steps, Stream, Stripes

ALL = {"news": 2, "web": 1, "chat": 1}


def make(weights=ALL, state=None, items=9, read=None, shuffle_buffer=0, **options):
    mix = mix_of(weights, items=items, read=read, shuffle_buffer=shuffle_buffer)
    loader = Loader(mix, **{"global_batch_size": 16, "epoch_length": Steps(10)} | options)
    loader.mix = mix
    if state is not None:
        loader.load_state_dict(state)
    return loader


def on_ranks(count, *arguments, **options):
    return [make(*arguments, shard=Shard(rank, count), **options) for rank in range(count)]


def whole_passes(name, items, count, part=0):
    """The first items of one part, pass after pass."""
    first = next(iter(Loader(Mix({name: corpus(name)}), 1, epoch_length=Steps(1))))[0]
    length = items + part
    return [first + part * 10**7 + n // length * 10**4 + n % length for n in range(count)]


@every_worker
def test_shares_are_exact_and_new_weights_lose_nothing(workers):
    with make(workers=workers) as loader:
        steps = take(loader, 5)
        loader.mix.weights = {"news": 1, "web": 0, "chat": 3}
        steps += take(loader, 10)
    counts = [Counter(map(name_of, step)) for step in steps]
    assert counts == [{"news": 8, "web": 4, "chat": 4}] * 5 + [{"news": 4, "chat": 12}] * 10
    values = flat(steps)
    assert sorted(of("chat", values)) == whole_passes("chat", 9, 140)
    for part in range(4):
        own = [value for value in of("news", values) if part_of(value) == part]
        assert own == whole_passes("news", 9, 20, part)


def test_a_list_of_streams():
    def build(*names):
        mix = Mix([corpus(name) for name in names], [1, 3, 0][: len(names)])
        return mix, Loader(mix, 4, epoch_length=Passes(math.inf))

    (mix, loader), (_, resumed) = build("chat", "web"), build("chat", "web")
    batch = next(loader.batches())
    sources, own = mix.locate(batch.ids)
    assert sorted(zip(sources, own, strict=True)) == [(0, 0), (1, 0), (1, 1), (1, 2)]
    assert [("chat", "web")[source] for source in sources] == list(map(name_of, batch.data))
    resumed.load_state_dict(saved(loader))
    assert take(resumed, 30) == take(loader, 30)
    assert loader.stats.sources[0].passes == 31 / 9
    with pytest.raises(StateError, match="had 2 sources and now has 3"):
        build("chat", "web", "code")[1].load_state_dict(saved(loader))
    with pytest.raises(StateError, match=r"number 0 was a stream .* is now 37 samples"):
        build("web", "chat")[1].load_state_dict(saved(loader))


@pytest.mark.parametrize("options", [{}, {"order": Stripes()}, {"echo": Echo(2, buffer=200)}])
def test_a_rank_runs_only_its_own_parts(options):
    weights, state = {"news": 2, "wiki": 1, "web": 1}, None
    for _ in range(2):
        reads = [[], []]
        ranks = [
            make(weights, state, read=read, shuffle_buffer=12, shard=Shard(rank, 2), **options)
            for rank, read in enumerate(reads)
        ]
        together(ranks, 12)
        for loader in ranks:
            loader.mix.weights = {"news": 1, "wiki": 5, "web": 1}
        together(ranks, 7)
        for rank, read in enumerate(reads):
            assert set(map(part_of, of("news", read))) == {rank, rank + 2}
            assert set(map(part_of, of("wiki", read))) == {rank, rank + 2, rank + 4}
            assert len(set(read)) == len(read) or state is not None
        state = saved(*ranks)


def test_ranks_that_read_more_than_their_share_are_told():
    with pytest.warns(UserWarning, match=r"3 ranks reads 4 of the parts of sources\['news'\]"):
        make(shard=Shard(0, 3)).peek()
    with pytest.warns(UserWarning, match="deals its turns in 2 stripe"):
        make(shard=Shard(0, 4), order=Stripes(2)).peek()


def test_a_paused_stream_is_not_opened():
    loader = make({"web": 1, "chat": 0}, read=(read := []), workers=ladle.Threads(1))
    take(loader, 3)
    loader.state_dict()
    assert not read
    loader.mix.weights = {"web": 0, "chat": 1}
    assert take(loader, 1) == [whole_passes("chat", 9, 16)]
    loader.close()


def test_a_resume_and_a_return_go_by_the_streams_own_state():
    weights = {"news": 1, "chat": 1}
    first = on_ranks(2, weights, items=5000)
    together(first, 100)
    state = saved(*first)
    # Each rank loads its own state, and keeps its own parts of the stream that has left.
    between = [
        make({"web": 1}, loader.state_dict(), shard=Shard(rank, 2))
        for rank, loader in enumerate(first)
    ]
    together(between, 3)
    for own in (state, saved(*between)):
        values = flat(take(make(weights, own, items=5000, read=(read := [])), 2))
        assert sorted(of("chat", values)) == whole_passes("chat", 5000, 816)[800:]
        assert min(of("news", values)) == whole_passes("news", 5000, 201)[200]
        assert len(read) < 5 * 96 + 100
    with pytest.raises(StateError, match=r"parts 1, 3 of sources\['news'\]"):
        make(weights, first[0].state_dict(), items=5000)
    with pytest.raises(StateError, match=r"'news' has 4 parts.* lack parts 1, 3"):
        saved(first[0])


def test_a_mix_that_gains_a_stream_begins_epochs_of_steps():
    first = make({"web": 1, "code": 1}, epoch_length=Passes(1), shard=Shard(0, 2))
    first.shares = [1, 3]
    take(first, 4)
    loader = make(ALL, saved(first), shard=Shard(0, 2))
    assert (loader.epoch, len(loader), loader.shares) == (1, 10, (8, 8))
    assert len(list(loader)) == 10 and loader.stats.sources["web"].samples == 32 + 40


@pytest.mark.parametrize("echo", [None, Echo(2, buffer=100)])
def test_set_epoch_goes_back_exactly_or_starts_every_source_afresh(echo):
    options = {"shuffle": True, "echo": echo}
    loader, jumper = make(**options), make(**options)
    steps = take(loader, 15)
    loader.set_epoch(1)
    assert take(loader, 5) == steps[10:]
    jumper.set_epoch(1)
    later = take(jumper, 5)
    assert of("web", flat(later)) != of("web", flat(steps[:5]))
    assert min(of("chat", flat(later))) == whole_passes("chat", 9, 10)[9]
    assert take(make(ALL, saved(jumper), **options), 9) == take(jumper, 9)
    loader.mix.weights = {"news": 0, "web": 1, "chat": 0}
    take(loader, 30)
    loader.set_epoch(0)
    assert take(loader, 5) == take(make({"news": 0, "web": 1, "chat": 0}, **options), 5)


@settings(max_examples=examples(6))
@given(
    st.lists(
        st.tuples(st.integers(0, 3), st.sampled_from([1, 2, 2.5]), st.integers(0, 9)), max_size=5
    ),
    st.sampled_from([0, ladle.Threads(2)]),
)
def test_under_echo_new_weights_wait_for_the_buffer(changes, workers):
    options = {"echo": Echo(2, buffer=100), "global_batch_size": 8, "shuffle_buffer": 8}
    whole, values = make({"news": 1, "chat": 1}, **options), []
    state = saved(whole)
    for weight, factor, steps in [*changes, (0, 1, 30)]:
        ranks = on_ranks(2, {"news": 1, "chat": 1}, state, workers=workers, **options)
        for loader in (whole, *ranks):
            loader.mix.weights = {"news": weight, "chat": 2}
            loader.echo_factor = factor
        batches = take(whole, steps)
        assert together(ranks, steps) == list(map(sorted, batches))
        assert all(len(set(batch)) == 8 for batch in batches)
        state = saved(*ranks)
        values += flat(batches)
        for loader in ranks:
            loader.close()
    assert set(map(name_of, batches[-1])) == {"chat"} and max(Counter(values).values()) <= 3
    chat = sorted(set(of("chat", values)))[:-60]
    assert chat == whole_passes("chat", 9, len(chat))
    assert take(make({"chat": 1}, state, **options), 5) == take(whole, 5)


@every_worker
@pytest.mark.parametrize("prepare", [None, dict])
def test_a_stream_beside_files_in_blocks(tmp_path, workers, prepare):
    pq.write_table(pa.table({"v": np.arange(600)}), tmp_path / "t.parquet", row_group_size=20)
    table = ladle.Parquet(tmp_path / "t.parquet", shuffle_window="1kB")
    mix = Mix({"rows": Stream(lambda: ({"v": -n} for n in range(1, 999))), "table": table})
    options = {"order": Stripes(2), "epoch_length": Steps(30), "prepare": prepare}
    with Loader(mix, 40, workers=workers, **options) as loader:
        batches = list(loader.batches())
    values = np.concatenate([batch.data["v"] for batch in batches])
    sources, own = mix.locate(np.concatenate([batch.ids for batch in batches]))
    assert sorted(values) == list(range(-600, 600))
    assert values.tolist() == np.where(sources, own, -1 - own).tolist()


def test_an_object_that_keeps_its_place_serves_copies_and_resumes():
    def build(counting):
        return Loader(Mix({"a": Stream(counting), "b": [-1]}), 20, epoch_length=Steps(50))

    expected = take(build(Counting(150)), 40)
    loader = build(Counting(150))
    take(loader, 12)
    state = saved(loader)
    for twin in (loader.copy(), pickle.loads(pickle.dumps(loader)), loader):
        assert take(twin, 28) == expected[12:]
    loader.load_state_dict(state)
    assert take(loader, 28) == expected[12:]


def test_a_short_stream_goes_through_many_passes_in_bounded_memory():
    loader = Loader(Mix({"short": Stream(Counting(2))}), 100, epoch_length=Steps(15))
    assert flat(take(loader, 29)) == [0, 1] * 1450
    # What a loader knows of its streams goes into its pickle.
    assert len(pickle.dumps(loader._fetcher.stream_state)) < 15_000
    loader.set_epoch(1)
    assert flat(take(loader, 3)) == [0, 1] * 150
    assert loader.stats.sources["short"].passes == 900


@pytest.mark.parametrize("source", [lambda: mix_of(ALL), lambda: corpus("chat", 500)])
def test_set_epoch_after_a_break_and_a_peek(source):
    def rest(peeks):
        loader = Loader(source(), 16, epoch_length=Steps(10), on_break="restart")
        take(loader, 3)
        if peeks:
            loader.peek()
        loader.set_epoch(1)
        return take(loader, 3)

    assert rest(peeks=True) == rest(peeks=False)


def test_unequal_shares_need_streams_without_parts():
    ranks = on_ranks(2, {"chat": 1, "web": 1})
    for loader in ranks:
        loader.shares = [1, 3]
    assert together(ranks, 9) == list(map(sorted, take(make({"chat": 1, "web": 1}), 9)))
    with pytest.raises(ValueError, match="in parts"):
        make(shard=Shard(0, 2)).shares = [1, 3]


def test_an_error_names_the_stream_and_another_try_loses_nothing():
    faults = [OSError("gone")]

    def items():
        for number in range(100):
            if number == 30 and faults:
                raise faults.pop()
            yield number

    mix = Mix({"rows": [-1], "flaky": Stream(items)})
    loader, values = Loader(mix, 8, epoch_length=Steps(20)), []
    with pytest.raises(ladle.SampleError, match=r"item 30 of sources\['flaky'\].*gone") as caught:
        values.extend(value for batch in loader for value in batch)
    assert [int(part[0]) for part in mix.locate([caught.value.id])] == [1, 30]
    values += flat(loader)
    assert [value for value in values if value >= 0] == list(range(80))
    with pytest.raises(ladle.SampleError, match=r"sources\['none'\].* has no items"):
        Loader(Mix({"none": Stream(list)}), 1, epoch_length=Steps(1)).peek()


def test_another_stream_under_one_name_is_refused_or_warned_of():
    def load(stream):
        loader = Loader(Mix({"news": stream}), global_batch_size=16, epoch_length=Steps(10))
        loader.load_state_dict(saved(first))
        return loader

    take(first := make({"news": 1}), 1)
    with pytest.raises(StateError, match=r"'news' was a stream in 4 parts .* in 6 parts"):
        load(corpus("wiki"))
    with pytest.raises(StateError, match="'news' gives other ids"):
        load(corpus("news", shuffle_buffer=99))
    with pytest.warns(UserWarning, match=r"sources\['news'\].* begins with another item"):
        load(Stream(lambda part: range(99), parts=4)).peek()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(epoch_length=Passes(1)), r"Use epoch_length=Steps\(n\)"),
        (lambda: mix_of(ALL, length=100), "Leave length out"),
        (lambda: len(mix_of(ALL)), "has no length"),
        (lambda: make(cache=ladle.Cache("1MB")), "cache"),
        (lambda: make(on_error="replace"), "on_error='skip'"),
        (lambda: make(draws=ladle.Draws(1)), "a source of its own"),
        (lambda: make(order=ladle.Shuffle()), "has its own order"),
        (lambda: mix_of(ALL).locate([-1]), "run from 0"),
        (
            lambda: make({"web": 1}, saved(make(echo=Echo(2))), echo=Echo(2), global_batch_size=4),
            "gain its first stream or lose its last",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises((IndexError, TypeError, ValueError, StateError), match=message):
        build()


def test_a_profile_and_check_source_take_a_mix_with_streams():
    from ladle.testing import check_source

    check_source(lambda: mix_of(ALL, items=80), workers=0)
    with pytest.raises(AssertionError, match="ignores the part"):
        check_source(Mix({"a": Stream(lambda part: range(9), parts=3)}), workers=0)
    loader = make(prepare=abs, order=Stripes(4))
    assert "samples" in str(ladle.profile(loader, seconds=0.3))
    assert take(loader, 2) == take(make(order=Stripes(4)), 2)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_edited_mix_loads_from_the_frameworks_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    take(first := make(), 13)
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    for weights in (ALL, {"news": 1, "code": 1}, {"wiki": 1, "news": 1}, {"web": 1}):
        planner = dcp.DefaultLoadPlanner(
            allow_partial_load="news" not in weights or "wiki" in weights
        )
        dcp.load({"loader": (loader := make(weights))}, checkpoint_id=tmp_path, planner=planner)
        plain = make(weights, saved(first))
        assert take(loader, 5) == take(plain, 5)
        assert take(make(ALL, saved(loader)), 5) == take(make(ALL, saved(plain)), 5)
