"""Sources that are decoded a block at a time."""

import json
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GOLDEN
from support.effort import examples

import ladle
from ladle.orders.blocks import BlockShuffle, Stretches
from ladle.orders.protocol import PassInfo
from ladle.sources.block_layout import blocks_of
from ladle.sources.blocks.record_cache import RecordCache
from ladle.sources.reader import Reader
from ladle.sources.traits import Traits

SAVED = GOLDEN / "block-orders.json"


class Counted(Reader):
    """Holds its own ids, at one byte each, and counts how often each block is decoded."""

    def __init__(self, lengths, window, bad=(), threads=0):
        self.blocks = blocks_of(lengths, lengths, window)
        self.cache = RecordCache(self.blocks, 1)
        self.traits = Traits((np.dtype(np.int64), ()), threads=threads, blocks=self.blocks)
        self.decodes, self.bad = Counter(), bad
        self.alive = weakref.WeakValueDictionary()

    def __len__(self):
        return int(self.blocks.starts[-1])

    def decode(self, number):
        self.decodes[number] += 1
        if number in self.bad:
            raise ladle.FormatError("Damaged.", "file", number)
        block = self.alive[number] = np.arange(*self.blocks.starts[number : number + 2])
        return block

    def read(self, index):
        return self.gatherer()(np.array([index]))[0]

    def gatherer(self):
        def gather(ids):
            out = np.empty(len(ids), np.int64)
            for block, rows, own in self.cache.divide(ids, self.decode):
                out[rows] = block[own]
            return out

        return gather

    def cache_identity(self):
        return []

    def probe(self, index):
        return b""


def one_pass(source, **options):
    with ladle.Loader(source, 50, **options) as loader:
        return np.concatenate([batch.ids for batch in loader.batches()])


@settings(deadline=None, max_examples=examples(60))
@given(st.lists(st.integers(0, 70), min_size=1, max_size=9))
def test_a_place_moves_with_its_run(lengths):
    runs, shifts = Stretches(np.array(lengths)), np.arange(len(lengths)) * -1000
    places = np.arange(sum(lengths))
    expected = places + np.repeat(shifts, lengths)
    assert np.array_equal(runs.shifted(places[::-1], shifts), expected[::-1])
    with pytest.raises(IndexError):
        runs.shifted(np.array([sum(lengths)]), shifts)


@settings(deadline=None, max_examples=examples(60))
@given(st.lists(st.integers(0, 70), min_size=1, max_size=9), st.sampled_from([0, 1, 30, 600]))
def test_every_way_to_find_a_run_agrees(lengths, count):
    runs = pickle.loads(pickle.dumps(Stretches([*lengths, 1])))
    right = [(run, own) for run, length in enumerate([*lengths, 1]) for own in range(length)]
    places = np.random.default_rng(count).integers(runs.total, size=count)
    expected, divided = [right[place] for place in places], {}
    assert list(map(runs.locate, places.tolist())) == expected
    assert runs.find(places).tolist() == [run for run, _ in expected]
    for run, rows, own in runs.divide(places):
        assert rows.tolist() == sorted(rows)
        divided |= {row: (run, place) for row, place in zip(rows, own, strict=True)}
    assert divided == dict(enumerate(expected))


@settings(deadline=None, max_examples=examples(60))
@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 30)), max_size=30),
    st.integers(1, 100),
    st.integers(0, 99),
)
def test_any_blocks_give_a_permutation_that_depends_only_on_the_position(sizes, window, seed):
    blocks = blocks_of(*zip((5, 9), *sizes, strict=True), window)
    samples = int(blocks.starts[-1])
    this_pass, positions = PassInfo(samples, seed, 1), np.arange(samples)
    ids = BlockShuffle(blocks).ids(positions, this_pass)
    assert sorted(ids) == positions.tolist()
    assert np.array_equal(BlockShuffle(blocks).ids(positions[::-3], this_pass), ids[::-3])


def test_the_ids_are_those_of_every_release():
    for case in json.loads(SAVED.read_text()):
        blocks = blocks_of(case["lengths"], case["nbytes"], case["window"])
        this_pass = PassInfo(sum(case["lengths"]), case["seed"], case["pass"])
        assert BlockShuffle(blocks).ids(np.array(case["at"]), this_pass).tolist() == case["ids"]
    state = ladle.Loader(Counted([9] * 9, 20), 3, shuffle=True).state_dict()
    assert state["order"]["name"] == "BlockShuffle"


def test_what_fits_one_window_gets_the_true_shuffle():
    ids = one_pass(Counted([100] * 5, 500), shuffle=True)
    assert np.array_equal(ids, one_pass(np.arange(500), shuffle=True))


@pytest.mark.parametrize("prepare", [None, int])
def test_a_shuffled_pass_mixes_blocks_and_decodes_each_once(prepare):
    source = Counted([500] * 40, 4000)
    ids = one_pass(source, shuffle=True, prepare=prepare)
    assert sorted(ids) == list(range(20_000))
    assert len(set(ids[:200] // 500)) == 8
    assert source.decodes.total() == 40
    assert len(source.alive) <= 12


def test_threads_share_the_decoding():
    source = Counted([500] * 40, 20_000)
    assert sorted(one_pass(source, shuffle=True, workers=ladle.Threads(3))) == list(range(20_000))
    assert source.decodes.total() == 40


def test_parts_of_a_split_go_block_by_block():
    for shuffle in (False, True):
        source = Counted([500] * 40, 4000)
        part = ladle.split(source, [0.8, 0.2])[1]
        values = np.concatenate(list(ladle.Loader(part, 50, shuffle=shuffle)))
        assert sorted(values) == sorted(ladle.split(np.arange(20_000), [0.8, 0.2])[1].ids)
        assert source.decodes.total() == 40


def test_columns_with_unlike_blocks_go_block_by_block():
    first, second = Counted([500] * 40, 4000), Counted([80] * 250, 4000)
    for a, b, c in ladle.Loader((first, second, np.arange(20_000)), 50, shuffle=True):
        assert np.array_equal(a, b)
        assert np.array_equal(a, c)
    assert first.decodes.total() == 40
    assert second.decodes.total() <= 290


def test_concat_goes_block_by_block_and_spreads_an_array_over_the_pass():
    first, second = Counted([500] * 20, 4000), Counted([250] * 40, 4000)
    ids = one_pass(ladle.Concat([first, np.arange(20_000), second]), shuffle=True)
    assert sorted(ids) == list(range(40_000))
    assert (first.decodes.total(), second.decodes.total()) == (20, 40)
    shares = ((ids >= 10_000) & (ids < 30_000)).reshape(20, -1).mean(axis=1)
    assert np.abs(shares - 0.5).max() < 0.05


def test_threads_pass_on_unless_a_users_code_would_run_on_them():
    source = Counted([10], 10, threads=2)
    for whole in (ladle.Concat([source] * 2), (source, np.arange(10)), ladle.split(source, [1])[0]):
        assert "Threads(2)" in repr(ladle.Loader(whole, 2))
    assert "workers=0" in repr(ladle.Loader((source, list(range(10))), 2))


def test_an_order_that_jumps_between_blocks_is_warned_of():
    with pytest.warns(UserWarning, match="shuffle=True") as caught:
        one_pass(Counted([500] * 40, 1000), order=ladle.Shuffle())
    assert len(caught) == 1


def test_a_damaged_block_is_decoded_once_and_a_cache_pickles_empty():
    source = Counted([1000] * 3, 3000, bad=[1])
    for index in (1000, 1001):
        with pytest.raises(ladle.FormatError) as caught:
            source.read(index)
        assert (caught.value.path, caught.value.offset) == ("file", 1)
    assert (source.read(2500), source.decodes[1]) == (2500, 1)
    assert len(pickle.dumps(source.cache)) < 1000
