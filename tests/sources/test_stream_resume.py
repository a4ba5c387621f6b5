"""However a loader comes to a place in a stream, it gives exactly the stream's items from there."""

import copy
import json
import random
import threading
import warnings
from functools import cache
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
from support import Counting, flat
from support.effort import THOROUGH

import ladle
from ladle import Loader, Stream

N = 240


class Stays(Counting):
    """Keeps its place, even at the end of a pass."""

    def __init__(self):
        super().__init__(N)


class Resets(Stays):
    def __iter__(self):
        yield from super().__iter__()
        self.next = 0


class CountsAfterYielding(Stays):
    def __iter__(self):
        while self.next < N:
            yield self.next
            self.next += 1


class ResetsInSetEpoch(Stays):
    def set_epoch(self, epoch):
        self.next, self.function = 0, lambda number: number + 1000 * epoch


class CountsItsPasses(Stays):
    epoch = 0

    def __iter__(self):
        for number in super().__iter__():
            yield number + 1000 * self.epoch
        self.next, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"next": self.next, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class KeepsWhatWasLoaded(Stays):
    start = 0

    def __iter__(self):
        self.next = self.start
        return super().__iter__()

    def load_state_dict(self, state):
        self.start = state["next"]


class LosesItsBuffer(Resets):
    def __iter__(self):
        numbers = Counting.__iter__(self)
        while buffer := list(islice(numbers, 50)):
            yield from reversed(buffer)
        self.next = 0


class CannotBeCopied(Resets):
    def __init__(self):
        super().__init__()
        self.handle = (number for number in ())


class Forwards:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def generate(shards):
    for shard in shards:
        yield from ({"n": number} for number in shard)


def rows(start=0, stop=N):
    import datasets

    middle = (start + stop) // 2
    shards = [range(start, middle), range(middle, stop)]
    return datasets.IterableDataset.from_generator(generate, gen_kwargs={"shards": shards})


def rarely_shuffled():
    import datasets

    parts = [rows(), rows(1000, 1030).shuffle(seed=0, buffer_size=8)]
    return datasets.interleave_datasets(parts, [0.99, 0.01], seed=3)


def torchdata_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with warnings.catch_warnings(action="ignore"):  # It calls a deprecated function of torch's.
        return StatefulDataLoader(range(N), batch_size=None)


def torchdata_nodes():
    from torchdata import nodes

    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(N)), abs))


EXACT = {
    "stays": Stays,
    "resets": Resets,
    "resets in set_epoch": ResetsInSetEpoch,
    "counts its passes": CountsItsPasses,
    "keeps what was loaded": KeepsWhatWasLoaded,
    "cannot be copied": CannotBeCopied,
    "hugging face": rows,
    "forwarded hugging face": lambda: Forwards(rows()),
    "torchdata loader": torchdata_loader,
    "torchdata nodes": torchdata_nodes,
}
INEXACT = {
    "counts after yielding": CountsAfterYielding,
    "loses its buffer": LosesItsBuffer,
    "shuffled hugging face": lambda: rows().shuffle(seed=1, buffer_size=40),
    "forwarded, rarely shuffled hugging face": lambda: Forwards(rarely_shuffled()),
}
KINDS = EXACT | INEXACT


def number_of(item):
    return int(item["n"] if isinstance(item, dict) else item)


def loader_of(iterable, **options):
    return Loader(
        Stream(iterable), 10, collate=lambda items: list(map(number_of, items)), **options
    )


@cache
def two_passes(name):
    """Return what plain iteration gives."""
    iterable, passes = KINDS[name](), []
    for epoch in range(2):
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(epoch)
        passes.append(list(map(number_of, iterable)) or passes[0])
    return passes


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("name", KINDS)
def test_a_resume_is_exact_and_where_possible_quick(name):
    one, two = two_passes(name)
    first, iterable = loader_of(KINDS[name]()), KINDS[name]()
    assert flat(islice(first, 17)) == one[:170]
    second = loader_of(iterable)
    second.load_state_dict(saved(first))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert flat(second) == one[170:]
        assert name in INEXACT or second.stats.reads == N - 128
        if name not in ("stays", "counts after yielding"):
            assert list(map(number_of, iterable)) == one
        assert flat(second) == two
    costs = [one for one in told if "read again from its start" in str(one.message)]
    assert len(costs) == (name in INEXACT)


@pytest.mark.filterwarnings("ignore:The state_dict of")
@pytest.mark.parametrize(
    ("name", "workers"),
    [(name, 0) for name in KINDS]
    + [(name, ladle.Threads(1)) for name in (KINDS if THOROUGH else ["stays", "cannot be copied"])],
    ids=str,
)
def test_every_way_back_and_every_second_reader(name, workers):
    one, two = two_passes(name)
    iterable = KINDS[name]()
    with loader_of(iterable, workers=workers) as loader:
        start, loop = saved(loader), iter(loader)
        assert loader.peek() == one[:10]
        assert flat(islice(loop, 3)) == one[:30]
        early = saved(loader)
        with loader_of(iterable) as other:
            assert flat(islice(other, 2)) == one[:20]
        assert flat(islice(loop, 9)) == one[30:120]
        late = saved(loader)
        with loader.copy() as twin:
            pairs = list(zip(loop, twin, strict=True))
        assert flat(pair[0] for pair in pairs) == flat(pair[1] for pair in pairs) == one[120:]
        between = saved(loader)
        assert flat(loader) == two
        for state, rest in [(late, one[120:]), (start, one), (early, one[30:]), (between, two)]:
            loader.load_state_dict(state)
            assert flat(loader) == rest
        loader.set_epoch(0)
        assert flat(islice(loader, 5)) == one[:50]
    assert flat(loader_of(iterable)) == one
    fresh = loader_of(KINDS[name]())
    fresh.load_state_dict(between)
    assert flat(fresh) == two


@pytest.mark.filterwarnings("ignore:The state_dict of")
@pytest.mark.parametrize("name", ["resets", "hugging face", *INEXACT])
def test_a_state_of_version_1_has_no_checksum(name):
    one, _ = two_passes(name)
    iterable = KINDS[name]()
    items = iter(iterable)
    list(islice(items, 192))
    loader = loader_of(KINDS[name]())
    plan = loader_of(range(N))
    list(islice(plan, 20))
    loader.load_state_dict(plan.state_dict())
    loader._fetcher.stream_state.records.firsts.clear()
    loader._fetcher.stream_state.load(
        loader._cursor.plan, {"item": 192, "state": iterable.state_dict()}
    )
    assert flat(loader) == one[200:]
    assert name in INEXACT or loader.stats.reads < 200


@pytest.mark.filterwarnings("ignore:The state_dict of")
@pytest.mark.parametrize("kind", [Stays, CountsAfterYielding, KeepsWhatWasLoaded, LosesItsBuffer])
@pytest.mark.parametrize("fails_at", [25, 170])
def test_a_retry_after_an_error(kind, fails_at):
    class Flaky(kind):
        failed = False

        def __iter__(self):
            for number in super().__iter__():
                if number == fails_at and not self.failed:
                    self.failed = True
                    raise ConnectionResetError
                yield number

    loop, got = iter(loader_of(Flaky())), []
    with pytest.raises(ladle.SampleError, match="ConnectionResetError"):
        got.extend(loop)
    assert flat([*got, *loop]) == list(kind())


def test_a_hugging_face_stream_that_was_looked_at_first():
    for iterable in (rows(), Forwards(rows())):
        list(islice(iterable, 7))
        loader = loader_of(iterable)
        assert flat(islice(loader, 2)) == list(range(20))
        assert sorted(flat(loader)) == list(range(N))
        loader.set_epoch(0)
        assert flat(loader) == list(range(N))


@pytest.mark.filterwarnings("ignore:The state_dict of")
def test_items_that_are_all_alike_prove_nothing():
    class Zeros(CountsAfterYielding):
        def __iter__(self):
            return (number * (number > 200) for number in super().__iter__())

    first, second = loader_of(Zeros()), loader_of(Zeros())
    loop = iter(first)
    list(islice(loop, 17))
    second.load_state_dict(saved(first))
    assert flat(second) == flat(loop)


@pytest.mark.parametrize(
    "item",
    [
        lambda n: {"text": str(n), "tokens": [1, n], "at": (np.full((3, 3), n), np.float32(n))},
        lambda n: SimpleNamespace(n=n, lock=threading.Lock()),
        lambda n: np.array([[n], [n, n]], object),
        lambda n: np.datetime64(n, "D").item(),
    ],
)
def test_items_of_any_kind_are_known_again(item):
    first, second = (Loader(Stream(Counting(N, item)), 10, collate=len) for _ in range(2))
    list(islice(first, 17))
    second.load_state_dict(saved(first))
    assert sum(second) == N - 170 and second.stats.reads == N - 128


def test_a_stream_that_is_random_is_told_of_and_keeps_its_own_state():
    rng = random.Random(0)
    first, second = (loader_of(Counting(N, lambda n: n + rng.random())) for _ in range(2))
    list(islice(first, 17))
    second.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match="begins with another item"):
        assert flat(second) == list(range(170, N))
    assert second.stats.reads < N


def test_skipping_in_a_stream_that_has_changed_is_told_of():
    first, second = loader_of(range(N)), loader_of(range(5, N))
    list(islice(first, 3))
    second.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match="begins with another item"):
        next(iter(second))


@pytest.mark.parametrize("length", [20, 45])
def test_a_pass_that_changes_length_is_told_of(length):
    items = list(range(30))
    loader = loader_of(items)
    list(loader)
    items[:] = range(length)
    loader.set_epoch(0)
    with pytest.warns(UserWarning, match="had 30 items"):
        assert flat(loader) == items


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize("workers", [0, ladle.Threads(1)], ids=repr)
@pytest.mark.parametrize(
    "stream",
    [
        Stream(range(9), keep=lambda number: number < 5 or stop()),
        Stream(stop),
        Stream(type("Stops", (list,), {"set_epoch": stop})(range(9))),
    ],
)
def test_a_stray_stop_iteration_is_an_error(stream, workers):
    with (
        Loader(stream, 4, workers=workers) as loader,
        pytest.raises(ladle.SampleError, match="StopIteration"),
    ):
        list(loader)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_never_takes_from_the_originals_iterator(duplicate):
    items = count()
    loader = loader_of(lambda: items)
    loop = iter(loader)
    next(loop)
    with pytest.raises(ladle.StateError, match="same iterator each time"):
        duplicate(loader).peek()
    assert flat(islice(loop, 5)) == list(range(10, 60))


@pytest.mark.parametrize("start", [lambda one: one, iter, Forwards])
def test_a_copy_leaves_alone_the_object_behind_a_function(start):
    shared = rows()
    loader = loader_of(lambda: start(shared))
    loop = iter(loader)
    list(islice(loop, 10))
    pairs = list(zip(loop, loader.copy(), strict=True))
    assert flat(flat(zip(*pairs, strict=True))) == 2 * list(range(100, N))


def test_what_would_not_give_its_rows_is_refused(tmp_path):
    import datasets
    import pandas as pd
    import pyarrow as pa

    x = np.arange(10)
    for data, remedy in [
        (pd.DataFrame({"x": x}), "Give it to the Loader"),
        (pa.table({"x": x}), "Give it to the Loader"),
        ({"x": x, "y": list(x)}, r"zip\(\*data.values"),
        ((x, x), r"zip\(\*data\)"),
        ((np.ones((10, 2)), x, x, x, x), r"zip\(\*data\)"),
        (datasets.IterableDatasetDict(train=rows()), "one split"),
        ("rows.txt", r"open\(path\)"),
        (tmp_path, r"open\(path\)"),
    ]:
        with pytest.raises(TypeError, match=remedy):
            Stream(data)
        with pytest.raises(ladle.SampleError, match=remedy):
            Loader(Stream(lambda data=data: data), 2).peek()


def test_collections_of_samples_are_read():
    def items(data):
        return flat(Loader(Stream(data), 4, collate=list))

    for data in [(1, 2), ((1, 2, 3), (4, 5, 6)), [[1, 2, 3]], tuple([n] * 30 for n in range(12))]:
        assert items(data) == list(data)
    assert items(set("stream")) == sorted("stream")
    assert items({"a.png": 0, "b.png": 1}) == ["a.png", "b.png"]
    with pytest.warns(UserWarning, match="taken for samples"):
        Stream(tuple(np.ones((5, 8))))
