"""Bad input gets an error with the value and the remedy."""

import numpy as np
import pytest
from support import run

import ladle
from ladle import Concat, Loader, Milestones, Passes, Processes, Ramp, Shard, Steps, Threads, split

X = np.arange(10)


class Frame:
    iloc = None


BAD_VALUES = {
    "batch_size is 0. Use 1 or more": lambda: Loader(X, 0),
    "global_batch_size is -2": lambda: Loader(X, global_batch_size=-2),
    "Give exactly one": lambda: Loader(X),
    "is 2 and global_batch_size is 4": lambda: Loader(X, 2, global_batch_size=4),
    "of 3 leaves some of the 4 ranks.*Use 4": lambda: Loader(
        X, global_batch_size=3, shard=Shard(0, 4)
    ),
    "takes 11 samples and the epoch has 10": lambda: Loader(X, 11, last="drop"),
    r"source\[0\] has 10 rows, and source\[1\] has 9": lambda: Loader((X, X[1:]), 2),
    r"source\['a'\]\[1\] has 9": lambda: Loader({"a": (X, X[1:])}, 2),
    r"list\[0\] is empty": lambda: Loader([], 2),
    r"float64\[0, 3\] is empty": lambda: Loader(np.zeros((0, 3)), 2),
    "empty dict": lambda: Loader({}, 2),
    "scalar 3": lambda: Loader(np.array(3), 2),
    r"at most 2\*\*62": lambda: Loader(range(2**62 + 1), 2),
    "rank 2 is out of range.*from 0 to 1": lambda: Shard(2, 2),
    "rank is -1": lambda: Shard(-1, 2),
    "shard is 'all'": lambda: Loader(X, 2, shard="all"),
    "last is 'cut'. Use one of 'keep', 'drop', 'pad'": lambda: Loader(X, 2, last="cut"),
    "on_break is 'stop'": lambda: Loader(X, 2, on_break="stop"),
    "Keep one": lambda: Loader(X, 2, shuffle=True, order=ladle.Sequential()),
    "seed is -1": lambda: Loader(X, 2, seed=-1),
    r"below 2\*\*64": lambda: Loader(X, 2, seed=2**64),
    "to is 'numpy'": lambda: Loader(X, 2, to="numpy"),
    "workers is -1": lambda: Loader(X, 2, workers=-1),
    r"Passes\(0\) is an empty epoch": lambda: Passes(0),
    r"Passes\(nan\)": lambda: Passes(float("nan")),
    "less than one sample": lambda: Loader(X, 2, epoch_length=Passes(0.01)),
    "Steps is 0": lambda: Steps(0),
    "Ramp's start is 0": lambda: Ramp(0, 4, samples=10),
    "under the key 0": lambda: Milestones({5: 2}),
    "number of Threads is 0": lambda: Threads(0),
    "prefetch is 'lots'": lambda: Processes(1, prefetch="lots"),
    "timeout is 0": lambda: Threads(1, timeout=0),
    "epoch is -1": lambda: Loader(X, 2).set_epoch(-1),
    "micro-batch is 0": lambda: next(Loader(X, 2).batches()).microbatches(0),
    "empty list": lambda: Concat([]),
    "add up to 0.75": lambda: split(X, [0.5, 0.25]),
    "add up to 11.*add up to 10": lambda: split(X, [5, 6]),
    r"\[10, 0\], with an empty part": lambda: split(X, [0.99, 0.01]),
    "above 0": lambda: split(X, [1.5, -0.5]),
    r"stratify has the shape \(9,\)": lambda: split(X, [5, 5], stratify=X[1:]),
    "both stratify and groups": lambda: split(X, [5, 5], stratify=X, groups=X),
    "1 groups cannot fill 2 parts": lambda: split(X, [5, 5], groups=X * 0),
}
BAD_TYPES = {
    "whole number, not 2.5": lambda: Loader(X, 2.5),
    "whole number, not True": lambda: Loader(X, True),
    "generator, which lacks __len__": lambda: Loader((row for row in X), 2),
    "the str 'data.npy'": lambda: Loader("data.npy", 2),
    "by label": lambda: Loader(Frame(), 2),
    "mask would be lost": lambda: Loader(np.ma.masked_less(X, 3), 2),
    "shuffle must be True or False": lambda: Loader(X, 2, shuffle="no"),
    "order is <class": lambda: Loader(X, 2, order=ladle.Shuffle),
    "epoch_length is 100": lambda: Loader(X, 2, epoch_length=100),
    "augment is 3": lambda: Loader(X, 2, augment=3),
    "workers is 'many'": lambda: Loader(X, 2, workers="many"),
    "Passes takes a number": lambda: Passes("1/4"),
    "Milestones takes a dict": lambda: Milestones([2, 4]),
    "list of sources": lambda: Concat(X),
    "one number for each part": lambda: split(X, 0.8),
    "cannot be sorted": lambda: split(X, [5, 5], groups=[None, "a"] * 5),
}


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_value(message):
    with pytest.raises(ValueError, match=message):
        BAD_VALUES[message]()


@pytest.mark.parametrize("message", BAD_TYPES)
def test_bad_type(message):
    with pytest.raises(TypeError, match=message):
        BAD_TYPES[message]()


@pytest.mark.parametrize("size", [0, 11, None, lambda samples: 0.5])
def test_a_refused_size_changes_nothing(size):
    loader = Loader(X, 2, last="drop")
    loop = iter(loader)
    next(loop), next(loop)
    with pytest.raises((TypeError, ValueError)):
        loader.batch_size = size
    assert [batch.tolist() for batch in loop] == [[4, 5], [6, 7], [8, 9]]


def test_numpy_integers_are_taken_as_plain_ones():
    loader = Loader(X, np.int32(2), seed=np.uint8(3), shard=Shard(np.int64(0), np.int64(1)))
    assert repr(loader.state_dict()) == repr(Loader(X, 2, seed=3).state_dict())


def test_sizes_in_bytes():
    assert repr(Threads(1, prefetch="1.5 KiB")) == "Threads(1, prefetch=1536)"
    assert (
        repr(Processes(2, prefetch="2GB", timeout=3))
        == "Processes(2, prefetch=2000000000, timeout=3)"
    )


def test_import_brings_only_numpy(tmp_path):
    program = """
        import sys, numpy
        before = set(sys.modules)
        import ladle
        packages = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*sorted(packages - sys.stdlib_module_names - {"numpy"}))
    """
    assert run(tmp_path, program) == "ladle"
