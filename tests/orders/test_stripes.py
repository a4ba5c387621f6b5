import json
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support import GOLDEN, flat
from support.effort import examples
from support.prefetch import Decodes, patiently

import ladle
import ladle.testing
from ladle.sources.block_layout import blocks_of
from ladle.sources.reader import Reader
from ladle.sources.traits import Traits

SAVED = GOLDEN / "stripes.json"
OPTIONS = [{}, {"shuffle": False}, {"reshuffle": False}, {"reshuffle": "within"}]
costly = pytest.mark.filterwarnings("ignore:.* times its share")


class Blocked(Reader):
    """Holds its own ids, and says that they lie in blocks. One of 0 bytes is loose."""

    def __init__(self, lengths, window, nbytes=None):
        blocks = blocks_of(lengths, lengths if nbytes is None else nbytes, f"{window}B")
        self.traits = Traits((np.dtype(np.int64), ()), blocks=blocks)

    def __len__(self):
        return int(self.traits.blocks.starts[-1])

    def read(self, index):
        return index

    def gatherer(self):
        return np.array

    def cache_identity(self):
        return []

    def probe(self, index):
        return b""


def loader_of(source, order, rank=0, ranks=1, size=24, **options):
    shard = ladle.Shard(rank, ranks)
    return ladle.Loader(source, global_batch_size=size, order=order, shard=shard, **options)


def epoch(loader, steps=None):
    return [batch.ids[batch.mask].tolist() for batch in islice(loader.batches(), steps)]


def together(steps_by_rank):
    return [sorted(flat(step)) for step in zip(*steps_by_rank, strict=True)]


@seed(1)
@settings(max_examples=examples(150))
@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from([0, 1, 9, 50])), max_size=40),
    st.integers(1, 300),
    st.integers(1, 70),
    st.sampled_from(OPTIONS),
    st.integers(0, 2**64 - 1),
)
def test_a_pass_holds_each_sample_once_on_any_blocks(sizes, window, count, options, key):
    lengths, nbytes = zip((3, 5), *sizes, strict=True)
    source = Blocked(lengths, window, nbytes)
    loader = loader_of(source, ladle.Stripes(count, **options), size=97, seed=key)
    for _ in range(2):
        assert sorted(flat(epoch(loader))) == list(range(len(source)))


@costly
@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8])
def test_global_batches_do_not_depend_on_the_ranks(ranks):
    source, order = Blocked([50] * 64, 1600), ladle.Stripes(8)
    by_rank = [epoch(loader_of(source, order, rank, ranks)) for rank in range(ranks)]
    assert together(by_rank) == together([epoch(loader_of(source, order))])
    if 8 % ranks == 0:
        blocks = [{index // 50 for index in flat(steps)} for steps in by_rank]
        assert list(map(len, blocks)) == [64 // ranks] * ranks


def test_position_p_reads_stripe_p_modulo_count():
    ids = flat(epoch(loader_of(Blocked([7] * 10, 20), ladle.Stripes(4, shuffle=False))))
    stripes = [ids[stripe::4] for stripe in range(4)]
    assert flat(stripes) == list(range(70))
    assert list(map(len, stripes)) == [18, 18, 17, 17]


@pytest.mark.parametrize(("count", "mixed"), [(1, 64), (4, 16), (16, 4), (32, 4)])
def test_the_window_is_divided_among_the_stripes(count, mixed):
    loader = loader_of(Blocked([100] * 256, 6400), ladle.Stripes(count), 0, count, size=128)
    ids = np.array(flat(epoch(loader)))
    for window in ids.reshape(-1, 100 * mixed):
        assert len(set(window // 100)) == mixed
        assert np.mean(np.abs(np.diff(window)) == 1) < 0.05


@pytest.mark.parametrize("source", [Blocked([50] * 64, 1600), np.arange(3200)])
def test_what_each_reshuffle_keeps(source):
    def passes(reshuffle):
        loader = loader_of(source, ladle.Stripes(4, reshuffle=reshuffle), 1, 4)
        return flat(epoch(loader)), flat(epoch(loader))

    first, second = passes(True)
    assert len(set(first) & set(second)) < len(first) / 2
    first, second = passes("within")
    assert first != second
    assert sorted(first) == sorted(second) != list(range(800, 1600))
    first, second = passes(False)
    assert first == second


def test_loose_samples_are_spread_over_every_stripe():
    source = ladle.Concat([Blocked([50] * 64, 800), np.arange(3200)])
    ids = np.array(flat(epoch(loader_of(source, ladle.Stripes(4)))))
    assert np.abs((ids >= 3200).reshape(4, -1, 4).mean(axis=1) - 0.5).max() < 0.1


@costly
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("echo", [None, ladle.Echo(2, buffer=200)])
def test_the_count_is_that_of_the_first_ranks_and_a_state_keeps_it(mixed, echo):
    def build(count, rank, ranks):
        source = Blocked([50] * 24, 400)
        source = ladle.Mix([source, Blocked([30] * 9, 90)], [2, 1]) if mixed else source
        return loader_of(source, ladle.Stripes(count), rank, ranks, echo=echo)

    whole = together([epoch(build(4, 0, 1))])
    first = [build(None, rank, 4) for rank in range(4)]
    assert together(epoch(loader, 7) for loader in first) == whole[:7]
    state = json.loads(json.dumps(first[0].state_dict()))
    for count, ranks in ((None, 3), (4, 2)):
        later = [build(count, rank, ranks) for rank in range(ranks)]
        for loader in later:
            loader.load_state_dict(state)
        assert "Stripes(4)" in repr(later[0])
        assert together(map(epoch, later)) == whole[7:]
    with pytest.raises(
        ladle.StateError, match=r"saved with 4 stripes.*Stripes\(4\) or Stripes\(\)"
    ):
        build(8, 0, 4).load_state_dict(state)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_state_from_before_the_first_use_leaves_the_count_open(mixed, monkeypatch):
    source = Blocked([50] * 24, 400)
    source = ladle.Mix([source, np.arange(100)], [2, 1]) if mixed else source
    loader = ladle.Loader(source, global_batch_size=24, order=ladle.Stripes())
    state = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    pinned = loader_of(source, ladle.Stripes(), 1, 3)
    for own in (loader, pinned):
        own.load_state_dict(state)
        assert epoch(own) == epoch(loader_of(source, ladle.Stripes(3), 1, 3))
        assert own.state_dict()["order"]["layout"].keys() == state["order"]["layout"].keys()


def test_a_state_refuses_other_blocks_and_options():
    state = loader_of(Blocked([50] * 24, 400), ladle.Stripes(4)).state_dict()
    for source, order in [
        (Blocked([50] * 24, 800), ladle.Stripes(4)),
        (Blocked([25] * 48, 400), ladle.Stripes(4)),
        (Blocked([50] * 24, 400), ladle.Stripes(4, reshuffle="within")),
        (Blocked([50] * 24, 400), ladle.Stripes(4, shuffle=False)),
    ]:
        with pytest.raises(ladle.StateError, match="other ids"):
            loader_of(source, order).load_state_dict(state)


@seed(2)
@settings(max_examples=examples(60))
@given(
    st.lists(
        st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), min_size=1, max_size=4
    ),
    st.sampled_from([1, 3, 8]),
    st.sampled_from(OPTIONS),
    st.integers(1, 40),
)
def test_a_mix_keeps_its_shares_and_each_source_its_passes(weights, count, options, size):
    sources = [Blocked([10] * 9 + [3], 30), np.arange(5), Blocked([8] * 6, 100)]
    mix = ladle.Mix(sources, weights[0])
    order = ladle.Stripes(count, **options)
    loader, ids = loader_of(mix, order, size=size, epoch_length=ladle.Steps(9)), []
    for own in weights:
        mix.weights = own
        stage = flat(epoch(loader))
        found = np.bincount(mix.locate(stage)[0], minlength=3)
        # The turns are halved twice for three sources, and each time may be off by under `count`.
        assert np.abs(found - len(stage) * np.divide(own, sum(own))).max() < 2 * count
        assert not found[np.equal(own, 0)].any()
        ids += stage
    owners, own_ids = mix.locate(ids)
    for number, source in enumerate(sources):
        uses = np.bincount(own_ids[owners == number], minlength=len(source))
        # The stripes are at most a few turns apart, so they end a pass at nearly the same time.
        assert np.ptp(uses) <= 1 + -(-2 * count * len(weights) // len(source))


def test_a_mix_of_two_has_exact_shares_in_each_batch_and_on_each_rank():
    mix = ladle.Mix([Blocked([50] * 48, 400), Blocked([25] * 32, 200)], [3, 1])
    by_rank = [epoch(loader_of(mix, ladle.Stripes(8), rank, 4, size=8)) for rank in range(4)]
    assert {sum(index >= 2400 for index in step) for step in together(by_rank)} == {2}
    assert sorted(flat(map(flat, by_rank))) == list(range(3200))
    for steps in by_rank:
        blocks = {index // 50 if index < 2400 else index // 25 for index in flat(steps)}
        assert len(blocks) == (48 + 32) // 4


def test_in_a_mix_a_stripe_stays_on_its_rank_through_the_passes():
    mix = ladle.Mix([Blocked([50] * 31 + [51], 400), np.arange(3)], [5, 1])
    order = ladle.Stripes(4, reshuffle="within")
    loader = loader_of(mix, order, 2, 4, epoch_length=ladle.Steps(400))
    assert len({index // 50 for index in flat(epoch(loader)) if index < 1601}) <= 8 + 2


@seed(3)
@settings(max_examples=examples(12))
@given(st.integers(1500, 1600), st.sampled_from([2, 3, 2.5, 1.01]), st.sampled_from(OPTIONS))
def test_echo_keeps_loads_on_their_ranks(samples, factor, options):
    source, order = Blocked([25] * 59 + [samples - 25 * 59], 800), ladle.Stripes(8, **options)
    echo = ladle.Echo(factor, buffer=400)
    echoed = [loader_of(source, order, rank, 4, echo=echo) for rank in range(4)]
    plain = [loader_of(source, order, rank, 4) for rank in range(4)]
    for _ in range(2):
        by_rank = list(map(epoch, echoed))
        assert all(len(set(step)) == len(step) for step in together(by_rank))
        uses = Counter(flat(map(flat, by_rank)))
        assert sorted(uses) == list(range(samples))
        assert int(factor) <= min(uses.values()) <= max(uses.values()) < factor + 1
        own = [set(flat(epoch(loader))) for loader in plain]
        strays = {
            index
            for ids, steps in zip(own, by_rank, strict=True)
            for index in set(flat(steps)) - ids
        }
        assert len(strays) <= samples % 8


def caught_by(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        epoch(loader, 3)
        epoch(loader, 3)
    return [str(own.message) for own in caught]


def test_ranks_that_read_more_than_their_share_are_told_once():
    source = Blocked([50] * 64, 400)
    (message,) = caught_by(loader_of(source, ladle.Stripes(8), 0, 6))
    assert "3 times its share" in message
    assert "6 ranks do not divide 8 stripes" in message
    for shuffled in (source, ladle.Mix([source, np.arange(9)])):
        (message,) = caught_by(loader_of(shuffled, None, 0, 8, shuffle=True))
        assert "8 times its share" in message
        assert "Stripes" in message
    unequal = loader_of(source, ladle.Stripes(), 0, 2)
    unequal.shares = [2, 1]
    (message,) = caught_by(unequal)
    assert "unequal shares" in message


def test_nothing_is_said_where_nothing_is_wasted():
    source = Blocked([50] * 64, 400)
    assert not caught_by(loader_of(source, ladle.Stripes(8), 0, 4))
    assert not caught_by(loader_of(source, None, shuffle=True))
    assert not caught_by(loader_of(Blocked([50] * 64, 9999), None, 0, 8, shuffle=True))
    assert not caught_by(loader_of(np.arange(999), ladle.Stripes(8), 0, 3))
    assert not caught_by(loader_of(np.arange(999), None, 0, 8, shuffle=True))


def test_a_rank_with_many_large_stripes_is_told_of_the_memory():
    source = Blocked([10] * 1024, 2**28, [2**23] * 1024)
    (message,) = caught_by(loader_of(source, ladle.Stripes(256)))
    assert "16.0 GiB" in message


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("stripes") / "rows.parquet"
    pq.write_table(pa.table({"id": np.arange(25_600)}), path, row_group_size=100)
    return lambda: ladle.Parquet(path, shuffle_window=64 * 800)


@pytest.mark.parametrize(("count", "ranks"), [(8, 8), (32, 1), (32, 4)])
def test_a_rank_prefetches_its_blocks_and_decodes_each_once(table, count, ranks):
    decodes = Decodes(source := table())
    list(patiently(loader_of(source, ladle.Stripes(count), 0, ranks, size=64)))
    assert list(decodes.counts.values()) == [1] * (256 // ranks)
    assert decodes.waited_for <= max(64, 4 * count) // ranks


def test_a_resume_decodes_only_the_blocks_that_are_left(table):
    first = loader_of(table(), ladle.Stripes(8), 3, 8, size=64)
    epoch(first, 310)
    decodes = Decodes(source := table())
    resumed = loader_of(source, ladle.Stripes(8), 1, 2, size=64)
    resumed.load_state_dict(first.state_dict())
    assert {index // 100 for index in flat(epoch(resumed))} == set(decodes.counts)
    assert decodes.counts.total() == 4 * 8


@pytest.mark.parametrize("options", [{"shuffle": True}, {"order": ladle.Stripes(2)}])
def test_splits_of_one_reader_each_get_a_window_in_a_mix(table, options):
    decodes = Decodes(source := table())
    list(patiently(ladle.Loader(ladle.Mix(ladle.split(source, [0.5, 0.5])), 64, **options)))
    assert decodes.counts.total() <= 2.1 * 256


def test_arguments_are_checked():
    for count, error in [(0, ValueError), (2.0, TypeError), (True, TypeError), (2**21, ValueError)]:
        with pytest.raises(error, match="count"):
            ladle.Stripes(count)
    with pytest.raises(ValueError, match="'within'"):
        ladle.Stripes(reshuffle="blocks")
    with pytest.raises(ValueError, match="Keep one"):
        ladle.Loader(range(9), 2, shuffle=True, order=ladle.Stripes())
    order = ladle.Stripes(8, shuffle=False, reshuffle="within")
    assert repr(order) == "Stripes(8, shuffle=False, reshuffle='within')"


@pytest.mark.parametrize("options", OPTIONS)
def test_it_passes_the_check_of_orders(options):
    ladle.testing.check_order(ladle.Stripes(6, **options), 100)


def pinned_loaders():
    blocked = Blocked([5, 9, 0, 7] * 12, 100)
    joined = ladle.Concat([blocked, np.arange(40), Blocked([6000], 100)])
    for number, options in enumerate(OPTIONS):
        for name, source in {"blocks": blocked, "array": np.arange(50), "joined": joined}.items():
            yield f"{name} {number}", loader_of(source, ladle.Stripes(6, **options), seed=7)
    yield "echo", loader_of(blocked, ladle.Stripes(6), echo=ladle.Echo(2.5, buffer=96))
    yield "mix", loader_of(ladle.Mix([blocked, np.arange(7), joined], [5, 1, 3]), ladle.Stripes(6))


def ends_of_pass(loader):
    steps = epoch(loader)
    return steps[0] + steps[-1]


def test_ids_and_states_are_stable():
    saved = json.loads(SAVED.read_text())
    for name, loader in pinned_loaders():
        fresh = loader.copy()
        assert ends_of_pass(loader) == saved[name]["ids"]
        fresh.load_state_dict(saved[name]["state"])
        assert epoch(fresh, 1) == saved[name]["next"]


@pytest.mark.parametrize("in_mix", [False, True])
def test_a_subset_of_unsorted_ids_is_dealt_in_its_blocks(tmp_path, in_mix):
    pq.write_table(pa.table({"id": range(160)}), tmp_path / "t.parquet", row_group_size=10)
    mixed = np.random.default_rng(0).permutation(160)
    part = ladle.subset(ladle.Parquet(tmp_path / "t.parquet"), mixed)
    source, seen = ladle.Mix([part]) if in_mix else part, []
    for rank in range(4):
        loader = ladle.Loader(source, 40, order=ladle.Stripes(4), shard=ladle.Shard(rank, 4))
        (batch,) = loader.batches()
        assert batch.data["id"].tolist() == mixed[batch.ids].tolist()
        assert len(set(batch.data["id"] // 10)) == 4
        seen += batch.ids.tolist()
    assert sorted(seen) == list(range(160))
