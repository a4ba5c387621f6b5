"""A likely mistake is told at once, with the remedy."""

import functools
import io
import math
import warnings

import numpy as np
import pytest
from support import every_worker, flat, ids_of
from tqdm import tqdm

import ladle
from ladle import Loader, Tokens


def test_a_progress_bar_knows_the_length_of_batches():
    loader = Loader(range(100), 10)
    assert tqdm(loader.batches(), file=io.StringIO()).total == len(iter(loader)) == 10
    assert len(list(loader.batches())) == 10


def test_an_epoch_without_a_length_still_iterates():
    stream = Loader(ladle.Stream(lambda: range(9)), 4)
    assert tqdm(stream.batches(), file=io.StringIO()).total is None
    assert len(list(stream.batches())) == 3
    assert Loader(range(9), 4, epoch_length=ladle.Passes(math.inf)).batches()


@pytest.mark.parametrize(
    ("make", "name", "remedy"),
    [
        (lambda: Loader(range(9), 4), "batchsize", "Did you mean batch_size"),
        (lambda: Loader(range(9), 4), "global_batch", "Did you mean global_batch_size"),
        (lambda: Loader(range(9), 4), "shuffle", "new Loader with shuffle="),
        (lambda: Loader(range(9), 4), "echo", "Only batch_size, echo_factor"),
        (lambda: Loader(range(9), 4), "drop_last", "new Loader instead"),
        (lambda: ladle.Mix([range(3), range(3)]), "weight", "Did you mean weights"),
        (lambda: ladle.Weighted([1, 2]), "weight", "Did you mean weights"),
        (lambda: ladle.Echo(2), "factor", "new Echo"),
        (lambda: ladle.Threads(2), "prefetch", "new Threads"),
        (lambda: ladle.Stream(range(3)), "shuffle_buffer", "new Stream"),
        (lambda: ladle.Pad(), "value", "new Pad"),
    ],
)
def test_an_assignment_that_steers_nothing_warns(make, name, remedy):
    with pytest.warns(UserWarning, match=f"Setting {name} .* changes nothing.*{remedy}") as caught:
        setattr(make(), name, 2)
    assert caught[0].filename == __file__


def test_other_attributes_are_a_users_own():
    class Mine(Loader):
        def __init__(self, shuffle):
            self.shuffle = shuffle
            super().__init__(range(9), 4, shuffle=shuffle)

    loader = Loader(range(9), 4)
    loader.name, loader.num_samples = "train", 9
    assert (loader.copy().name, Mine(True).shuffle) == ("train", True)


def test_a_budget_of_tokens_can_be_scaled_and_warns_if_it_becomes_rows():
    loader = Loader(range(100), Tokens(40), order=ladle.Buckets([10] * 100))
    loader.batch_size *= 4
    loader.batch_size //= 2
    assert loader.batch_size == 2 * Tokens(40) and max(map(len, loader)) == 8
    with pytest.warns(UserWarning, match="was in Tokens, and 160 counts rows"):
        loader.batch_size = int(loader.batch_size) * 2


@every_worker
@pytest.mark.parametrize(
    "callback",
    [
        {"batch_transform": lambda data, rng: data[::2]},
        {"batch_transform": lambda data, rng: {"x": np.tile(data, (2, 1)), "scale": 0.5}},
        {"collate": lambda samples: np.stack(samples[1:])},
        {"collate": lambda samples: list(map(str, samples[1:]))},
    ],
)
def test_a_callback_that_changes_the_rows_warns_under_batches(callback, workers):
    with Loader(np.zeros((8, 3)), 8, workers=workers, **callback) as loader:
        list(loader)
        with pytest.warns(UserWarning, match=rf"{next(iter(callback))} made \d+ rows of 8"):
            next(loader.batches())


@pytest.mark.parametrize(
    "callback",
    [
        {"batch_transform": lambda data, rng: [data, np.ones(5)]},
        {"batch_transform": lambda data, rng: data.sum()},
        {"batch_transform": lambda data, rng: data.T},
        {"collate": lambda samples: np.stack(samples).T},
        {"collate": lambda samples: np.concatenate(samples)},
        {"collate": lambda samples: np.concatenate(samples)[None]},
        {"collate": lambda samples: [np.concatenate(samples), np.arange(9)]},
    ],
)
def test_other_layouts_give_no_warning(callback):
    assert flat(ids_of(Loader(np.zeros((8, 3)), 8, **callback))) == list(range(8))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("augment", lambda sample: sample),
        ("batch_transform", lambda data: data),
        ("prepare", lambda sample, rng: sample),
        ("collate", lambda samples, *, pad: samples),
    ],
)
def test_a_callback_with_other_arguments_is_refused(name, function):
    with pytest.raises(TypeError, match=f"{name} is called as f"):
        Loader(range(9), 4, **{name: function})


def test_a_wrapper_is_judged_by_its_own_arguments():
    augment = functools.wraps(abs)(lambda sample, rng: -sample)
    assert Loader(range(9), 2, prepare=int, augment=augment).peek().tolist() == [0, -1]


@every_worker
def test_workers_are_blamed_only_where_there_are_some(workers):
    loader = Loader(range(9), 4, collate=lambda samples: 1 / 0, workers=workers)
    with loader, pytest.raises(ladle.SampleError) as caught:
        loader.peek()
    assert ("workers=0" in str(caught.value)) == (workers != 0)


def test_a_count_where_bytes_are_meant_warns(tmp_path):
    np.save(path := tmp_path / "large.npy", np.zeros(2**25, np.uint8))
    for make in (
        lambda size: ladle.Threads(2, prefetch=size),
        lambda size: ladle.Npy(path, shuffle_window=size),
    ):
        with pytest.warns(UserWarning, match="is 1000, which means bytes"):
            make(1000)
        with warnings.catch_warnings(action="error"):
            make("1000B"), make(2**20)


def nested(wrap, levels):
    source = np.arange(4)
    for _ in range(levels):
        source = wrap(source)
    return source


@pytest.mark.parametrize(
    "wrap", [lambda source: ladle.Concat([source]), lambda source: ladle.split(source, [4])[0]]
)
def test_sources_nest_up_to_a_limit(wrap):
    options = {"workers": 1, "cache": ladle.Cache("1MiB")}
    with Loader(nested(wrap, 100), 4, **options) as loader:
        loader.load_state_dict(loader.state_dict())
        assert sorted(loader.peek()) == [0, 1, 2, 3] and repr(loader)
    with pytest.raises(ValueError, match="more than 100 levels deep"):
        nested(wrap, 101)


def test_a_source_that_doubles_at_each_level_is_refused():
    with pytest.raises(ValueError, match="the limit is 10,000,000"):
        nested(lambda source: ladle.Concat([source, source]), 50)


@pytest.mark.parametrize(
    "make",
    [
        lambda: len(Loader(range(9), 10**6, epoch_length=ladle.Steps(1))),
        lambda: Loader(range(10**12), 2**31 + 1).peek(),
        lambda: len(Loader(range(9), 10**12, last="pad")),
        lambda: ladle.Stream(range(9), shuffle_buffer=10**9),
        lambda: ladle.Draws(10**9),
        lambda: ladle.Pad(multiple_of=10**9),
        lambda: ladle.Threads(10**5),
        lambda: ladle.Processes(1, threads=10**5),
    ],
)
def test_a_count_past_its_limit_is_refused(make):
    with pytest.raises(ValueError, match=r"limits? (is|are) [\d,]+"):
        make()


def test_a_huge_batch_size_still_means_the_whole_epoch():
    assert ids_of(Loader(range(3), 10**12)) == [[0, 1, 2]]
