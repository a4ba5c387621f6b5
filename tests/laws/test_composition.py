"""The law Composition: wrapping a source keeps its values, blocks, prefetching and fast path."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.effort import THOROUGH
from support.prefetch import Decodes, patiently
from support.records import records

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.combine.subset import subset
from ladle.sources.formats.tfrecord import fallback, kernel
from ladle.sources.reader import cores
from laws.kit import INDEXED
from laws.rows import folder, sample


class Wrapped(NamedTuple):
    """A source around others, how to find their batch in its own, and their ids from its own."""

    source: object
    inner: Callable = lambda data: data
    ids: Callable = lambda ids: ids


def in_tuple(make):
    source = make()
    return Wrapped((np.arange(len(as_reader(source))), source), lambda data: data[1])


def in_dict(make):
    return Wrapped({"inner": make()}, lambda data: data["inner"])


def in_split(make):
    part = ladle.split(make(), [0.9, 0.1], seed=3)[0]
    return Wrapped(part, ids=part.ids.take)


def in_subset(make):
    source = make()
    ids = np.flatnonzero(np.arange(len(as_reader(source))) % 10)
    return Wrapped(subset(source, ids), ids=ids.take)


def twice(join):
    def wrap(make):
        first, second = make(), make()
        length = len(as_reader(first))
        return Wrapped(join([first, second]), ids=lambda ids: ids % length)

    return wrap


def nested(outer, inner):
    def wrap(make):
        made = []
        around = outer(lambda: made.append(inner(make)) or made[-1].source)
        return Wrapped(
            around.source,
            lambda data: made[0].inner(around.inner(data)),
            lambda ids: made[0].ids(around.ids(ids)),
        )

    return wrap


SIMPLE = {
    "tuple": in_tuple,
    "dict": in_dict,
    "split": in_split,
    "subset": in_subset,
    "concat of one": lambda make: Wrapped(ladle.Concat([make()])),
    "concat": twice(ladle.Concat),
}
# A Mix is always outermost.
OUTER = SIMPLE | {"mix": twice(ladle.Mix)}
PAIRS = [("concat", "tuple"), ("split", "concat"), ("tuple", "split"), ("mix", "split")]
if THOROUGH:
    PAIRS = [(outer, inner) for outer in OUTER for inner in SIMPLE]
WRAPPERS = OUTER | {f"{a} of {b}": nested(OUTER[a], SIMPLE[b]) for a, b in PAIRS}


@pytest.mark.parametrize("name", INDEXED)
def test_wrapping_keeps_values_blocks_and_the_fast_path(name):
    bare = as_reader(INDEXED[name](20)).traits
    for wrap in WRAPPERS.values():
        source, inner, inner_ids = wrap(lambda: INDEXED[name](20))
        loader = ladle.Loader(source, 9, shuffle=True, workers=0)
        for batch in loader.batches():
            data, expected = inner(batch.data), inner_ids(batch.ids)
            assert np.array_equal(data["id"], expected)
            assert np.array_equal(data["x"], [sample(index)["x"] for index in expected])
        if not isinstance(source, ladle.Mix):
            own = as_reader(source).traits
            assert (own.layout is None, own.bulk, own.threads) == (
                bare.layout is None,
                bare.bulk,
                bare.threads,
            )
            assert bool(own.lookahead) >= bool(bare.lookahead)
            assert (own.blocks and own.blocks.window) == (bare.blocks and bare.blocks.window)


@pytest.mark.parametrize("name", INDEXED)
def test_wrapping_reads_by_column_whatever_does_so_alone(name, monkeypatch):
    make, calls = lambda: INDEXED[name](20), Counter()

    def counted(method):
        return lambda *given: calls.update([method.__name__]) or method(*given)

    for kind in {type(leaf) for leaf in as_reader(make()).leaves()}:
        for method in ("read", "read_many"):
            monkeypatch.setattr(kind, method, counted(getattr(kind, method)))

    def reads_samples(source):
        calls.clear()
        list(ladle.Loader(source, 9, shuffle=True, workers=0))
        return bool(calls)

    if as_reader(make()).traits.layout is not None:
        assert [own for own, wrap in WRAPPERS.items() if reads_samples(wrap(make).source)] == []


BLOCK, BLOCKS, IN_WINDOW = 100, 18, 3


@functools.cache
def files():
    (root := folder() / "composition").mkdir()
    ids = np.arange(BLOCK * BLOCKS)
    pq.write_table(pa.table({"id": ids}), root / "rows.parquet", row_group_size=BLOCK)
    for number, own in enumerate(np.split(ids, BLOCKS)):
        np.savez_compressed(root / f"{number:02}.npz", id=own)
        (root / f"{number:02}.csv").write_text("\n".join(["id", *map(str, own)]))
    (root / "rows.tfrecord").write_bytes(records({"id": index} for index in range(400)))
    return root


TABLES = [
    (ending, wrapper)
    for ending in ("parquet", "npz", "csv")
    for wrapper in (["none", *WRAPPERS] if THOROUGH or ending == "parquet" else ["split of concat"])
]


@pytest.mark.parametrize(("ending", "wrapper"), TABLES)
def test_wrapping_keeps_a_table_decoding_ahead_and_once(ending, wrapper):
    wrap = WRAPPERS.get(wrapper, lambda make: Wrapped(make()))
    for shuffle in (True, False):
        tables, watchers = [], []

        def make(tables=tables, watchers=watchers):
            tables.append(ladle.open(files() / f"*.{ending}", shuffle_window=8 * BLOCK * IN_WINDOW))
            watchers.append(Decodes(tables[-1]))
            return tables[-1]

        source, inner, inner_ids = wrap(make)
        for batch in patiently(ladle.Loader(source, 40, shuffle=shuffle).batches()):
            assert np.array_equal(inner(batch.data)["id"], inner_ids(batch.ids))
        for decodes in watchers:
            assert decodes.counts == dict.fromkeys(range(BLOCKS), 1)
            assert decodes.waited_for <= (IN_WINDOW if shuffle else 1)


@pytest.mark.skipif(kernel.chosen is fallback or cores() == 1, reason="nothing is parsed ahead")
@pytest.mark.parametrize("wrapper", ["none", *WRAPPERS])
@pytest.mark.parametrize("loop", [iter, ladle.Loader.batches])
def test_wrapping_keeps_records_parsed_ahead(wrapper, loop, monkeypatch):
    wrap, calls = WRAPPERS.get(wrapper, lambda make: Wrapped(make())), Counter()
    tables = []
    source = wrap(lambda: tables.append(1) or ladle.TFRecords(files() / "rows.tfrecord")).source

    def counted(name, function):
        return lambda *given: calls.update([name]) or function(*given)

    for name in ("parse", "begin", "collect"):
        monkeypatch.setattr(kernel.chosen, name, counted(name, getattr(kernel.chosen, name)))
    steps = len(list(loop(ladle.Loader(source, 16, shuffle=True))))
    assert calls["parse"] <= len(tables)
    assert calls["begin"] == calls["collect"] >= steps - 1
    if wrapper in ("concat", "mix"):
        # Each batch is one call, however many readers it spans.
        assert calls["parse"] + calls["collect"] == steps
