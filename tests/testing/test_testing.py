"""`ladle.testing` passes what keeps the laws, and says what is wrong with what does not."""

import datetime
import os
import pathlib
import random
import sqlite3
import threading
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from laws.arrangements import ARRANGED
from laws.kit import INDEXED, ORDERS, STREAMS
from support import BulkCalls, Calls, Counting

import ladle
from ladle.testing import check_order, check_source

SOURCES = INDEXED | STREAMS


@pytest.mark.parametrize("name", SOURCES)
def test_ladles_own_sources_pass(name):
    check_source(partial(SOURCES[name], 70), limit=66, workers=ladle.Threads(2))


@pytest.mark.parametrize(
    "name", [name for name in ARRANGED if "order" in ARRANGED[name].options(40)]
)
def test_ladles_own_orders_pass(name):
    one = ARRANGED[name]
    size = ladle.Tokens(10) if name == "tokens" else 4
    check_order(one.options(40)["order"], 40, coverage=one.covers, batch_size=size)


@pytest.mark.parametrize("samples", [1, 2, 5000])
@pytest.mark.parametrize("name", [name for name in ORDERS if ORDERS[name]])
def test_plain_orders_pass_at_any_length(name, samples):
    check_order(ORDERS[name], samples, batch_size=64)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def awkward(index):
    """Values that `==` gets wrong, and rows that do not stack."""
    looped = SimpleNamespace(pixels=np.full(index, np.nan))
    looped.itself = looped
    return {
        "nan": float("nan"),
        "objects": [looped, Slotted(index), np.array([None, [index]], object)],
        "values": (datetime.date.fromordinal(index + 1), pathlib.Path(str(index)), None),
        "set": {"a", "b", str(index)},
        "bytes": bytearray(index),
        "record": np.zeros(1, np.dtype([("a", "u1"), ("b", "f8")], align=True))[0],
    }


class Opens(Calls):
    def open_worker(self, worker):
        self.lock, self.worker = threading.Lock(), worker


def test_awkward_samples_pass_through_a_process():
    check_source(ladle.Mix([Opens(5, awkward), Calls(1, awkward)]))


def test_an_endless_stream_that_follows_its_pass_and_reuses_an_array_passes():
    class Endless:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            row = np.zeros(2)
            for number in count():
                row[:] = self.epoch, number
                yield row

    check_source(ladle.Stream(Endless(), shuffle_buffer=5))


def test_a_large_source_is_only_sampled():
    asked = set()
    check_source(Calls(10**12, lambda index: asked.add(index) or index), limit=3, workers=0)
    assert asked == {0, 10**12 // 2 - 1, 10**12 - 1}


def refilling(buffer, fill):
    return Calls(9, lambda index: fill(buffer, index) or buffer)


def doubling_in_place():
    rows = np.ones((9, 2))
    return Calls(9, lambda index: np.multiply(rows[index], 2, out=rows[index]).copy())


def with_a_cursor():
    numbers = count()
    return Calls(9, lambda index: next(numbers))


class Sorting(Calls):
    def __getitems__(self, ids):
        return sorted(ids)


class Unique(Calls):
    def __getitems__(self, ids):
        return list(dict.fromkeys(ids))


class Unscaled(BulkCalls):
    def __getitem__(self, index):
        return index / 255


class Shrinking(Calls):
    def __getitem__(self, index):
        self.length = 8
        return index


class ShardsItself(Opens):
    def __getitem__(self, index):
        return 2 * index + self.worker


class OpensOnce(Calls):
    def open_worker(self, worker):
        self.function.pop()

    def __getitem__(self, index):
        return index


class Rewinding(Counting):
    def __iter__(self):
        self.next = 0
        return super().__iter__()


class OneBehind(Counting):
    def state_dict(self):
        return {"next": self.next - 1}


class AtTheEnd(Counting):
    def state_dict(self):
        return {"next": self.n}


class ForgetsItsGenerator(Counting):
    def __init__(self, n):
        rng = random.Random(0)
        super().__init__(n, lambda number: rng.random())


class CannotLoad(Counting):
    def load_state_dict(self, state):
        self.next = state["position"]


class Uncopyable(Counting):
    def state_dict(self):
        return {"lock": threading.Lock()}


def one_object():
    item = SimpleNamespace()
    for item.number in range(9):
        yield item


def stream_of(kind):
    return ladle.Stream(lambda: kind(9))


BROKEN_SOURCES = {
    "Ownership.*sample 0 changed.*sample was float64.2. .0.0, 0.0.*one buffer": lambda: refilling(
        np.zeros(2), np.ndarray.fill
    ),
    r"Ownership.*sample\['id'\] was 0, and then 8": lambda: refilling(
        {}, lambda row, index: row.update(id=index)
    ),
    "Ownership.*sample.value was 0": lambda: refilling(
        Slotted(0), lambda row, index: setattr(row, "value", index)
    ),
    "Invariance.*read again.*other values.*augment": lambda: Calls(9, lambda _: np.random.rand(9)),
    "Invariance.*read again.*in place": doubling_in_place,
    "Invariance.*read again.*cursor": with_a_cursor,
    "Coverage.*sample 9 of 10 raised IndexError": lambda: Calls(10, list(range(9)).__getitem__),
    "Coverage.*length of Shrinking.9. became": lambda: Shrinking(9),
    "Loud failure.*sample 0 is None": lambda: Calls(9, lambda index: index or None),
    "Invariance.*sample 1 of Sorting.9. differs.*__getitems__": lambda: Sorting(9),
    "Invariance.*__getitems__ returned a list of length": lambda: Unique(9),
    "Invariance.*of Unscaled.9. differs": lambda: {"x": ladle.Concat([range(3), Unscaled(9)])},
    "Invariance.*between two workers": lambda: ShardsItself(9),
    r"Invariance.*open_worker\(1\) raised IndexError": lambda: OpensOnce(9, [0]),
    "Invariance.*item 0 differs when pass 0 is read again": lambda: ladle.Stream(
        lambda: np.random.rand(9)
    ),
    "Invariance.*goes on from where it stopped": lambda: ladle.Stream(Counting(1000)),
    "Coverage.*pass 1 has no items": lambda: ladle.Stream(partial(iter, iter(range(9)))),
    "Coverage.*ZeroDivisionError": lambda: ladle.Stream(range(9), keep=lambda number: 1 / number),
    "Ownership.*item 0 changed": lambda: ladle.Stream(one_object),
    "Resume.*item 1 differs.*was 1, and then 0.*one item off": lambda: stream_of(OneBehind),
    "Resume.*__iter__ undoes": lambda: stream_of(Rewinding),
    "Resume.*item 1 differs.*a generator": lambda: stream_of(ForgetsItsGenerator),
    "Resume.*ends before item 1": lambda: stream_of(AtTheEnd),
    "Resume.*raised KeyError": lambda: stream_of(CannotLoad),
    "Resume.*saving a state raised TypeError": lambda: stream_of(Uncopyable),
}


@pytest.mark.parametrize("verdict", BROKEN_SOURCES)
def test_a_broken_source_is_caught(verdict):
    with pytest.raises(AssertionError, match=f"^{verdict}"):
        check_source(BROKEN_SOURCES[verdict](), workers=0)


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda build: np.arange(9) + build, "sample 0 differs between two builds"),
        (lambda build: np.arange(9 + build), "9 samples, and the next has 10"),
        (lambda build: ladle.Stream(range(build, 9)), "item 0 differs in pass 0 of another build"),
    ],
)
def test_builds_that_differ_are_caught(make, verdict):
    builds = count()
    with pytest.raises(AssertionError, match=f"^Resume.*{verdict}"):
        check_source(lambda: make(next(builds)), workers=0)


@pytest.mark.parametrize("workers", [ladle.Processes(1), ladle.Threads(1)], ids=repr)
def test_a_handle_that_cannot_reach_a_worker_is_caught(workers):
    database = sqlite3.connect(":memory:")
    source = Calls(9, lambda index: database.execute("select ?", [index]).fetchone())
    check_source(source, workers=0)
    with pytest.raises(AssertionError, match=r"^Invariance.*raised.*open_worker") as caught:
        check_source(source, workers=workers)
    assert isinstance(caught.value.__cause__, ladle.LadleError)
    database.close()


def test_samples_that_depend_on_the_process_are_caught():
    with pytest.raises(AssertionError, match=r"^Invariance.*this thread and Processes\(1\)"):
        check_source(Calls(9, lambda index: os.getpid()))


class Order:
    def __init__(self, ids, length=None):
        self.ids = ids
        if length is not None:
            self.length = length


def permutation(this_pass):
    return np.random.default_rng(this_pass.key).permutation(this_pass.samples)


class KeepsAGenerator:
    """Right for as long as the passes are asked for in turn."""

    def __init__(self):
        self.rng, self.passes = np.random.default_rng(0), {}

    def ids(self, positions, this_pass):
        if this_pass.index not in self.passes:
            self.passes[this_pass.index] = self.rng.permutation(this_pass.samples)
        return self.passes[this_pass.index][positions]


class Unseeded:
    def __init__(self):
        self.shuffled = np.random.default_rng().permutation(50)

    def ids(self, positions, this_pass):
        return self.shuffled[positions]


class Refills:
    def __init__(self):
        self.out = np.zeros(50, np.int64)

    def ids(self, positions, this_pass):
        return np.take(permutation(this_pass), positions, out=self.out[: len(positions)])


LENGTHS = count(1)
BROKEN_ORDERS = {
    "Invariance.*when asked again.*default_rng": Order(
        lambda positions, one: np.random.permutation(one.samples)[positions]
    ),
    "Invariance.*second half alone.*whole pass": Order(
        lambda positions, one: np.random.default_rng(one.key).permutation(positions)
    ),
    "Invariance.*one of 3 ranks": Order(
        lambda positions, one: permutation(one)[positions[0] :][: len(positions)]
    ),
    "Invariance.*in any order": Order(lambda positions, one: np.sort(positions)),
    "Invariance.*positions, and.*length is random": Order(
        lambda positions, one: positions % 50, lambda one: next(LENGTHS)
    ),
    "Resume.*after a restart": KeepsAGenerator(),
    "Resume.*in a new order": Unseeded,
    "Coverage.*returned the id 50": Order(lambda positions, one: positions + 1),
    "Coverage.*returned the id -1": Order(lambda positions, one: positions - 1),
    "Coverage.*returned float64": Order(lambda positions, one: positions / 1),
    "Coverage.*seed=18446744073709551615.*raised ValueError": Order(
        lambda positions, one: np.random.RandomState(one.seed).permutation(50)[positions]
    ),
    "Coverage.*length of pass 2.*is 0": Order(
        lambda positions, one: positions, lambda one: 2 - one.index
    ),
    "Coverage.*sample 0 2 times.*coverage=False": Order(lambda positions, one: positions * 2 % 50),
    "Coverage.*sample 49 0 times": Order(lambda positions, one: positions, lambda one: 49),
    "Ownership.*wrote to the positions": Order(
        lambda positions, one: np.subtract(49, positions, out=positions)
    ),
    "Ownership.*changed at the next call": Refills(),
}


@pytest.mark.parametrize("verdict", BROKEN_ORDERS)
def test_a_broken_order_is_caught(verdict):
    with pytest.raises(AssertionError, match=f"^{verdict}"):
        check_order(BROKEN_ORDERS[verdict], 50)


def test_a_grouped_order_is_tried_through_loaders():
    builds = count()
    with pytest.raises(AssertionError, match=r"^Resume"):
        check_order(lambda: ladle.Buckets(np.roll(np.arange(1, 51), next(builds))), 50)


def test_an_order_that_cannot_be_copied_passes():
    order = Order(lambda positions, one: permutation(one)[positions // 2], lambda one: 100)
    order.lock = threading.Lock()
    check_order(order, 50, coverage=False)


def test_the_callers_ledger_is_not_frozen():
    ledger = ladle.Ledger(20)
    ledger.record([0], [0.0])
    check_order(order := ladle.Hardest(ledger), 20, coverage=False)
    ledger.record(np.arange(20), np.arange(20) == 3)
    assert (ladle.Loader(range(20), 20, order=order).peek() == 3).sum() > 10


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_source(iter([1])), TypeError, "ladle.Stream"),
        (lambda: check_source([]), ValueError, "empty"),
        (lambda: check_source([1], limit=0), ValueError, "limit is 0"),
        (lambda: check_source([1], workers="two"), (TypeError, ValueError), "workers is 'two'"),
        (lambda: check_order([2, 0, 1], 3), TypeError, r"ids\(positions, this_pass\)"),
        (lambda: check_order(None, 3), TypeError, "order is None"),
        (lambda: check_order(ladle.Weighted([1, 2]), 3), ValueError, "is for 2 samples"),
    ],
)
def test_a_wrong_argument_is_no_verdict(call, error, message):
    with pytest.raises(error, match=message):
        call()
