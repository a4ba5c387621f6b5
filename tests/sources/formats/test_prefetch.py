"""Tables decode, and TFRecords parse, what the hints say is coming."""

import gc
import os
import subprocess
import sys
import textwrap
import weakref
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.prefetch import Decodes, finish_prefetching, patiently
from support.records import records

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.formats.tfrecord import fallback, kernel
from ladle.sources.reader import cores

ROWS, BLOCK, BLOCKS, IN_WINDOW = 48_000, 1000, 48, 6


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "rows.parquet"
    pq.write_table(pa.table({"id": np.arange(ROWS)}), path, row_group_size=BLOCK)
    return path


@pytest.fixture
def table(path):
    return ladle.Parquet(path, shuffle_window=8 * BLOCK * IN_WINDOW)


def read(batches):
    for batch in patiently(batches):
        assert np.array_equal(batch.data["id"], batch.ids)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prepare": dict},
        {"shard": ladle.Shard(1, 2)},
        {"workers": ladle.Threads(1, prefetch="16kB")},
    ],
    ids=["plain", "by sample", "rank", "threads"],
)
def test_only_the_first_window_is_waited_for(table, shuffle, options):
    decodes = Decodes(table)
    with ladle.Loader(table, 100, shuffle=shuffle, **options) as loader:
        # Short of the end, where workers read on into the next pass.
        read(islice(loader.batches(), len(loader) - 25))
    assert decodes.counts.total() == len(decodes.counts) >= BLOCKS - IN_WINDOW
    assert decodes.waited_for <= (IN_WINDOW if shuffle else 4 if "workers" in options else 1)


def test_a_rank_decodes_only_the_blocks_that_it_reads(table):
    class ByRank:
        def ids(self, positions, this_pass):
            return positions // 2 + positions % 2 * (ROWS // 2)

    decodes = Decodes(table)
    read(ladle.Loader(table, 100, order=ByRank(), shard=ladle.Shard(1, 2)).batches())
    assert decodes.counts == dict.fromkeys(range(BLOCKS // 2, BLOCKS), 1)
    assert decodes.waited_for == 1


def test_a_look_at_one_batch_decodes_nothing_ahead_and_is_not_repeated(table):
    decodes, loader = Decodes(table), ladle.Loader(table, 100)
    assert table[0] == {"id": 0}
    loader.peek()
    finish_prefetching()
    assert decodes.counts == {0: 1}


def test_no_epoch_decodes_a_block_twice(table):
    decodes, loader = Decodes(table), ladle.Loader(table, 200, shuffle=True)
    for _ in range(4):
        decodes.counts.clear()
        read(loader.batches())
        assert max(decodes.counts.values()) == 1


@pytest.mark.parametrize("every", [1, 37])
def test_steering_wastes_no_block(table, every):
    decodes, loader = Decodes(table), ladle.Loader(table, 200, shuffle=True)
    for batch in patiently(loader.batches()):
        if batch.step % every == 0:
            loader.batch_size ^= 1
    assert decodes.counts == dict.fromkeys(range(BLOCKS), 1)
    assert every == 1 or decodes.waited_for == IN_WINDOW


def test_prefetching_comes_back_after_another_loader_has_read(table):
    decodes = Decodes(table)
    batches = ladle.Loader(table, 20, shuffle=True).batches()
    read(islice(batches, 100))
    read(ladle.Loader(table, 1000).batches())
    read(islice(batches, 600))
    decodes.counts.clear(), decodes.ahead.clear()
    read(batches)
    assert decodes.waited_for == 0 and max(decodes.counts.values()) == 1


def test_a_table_that_is_kept_whole_soon_wants_no_hints(path):
    table, hints = ladle.Parquet(path), []
    reader, decodes = as_reader(table), Decodes(table)
    expect = reader.expect
    reader.expect = lambda upcoming: hints.append(len(upcoming.ids)) or expect(upcoming)
    loader = ladle.Loader(table, 500)
    for _ in range(3):
        read(loader.batches())
    assert sum(hints) <= ROWS and (decodes.counts.total(), decodes.waited_for) == (BLOCKS, 1)


@pytest.mark.parametrize("error", [OSError("Gone."), ladle.FormatError("Damaged.", "file", 0)])
def test_a_failure_in_the_background_waits_for_its_own_batch(table, error):
    reader, seen = as_reader(table), 0
    decode = reader.decode

    def failing(block):
        if block == 9:
            raise error
        return decode(block)

    reader.decode = failing
    with pytest.raises(ladle.SampleError if type(error) is OSError else ladle.FormatError):
        for batch in patiently(ladle.Loader(table, 500)):
            seen += len(batch["id"])
    assert seen == 9 * BLOCK


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_stalled_read_holds_up_neither_a_fork_nor_ctrl_c_nor_exit(path):
    code = """
        import os, signal, sys, threading, ladle
        from ladle.sources.adapt import as_reader
        table, parent, stalled = ladle.Parquet(sys.argv[1]), os.getpid(), threading.Event()
        decode = as_reader(table).decode
        def stalling(block):
            if block == 3 and os.getpid() == parent:
                stalled.set()
                threading.Event().wait()
            return decode(block)
        as_reader(table).decode = stalling
        batches = iter(ladle.Loader(table, 1000))
        next(batches), next(batches), next(batches), stalled.wait()
        if not os.fork():
            os._exit(sum(len(batch["id"]) for batch in batches) != 45_000)
        print(os.wait()[1])
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            next(batches)
        except KeyboardInterrupt:
            print("interrupted")
    """
    command = [sys.executable, "-c", textwrap.dedent(code), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, check=True)
    assert done.stdout.split() == ["0", "interrupted"]


def test_a_table_is_freed_with_its_loader(path):
    table = ladle.Parquet(path, shuffle_window=8 * BLOCK * IN_WINDOW)
    reader = weakref.ref(as_reader(table))
    gc.disable()
    try:
        read(ladle.Loader(table, 1000, shuffle=True).batches())
        del table
        assert reader() is None
    finally:
        gc.enable()


def test_tables_in_a_concat_share_one_window(path):
    parts = [ladle.Parquet(path, shuffle_window=8 * BLOCK * IN_WINDOW) for _ in range(3)]
    decodes, source = Decodes(*parts), ladle.Concat(parts)
    for batch in patiently(ladle.Loader(source, 500, shuffle=True).batches()):
        assert np.array_equal(batch.data["id"], batch.ids % ROWS)
    assert (decodes.counts.total(), decodes.waited_for) == (3 * BLOCKS, IN_WINDOW)
    ladle.Loader(source, 3 * ROWS).peek()
    assert decodes.counts.total() >= 6 * BLOCKS - 3 * IN_WINDOW


def test_tables_that_are_kept_whole_stay_so_in_a_concat(path):
    parts = [ladle.Parquet(path, shuffle_window=8 * ROWS) for _ in range(4)]
    decodes = Decodes(*parts)
    list(islice(ladle.Loader(ladle.Concat(parts), 500, order=ladle.Shuffle()), 20))
    finish_prefetching()
    assert set(decodes.counts.values()) == {1}


def test_records_in_a_concat_keep_their_own_defaults_and_errors(tmp_path):
    (tmp_path / "a").write_bytes(records([{"x": 1}, {"y": 1}]))
    (tmp_path / "b").write_bytes(records([{"x": 2}, {"y": 1}]))

    def joined(*options):
        pairs = zip("ab", options, strict=True)
        return ladle.Concat([ladle.TFRecords(tmp_path / name, {"x": own}) for name, own in pairs])

    assert ladle.Loader(joined({"default": 7}, {"default": 8}), 4).peek()["x"].tolist() == [
        1,
        7,
        2,
        8,
    ]
    with pytest.raises(ladle.FormatError, match="Give it a default") as caught:
        joined({"shape": []}, {"shape": []})[3]
    assert (caught.value.path, caught.value.offset) == (
        str(tmp_path / "b"),
        len(records([{"x": 2}])),
    )


@pytest.mark.skipif(kernel.chosen is fallback or cores() == 1, reason="nothing is parsed ahead")
@pytest.mark.parametrize(
    "options",
    [{}, {"prepare": dict}, {"echo": ladle.Echo(2, buffer=64)}, {"workers": ladle.Threads(2)}],
    ids=["plain", "by sample", "echo", "threads"],
)
def test_nothing_is_parsed_ahead_in_vain(tmp_path, monkeypatch, options):
    (tmp_path / "file").write_bytes(records({"id": index} for index in range(600)))
    source, tickets = ladle.TFRecords(tmp_path / "file"), []
    begin, collect = kernel.chosen.begin, kernel.chosen.collect
    monkeypatch.setattr(kernel.chosen, "begin", lambda *given: tickets.append(1) or begin(*given))
    monkeypatch.setattr(kernel.chosen, "collect", lambda own: tickets.append(-1) or collect(own))
    with ladle.Loader(source, 7, shuffle=True, **options) as loader:
        loader.peek()
        # Two loaders take turns, and each has its own batches parsed.
        for pair in zip(loader.batches(), loader.copy().batches(), strict=True):
            read(pair)
    # Under echo the reads follow the hints at first, and each loader then has a few batches begun.
    assert sum(tickets) <= (8 if "echo" in options else 0)
    assert options or len(tickets) == 2 * 2 * 85
