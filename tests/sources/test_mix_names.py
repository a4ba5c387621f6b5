"""A Mix with names, whose sources can be added, removed and reordered at a resume."""

import copy
import json
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat
from support.corpora import NAMES, SIZES, corpus, mix_of, name_of, of, saved, take, together
from support.effort import examples

import ladle
from ladle import Echo, Loader, Mix, Passes, Ramp, Shard, StateError, Steps, Stripes

pytestmark = pytest.mark.filterwarnings("ignore:Each of the .* ranks reads")

ORDERS = [{"shuffle": True}, {"order": Stripes(4)}, {}, {"order": Stripes(3, reshuffle="within")}]


def make(weights, state=None, size=6, length=None, **options):
    loader = Loader(mix_of(weights, length), size, **{"on_break": "continue"} | options)
    if state is not None:
        loader.load_state_dict(state)
    return loader


def test_weights_are_read_and_set_by_name():
    mix = mix_of({"web": 3, "code": 1})
    loader = Loader(mix, 8)
    assert mix.weights == {"web": 0.75, "code": 0.25} == json.loads(json.dumps(mix.weights))
    mix.weights = {"code": np.float32(7), "web": 1}
    batch = next(loader.batches())
    sources, own = mix.locate(batch.ids)
    assert [list(mix.weights)[source] for source in sources] == list(map(name_of, batch.data))
    assert own[sources == 1].tolist() == list(range(7))
    mix.weights |= {"code": 0}
    assert copy.deepcopy(mix.weights) == {"web": 1, "code": 0}
    with pytest.raises(TypeError, match="all at once"):
        mix.weights["code"] = 1
    assert repr(mix).endswith("{'web': 1, 'code': 0})")
    assert Mix({"a": range(2), "b": range(9)}).weights == {"a": 0.5, "b": 0.5}


@pytest.mark.parametrize(
    ("sources", "weights", "message"),
    [
        ({}, None, "a dict of them by name"),
        ({0: range(3)}, None, "name is 0"),
        ({"a": []}, None, r"sources\['a'\] is empty"),
        ({"a": "text"}, None, r"sources\['a'\] is the str"),
        ({"a": range(3), "b": range(3)}, {"a": 1}, r"lacks \['b'\]"),
        ({"a": range(3)}, {"A": 1}, r"unknown name\(s\) \['A'\] and lacks \['a'\]"),
        ({"a": range(3)}, [1], "the sources have names"),
        ([range(3)], {0: 1}, "the sources have no names"),
        ({"a": range(3)}, {"a": 0}, "All the weights are 0"),
        *[
            ({"a": range(3)}, {"a": bad}, r"weights\['a'\] is")
            for bad in (-1, np.nan, np.inf, "1", None, [1], 1j)
        ],
    ],
)
def test_refusals(sources, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Mix(sources, weights)


def test_a_sources_ids_follow_the_seed_and_its_name():
    def ids(name, seed=0, **others):
        mix = Mix(others | {name: np.arange(100)})
        values = Loader(mix, 400, shuffle=True, seed=seed, epoch_length=Steps(1)).peek()
        return values[values >= 0][:100].tolist()

    assert ids("web") == ids("web", a=[-1], z=[-1] * 9)
    assert ids("code") != ids("web") != ids("web", seed=1)


@st.composite
def legs(draw, names):
    """The mix of one leg of a run, the ranks that it runs on, and its steps."""
    chosen = draw(st.lists(st.sampled_from(names), min_size=1, max_size=4, unique=True))
    weights = [draw(st.integers(1, 5)), *(draw(st.integers(0, 5)) for _ in chosen[1:])]
    steps = draw(st.integers(0, 7))
    return dict(zip(chosen, weights, strict=True)), draw(st.integers(1, 4)), steps


@settings(max_examples=examples(40))
@given(st.data(), st.booleans(), st.sampled_from(ORDERS), st.integers(4, 13), st.integers(0, 99))
def test_sources_go_on_where_they_were_however_the_mix_is_edited(data, streams, order, size, seed):
    """Each stripe takes the next sample that a source would give it in a mix of its own."""
    epochs = [Steps(3)] if streams else [Passes(1), Steps(3), Passes(0.5), Passes(2)]
    options = order | {"seed": seed, "epoch_length": data.draw(st.sampled_from(epochs))}

    def build(weights, state, rank=0, ranks=1):
        mix = mix_of(weights, shuffle_buffer=seed % 2 * 12)
        shard = Shard(rank, ranks)
        loader = Loader(mix, global_batch_size=size, shard=shard, on_break="continue", **options)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    def alone(name):
        mix = mix_of({name: 1}, shuffle_buffer=seed % 2 * 12)
        return Loader(mix, 700, **options | {"epoch_length": Steps(1)}).peek().tolist()

    expected, used, turn, single, merged = {}, defaultdict(set), 0, None, None
    run = data.draw(st.lists(legs(NAMES if streams else [*SIZES]), min_size=2, max_size=5))
    for weights, ranks, steps in run:
        one = build(weights, single)
        many = [build(dict(reversed(weights.items())), merged, n, ranks) for n in range(ranks)]
        batches = take(one, steps)
        assert together(many, steps) == list(map(sorted, batches))
        single, merged = saved(one), saved(*many)
        assert single["order"] == merged["order"]
        stripes = single["order"]["layout"]["stages"][-1][3] or 1
        for value in flat(batches):
            name = name_of(value)
            expected[name] = expected.get(name) or alone(name)
            position = min(set(range(turn % stripes, 700, stripes)) - used[name])
            assert name in weights and value == expected[name][position]
            used[name].add(position)
            turn += 1
        counts = {name: source.samples for name, source in one.stats.sources.items()}
        assert counts == {name: len(used[name]) for name in weights}


@pytest.mark.parametrize("options", [*ORDERS[:2], {"echo": Echo(2, buffer=24)}])
def test_reordering_changes_no_batch(options):
    weights = {"web": 3, "code": 1, "books": 2}
    first = make(weights, **options)
    take(first, 5)
    second = make(dict(reversed(weights.items())), saved(first), **options)
    assert take(second, 40) == take(first, 40)


def test_the_saved_weights_hold_unless_the_sources_have_changed():
    first = make({"web": 1, "code": 1})
    take(first, 3)
    for weights, then in [
        ({"code": 1, "web": 5}, {"code": 3, "web": 3}),
        ({"code": 1, "web": 3, "math": 2}, {"code": 1, "web": 3, "math": 2}),
        ({"code": 1}, {"code": 6}),
    ]:
        loader = Loader(mix := mix_of(weights), 6)
        loader.load_state_dict(saved(first))
        assert Counter(map(name_of, loader.peek())) == then
        assert mix.weights == {name: count / 6 for name, count in then.items()}


def test_the_pass_in_progress_keeps_its_length():
    first = make({"web": 1, "code": 1})
    take(first, 3)
    for weights, length, later in [
        ({"web": 1, "code": 1, "books": 1}, None, 71),
        ({"code": 1}, None, 11),
        ({"web": 1, "code": 1}, 30, 30),
    ]:
        loader = make(weights, saved(first), length=length)
        again = make(weights, saved(loader), length=length)
        assert (loader.epoch, len(loader)) == (0, 8)
        assert loader.total_steps(1001) == 8 + 1000 * -(-later // 6)
        assert [len(flat(loader)) for _ in range(3)] == [48 - 18, later, later]
        assert [len(flat(again)) for _ in range(3)] == [48 - 18, later, later]
    take(first, 5)
    loader = make({"code": 1}, saved(first))
    assert (loader.epoch, len(flat(loader))) == (1, 11)


def test_set_epoch_back_starts_the_present_mix_afresh():
    first = make({"web": 1, "code": 1}, shuffle=True)
    take(first, 11)
    loader = make({"web": 1, "math": 1}, saved(first), shuffle=True)
    loader.set_epoch(0)
    assert take(loader, 20) == take(make({"web": 1, "math": 1}, shuffle=True), 20)


def test_a_state_from_before_the_ranks_were_known_can_be_edited():
    state = make({"web": 1, "code": 1}, order=Stripes()).state_dict()
    options = {"order": Stripes(), "shard": Shard(1, 2)}
    weights = {"web": 1, "math": 2}
    assert take(make(weights, state, **options), 9) == take(make(weights, **options), 9)


def test_other_contents_under_one_name_are_refused():
    first = make({"web": 1, "code": 1})
    take(first, 3)
    without = saved(make({"code": 1}, saved(first)))
    for state in (saved(first), without):
        for web, message in [
            (corpus("web")[::-1], "'web' has the same length, but other contents"),
            (corpus("web")[1:], "'web' was 37 samples .* and is now 36 samples"),
        ]:
            loader = Loader(
                mix := Mix({"code": corpus("code"), "web": web}, {"code": 1, "web": 3}), 6
            )
            before = loader.state_dict()
            with pytest.raises(StateError, match=message):
                loader.load_state_dict(state)
            assert (loader.state_dict(), mix.weights["web"]) == (before, 0.75)
    without["data"]["fingerprint"] = None
    Loader(Mix({"web": corpus("web")[::-1]}), 6).load_state_dict(without)


def test_other_loaders_and_damaged_states_are_refused():
    first = make({"web": 1, "code": 1})
    take(first, 3)
    state = saved(first)
    for loader, message in [
        (Loader(Mix([corpus("web"), corpus("code")]), 6), "was Named Mixture and is now Mixture"),
        (make({"web": 1}, order=Stripes(2)), "is now Named Mixture in Stripes"),
        (make({"web": 1}, shuffle=True), "gives other ids"),
        (make({"web": 1}, epoch_length=Steps(2)), "epoch_length was"),
    ]:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)
    layout = state["order"]["layout"]
    for damage in [
        {"sources": layout["sources"][::-1]},
        {"sources": layout["sources"][1:]},
        {"stages": [[4, [1, 1], [1, 1], 0]]},
        {"passes": [[0, 0, 0]]},
        {"lap": None},
    ]:
        with pytest.raises(StateError, match="damaged"):
            make({"web": 1}, state | {"order": state["order"] | {"layout": layout | damage}})


def test_under_echo_an_added_source_waits_and_a_removed_one_must_have_been_used():
    options = {"echo": Echo(2, buffer=16), "shuffle": True, "size": 4}
    first = make({"web": 1, "books": 1}, **options)
    begun = flat(take(first, 7))
    state, weights = saved(first), {"math": 1, "web": 1, "books": 0}
    with pytest.raises(StateError, match=r"'books' has left the Mix.* set its weight to 0"):
        make({"web": 1}, state, **options)
    second = make(weights, state, **options)
    rest = flat(take(second, 23))
    assert rest == flat(take(first, 23)) and second.epoch == 1
    later = flat(take(second, 3))
    third = make({"math": 1, "web": 1}, saved(second), **options)
    last = take(third, 30)
    assert last == take(second, 30) and third.epoch == 2
    uses = Counter(of("web", begun + rest + later + flat(last)))
    assert len(uses) == 37 and set(uses.values()) == {2, 4}


def test_corpora_in_files_under_stripes_and_a_ramp(tmp_path):
    """Through an edit and other ranks, no row is lost, and no two ranks share a block."""
    for number, name in enumerate(["code", "web", "math"]):
        table = pa.table({"v": 10_000 * number + np.arange(1600)})
        pq.write_table(table, tmp_path / f"{name}.parquet", row_group_size=25)

    def ranks(count, weights, state=None, **options):
        for rank in range(count):
            mix = Mix(
                {n: ladle.open(tmp_path / f"{n}.parquet", **options) for n in weights}, weights
            )
            size, shard = Ramp(8, 64, samples=1000, multiple_of=8), Shard(rank, count)
            loader = Loader(mix, global_batch_size=size, order=Stripes(8), shard=shard, workers=0)
            if state is not None:
                loader.load_state_dict(state)
            yield loader

    def rows(loader, steps):
        return [v for _, batch in zip(range(steps), loader, strict=False) for v in batch["v"]]

    before = list(ranks(4, {"code": 0.25, "web": 0.75}))
    begun = [rows(loader, 30) for loader in before]
    state = saved(*before)
    rest = [rows(loader, 99) for loader in ranks(2, {"math": 1, "code": 3}, state)]
    # Each new rank goes on with the stripes of two old ones, through its half of the first pass.
    halves = [[v for v in flat(begun[n::2]) + rest[n] if v < 10_000][:796] for n in range(2)]
    assert [len(set(half)) for half in halves] == [796, 796]
    assert not {v // 25 for v in halves[0]} & {v // 25 for v in halves[1]}
    assert {v for v in flat(begun + rest) if v < 10_000} == set(range(1600))
    with pytest.raises(StateError, match="'code' gives other ids"):
        next(ranks(1, {"code": 1}, state, shuffle_window="1kB"))


def test_stats_show_each_sources_share_and_passes():
    mix = mix_of({"web": 3, "code": 1})
    loader = Loader(mix, global_batch_size=8, shard=Shard(1, 2), epoch_length=Steps(11))
    assert [source.share for source in loader.stats.sources.values()] == [0, 0]
    list(loader)
    mix.weights = {"web": 0, "code": 1}
    list(loader)
    web, code = loader.stats.sources["web"], loader.stats.sources["code"]
    assert (web.weight, web.share, web.samples, web.passes) == (0, 0.375, 66, 66 / 37)
    assert (code.weight, code.share, code.samples, code.passes) == (1, 0.625, 110, 10)
    listed = Loader(Mix([range(4), range(8)]), 4)
    list(listed)
    assert {key: one.passes for key, one in listed.stats.sources.items()} == {0: 1.5, 1: 0.75}
    assert Loader(range(4), 2).stats.sources == {}


def test_the_report_shows_the_sources_as_text(tmp_path):
    name = "<script>alert(1)</script>"
    mix = Mix({name: range(6), "chat": corpus("chat", 500)}, {name: 3, "chat": 1})
    loader = Loader(mix, 4, epoch_length=Steps(5))
    report = ladle.Report(loader)
    for _ in loader:
        report.record()
    report.save(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert "<script" not in page
    assert "&lt;/script&gt;</bdi></th><td>75%</td><td>75%</td><td>15</td><td>2.5</td>" in page
    assert "chat</bdi></th><td>25%</td><td>25%</td><td>5</td><td>unknown</td>" in page
