import itertools
import json
import math
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support import both_pools, every_worker, flat, ids_of, until

import ladle
from ladle import Echo, Loader, Passes, Shard, Steps, Stream


def numbers(count=100, **options):
    return Stream(lambda: (index for index in range(count)), **options)


@pytest.mark.parametrize("workers", [0, 1, 4, ladle.Threads(4)], ids=repr)
@pytest.mark.parametrize("prepare", [None, int])
def test_each_item_comes_once(workers, prepare):
    with Loader(numbers(), 8, prepare=prepare, workers=workers) as loader:
        assert flat(loader) == flat(loader) == list(range(100))


def test_length():
    loader = Loader(numbers(), 8)
    with pytest.raises(TypeError, match="a stream has no length"):
        len(loader)
    assert "Stream(<lambda>), in order" in repr(loader) and "of unknown" in repr(loader)
    stepped = Loader(numbers(10), 4, epoch_length=Steps(3))
    assert flat(stepped) + flat(stepped) == [index % 10 for index in range(24)]
    assert (len(stepped), stepped.total_steps(5)) == (3, 15)


def test_an_endless_stream():
    loader = Loader(Stream(itertools.count, shuffle_buffer=10), 5, on_break="continue")
    ids = flat(ids_of(loader, 20) + ids_of(loader, 20))
    assert len(set(ids)) == 200 and max(ids) < 210


def test_the_shuffle_slides_and_is_new_each_pass():
    loader = Loader(numbers(5000, shuffle_buffer=100), 50)
    first, second = np.array(flat(loader)), np.array(flat(loader))
    assert sorted(first) == list(range(5000)) and (first != second).mean() > 0.9
    moved = np.abs(first - np.arange(5000))
    assert moved.max() < 100 and moved.mean() > 20
    loader.set_epoch(1)
    assert flat(loader) == second.tolist()


def test_ranks_share_out_the_items_that_are_kept():
    stream = numbers(shuffle_buffer=10, keep=lambda item: item % 4 == 0)
    ranks = [list(Loader(stream, 4, shard=Shard(rank, 3)).batches()) for rank in range(3)]
    assert list(map(len, ranks)) == [3, 3, 3]
    assert sorted(flat(batch.data[batch.mask] for batch in flat(ranks))) == list(range(0, 100, 4))


def test_echo():
    loader = Loader(numbers(300, shuffle_buffer=20), 6, echo=Echo(3, buffer=200))
    batches = ids_of(loader)
    assert Counter(flat(batches)) == dict.fromkeys(range(300), 3)
    assert all(len(set(batch)) == 6 for batch in batches) and loader.stats.reads == 300


@pytest.mark.parametrize(("echo", "bound"), [(None, 50), (Echo(3, buffer=200), 250)])
def test_memory_is_bounded_by_the_buffers(echo, bound):
    class Item:
        pass

    alive = weakref.WeakSet()

    def items():
        for _ in range(5000):
            alive.add(item := Item())
            yield item

    loader = Loader(Stream(items, shuffle_buffer=50), 5, echo=echo, collate=len)
    # Beyond them, the stream is read two batches ahead to see its end.
    assert max(len(alive) for _ in loader) <= 1.25 * bound + 2 * 5


def test_a_generator_may_reuse_its_array():
    def rows():
        row = np.zeros(1, int)
        for row[0] in range(20):
            yield row

    assert flat(flat(Loader(Stream(rows), 4))) == list(range(20))


class Lines:
    """An iterable whose iterator holds the state."""

    def __iter__(self):
        return LineReader()


class LineReader:
    next = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.next == 2000:
            raise StopIteration
        self.next += 1
        return self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize(("items", "most_reads"), [(Lines(), 500 + 50 + 64), (range(2000), 2000)])
@pytest.mark.parametrize("stop", [4, 300])
def test_resume_with_a_shuffle_buffer(items, most_reads, stop):
    first, second = (Loader(Stream(items, shuffle_buffer=50), 5) for _ in range(2))
    loop = iter(first)
    list(islice(loop, stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == first.state_dict()
    assert flat(second) == flat(loop)
    assert stop < 300 or second.stats.reads <= most_reads


def test_foreign_state():
    first = Loader(numbers(), 10)
    ids_of(first, 8)
    for source, message in [
        (range(100), "was None and is now 100"),
        (numbers(shuffle_buffer=5), "other ids"),
    ]:
        with pytest.raises(ladle.StateError, match=message):
            Loader(source, 10).load_state_dict(first.state_dict())
    short = Loader(numbers(50), 10)
    short.load_state_dict(first.state_dict())
    with pytest.raises(ladle.StateError, match="ended after 50 items"):
        list(short)


def test_a_torch_iterable_dataset():
    import torch

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(20).reshape(10, 2))

    with Loader(Stream(Rows()), 4, augment=lambda row, rng: -row, workers=1, to="torch") as loader:
        assert torch.equal(torch.cat(list(loader)), -torch.arange(20).reshape(10, 2))


def test_a_streaming_hugging_face_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets

    def loader():
        rows = datasets.Dataset.from_dict({"n": range(1000)}).to_iterable_dataset(num_shards=4)
        return Loader(
            Stream(rows, shuffle_buffer=30), 10, collate=lambda rows: [r["n"] for r in rows]
        )

    first, second = loader(), loader()
    loop = iter(first)
    before = flat(islice(loop, 70))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    rest = flat(second)
    assert rest == flat(loop) and sorted(before + rest) == list(range(1000))
    assert second.stats.reads < 400
    assert flat(second) == flat(first)


@every_worker
def test_a_failing_stream_is_named_and_read_again(workers, tmp_path):
    def items():
        for index in range(40):
            if index == 25 and not (tmp_path / "cure").exists():
                raise ConnectionResetError
            yield index

    got = []
    with Loader(Stream(items), 4, workers=workers) as loader:
        loop = iter(loader)
        with pytest.raises(ladle.SampleError, match="item 25: ConnectionResetError"):
            got.extend(loop)
        (tmp_path / "cure").touch()
        assert flat([*got, *loop]) == list(range(40))


@both_pools
def test_a_stream_that_hangs_is_named(pool, tmp_path):
    def items():
        yield from range(13)
        until((tmp_path / "cure").exists)

    with Loader(Stream(items), 4, workers=pool(1, timeout=2)) as loader:
        with pytest.raises(ladle.WorkerError, match="at item 13"):
            list(loader)
        (tmp_path / "cure").touch()


def test_a_stream_that_does_not_start_again():
    once = iter(range(5))
    loader = Loader(Stream(lambda: once), 2)
    assert flat(loader) == list(range(5))
    with pytest.raises(ladle.SampleError, match="no items in pass 1"):
        list(loader)


@pytest.mark.parametrize(
    ("message", "build"),
    [
        ("only once", lambda: Stream(iter([1]))),
        ("given 3", lambda: Stream(3)),
        ("keep is 3", lambda: numbers(keep=3)),
        ("shuffle_buffer is -1", lambda: numbers(shuffle_buffer=-1)),
        ("shuffle_buffer=n", lambda: Loader(numbers(), 2, shuffle=True)),
        ("whole passes", lambda: Loader(numbers(), 2, epoch_length=Passes(0.5))),
        ("Use echo instead", lambda: Loader(numbers(), 2, cache=ladle.Cache(99))),
        ("buffer in samples", lambda: Loader(numbers(), 2, echo=Echo(2, buffer="1MB"))),
        ("at least 50 samples", lambda: Loader(numbers(), 10, echo=Echo(2, buffer=49))),
        ("on its own", lambda: ladle.Concat([numbers()])),
        ("no length", lambda: len(Loader(numbers(), 2, epoch_length=Passes(math.inf)))),
    ],
)
def test_bad_stream(message, build):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
