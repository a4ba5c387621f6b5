"""Windows: what they hold, what they are read from, and where they stop."""

import datetime
import itertools
import math
import pickle
import tracemalloc
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, every_worker
from support.effort import examples

import ladle
from ladle import Windows
from ladle._trees import leaves
from ladle.fetch.cache.key import content_key
from ladle.fetch.workers import spec_pickling
from ladle.sources.adapt import as_reader
from ladle.sources.reader import fingerprint

# Many of these cases have a series that is too short. test_forecasting.py checks the warnings.
pytestmark = pytest.mark.filterwarnings(
    r"ignore:\d+ of \d+ series are lost", "ignore:The last part of the split lacks"
)

HOUR = datetime.timedelta(hours=1)
Pair = namedtuple("Pair", "left right")


def everything(windows, **options):
    """All samples as one batch. The gather and the sample-by-sample path must agree."""
    batch = ladle.Loader(windows, len(windows), **options).peek()
    assert_same(batch, ladle.Loader(windows, len(windows), prepare=lambda s: s, **options).peek())
    return batch


def by_hand(points, size, shift=1, stride=1):
    starts = range(0, len(points) - (size - 1) * stride, shift)
    return [[points[start + step * stride] for step in range(size)] for start in starts]


def panel():
    """Two shops, day by day, with the rows interleaved. Shop b has no row for 4 January."""
    days = pd.date_range("2024-01-01", periods=7)
    rows = [(day, shop, base + day.day) for day in days for shop, base in (("b", 200), ("a", 100))]
    frame = pd.DataFrame([row for row in rows if row[2] != 204], columns=["day", "shop", "sales"])
    return frame.assign(price=frame["sales"] / 2)


GRID = list(itertools.product([1, 7, 12], [1, 2, 5], [1, 2, 6], [1, 2, 3]))


def test_equals_tensorflows_window():
    import tensorflow as tf

    @tf.function
    def theirs(points, size, shift, stride):
        windows = tf.data.Dataset.from_tensor_slices(points).window(size, shift, stride, True)
        whole = windows.flat_map(lambda window: window.batch(size))
        return whole.batch(100).concatenate(tf.data.Dataset.from_tensors(points[None][:0])).take(1)

    for length, *options in GRID:
        points = np.arange(2.0 * length).reshape(length, 2)
        expected = next(iter(theirs(tf.constant(points), *tf.constant(options, tf.int64)))).numpy()
        if len(expected):
            assert_same(everything(Windows(points, *options)), expected)
        else:
            with pytest.raises(ValueError, match="A sample spans"):
                Windows(points, *options)


@pytest.mark.parametrize("horizon", [0, 2])
def test_equals_keras_timeseries_dataset_from_array(horizon):
    import keras

    points = np.arange(46, dtype=np.float32).reshape(23, 2)
    for size, shift, stride in itertools.product([1, 2, 5], [1, 2, 6], [1, 3]):
        ours = everything(Windows(points, size, shift, stride, horizon))
        ahead = np.array(by_hand(points[size * stride :], horizon, 1, stride)) if horizon else None
        theirs = keras.utils.timeseries_dataset_from_array(
            points, ahead, size, sequence_stride=shift, sampling_rate=stride, batch_size=100
        )
        assert_same(ours, next(theirs.as_numpy_iterator()))


@pytest.mark.parametrize("listed", [True, False])
def test_windows_never_cross_series(listed):
    series = [np.arange(5), np.arange(10, 12), np.arange(20, 24)]
    data, by = (
        (series, None) if listed else (np.concatenate(series), np.repeat([0, 1, 2], [5, 2, 4]))
    )
    plain, ahead = Windows(data, 3, by=by), Windows(data, 3, horizon=1, by=by)
    assert everything(plain)[:, 0].tolist() == [0, 1, 2, 20, 21]
    assert (len(plain), plain.dropped, as_reader(plain).segments().tolist()) == (5, 4, [0, 3, 5])
    assert everything(ahead)[1].tolist() == [[3], [4], [23]]
    assert (len(ahead), ahead.dropped, as_reader(ahead).segments().tolist()) == (3, 5, [0, 2, 3])


@st.composite
def panels(draw):
    """Each series's times, with gaps, and settings for its windows."""
    holes = st.sets(st.integers(0, 30), max_size=3)
    spans = draw(st.lists(st.tuples(st.integers(0, 30), holes), max_size=3))
    series = [list(range(20))] + [sorted(set(range(n)) - left_out) for n, left_out in spans]
    size, shift, stride = (draw(st.integers(1, 3)) for _ in range(3))
    return draw(st.permutations(series)), size, shift, stride, draw(st.integers(0, 3))


@settings(max_examples=examples(200))
@given(panels(), st.sampled_from(["sorted", "shuffled", "list", "shuffled list"]), st.data())
def test_any_panel_gives_the_windows_found_by_hand(case, form, data):
    series, size, shift, stride, horizon = case
    rng = np.random.default_rng(0)
    if "list" in form:
        times = [rng.permutation(own) if "shuffled" in form else np.array(own) for own in series]
        values = [(100 * name + own).astype(int) for name, own in enumerate(times)]
        windows = Windows(values, size, shift, stride, horizon, time=times, max_step=1)
        names = range(len(series))
    else:
        values = np.array([100 * name + time for name, own in enumerate(series) for time in own])
        values = rng.permutation(values) if form == "shuffled" else values
        windows = Windows(values, size, shift, stride, horizon, values // 100, values % 100)
        names = dict.fromkeys(values // 100)
    stretches = [
        [100 * name + time for _, time in run]
        for name in names
        for _, run in itertools.groupby(enumerate(series[name]), lambda pair: pair[1] - pair[0])
    ]
    found = [by_hand(stretch, size + horizon, shift, stride) for stretch in stretches]
    expected = np.array([window for own in found for window in own])

    def joined(part):
        return np.hstack(everything(part)) if horizon else everything(part)

    assert_same(joined(windows), expected)
    assert np.diff(as_reader(windows).segments()).tolist() == [len(own) for own in found if own]
    for point in (0, size - 1, -1):
        names, times, rows = windows.locate(np.arange(len(windows)), point=point)
        assert (100 * names + times).tolist() == expected[:, point].tolist()
        pairs = zip(names, rows, strict=True)
        read = [values[name][row] for name, row in pairs] if "list" in form else values[rows]
        assert list(read) == expected[:, point].tolist()

    cut, targets = data.draw(st.integers(0, 20)), expected[:, -horizon:] % 100
    before, after = expected[targets.max(1) < cut], expected[targets.min(1) >= cut]
    if len(before) and len(after):
        first, second = windows.split_at(cut)
        assert_same((joined(first), joined(second)), (before, after))
        assert (first.dropped, second.dropped) == (len(windows) - len(before) - len(after), 0)
    else:
        with pytest.raises(ValueError, match="would hold no window"):
            windows.split_at(cut)


CUBE = np.arange(20 * 4 * 3).reshape(20, 4, 3)
ARRAYS = {
    "plain": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "backwards": CUBE[::-1],
    "a slice of each point": CUBE[:, 1:3],
    "a column": CUBE[:, 1, 1],
    "broadcast": np.broadcast_to(CUBE[0], (20, 4, 3)),
    "big-endian": CUBE.astype(">f4"),
    "unaligned": np.frombuffer(bytes(range(161)), np.int64, offset=1),
    "bool": CUBE % 3 == 0,
    "dates": CUBE[:, 0].astype("M8[D]"),
    "records": CUBE[:, 0, :2].copy().view("i8,i8")[:, 0],
    "text": CUBE[:, 0].astype(str),
    "objects": CUBE[:, 0].astype(object),
    "variable text": CUBE[:, 0].astype(np.dtypes.StringDType()),
    "no features": CUBE[:, :0],
}


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_any_array_gives_private_contiguous_batches(name, size, stride):
    array = ARRAYS[name]
    steps = np.arange(size) * stride
    for data, time in ((array, None), (array[::-1], -np.arange(20)), ([array, array], None)):
        windows = Windows(data, size, 2, stride, time=time)
        batch = next(ladle.Loader(windows, 12, shuffle=True).batches())
        starts = batch.ids % len(range(0, 20 - steps[-1], 2)) * 2
        assert_same(batch.data, array[starts[:, None] + steps])
        assert batch.data.flags.c_contiguous and batch.data.flags.writeable
        assert not np.may_share_memory(batch.data, array)


def test_tensors_lists_and_nested_columns():
    import torch

    data = {"a": Pair(torch.arange(4.0, dtype=torch.bfloat16), [5, 6, 7, 8]), "b": (range(4),)}
    batch = ladle.Loader(Windows(data, 3), 2, to="torch").peek()
    assert batch["a"].left.dtype == torch.bfloat16
    assert batch["a"].left.tolist() == batch["b"][0].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert batch["a"].right.tolist() == [[5, 6, 7], [6, 7, 8]]
    assert Windows([5, 6, 7], 2)[-1].tolist() == [6, 7]


def test_a_list_of_series_takes_their_common_dtype():
    windows = Windows([[], [1, 2, 3], [0.5, 1.5], []], 2)
    assert_same(everything(windows), np.array([[1, 2], [2, 3], [0.5, 1.5]]))
    assert_same(ladle.Loader(windows, 2).peek(), np.array([[1.0, 2], [2, 3]]))
    assert windows.locate([0, 2]).series.tolist() == [1, 2]


FRAMES = {
    "pandas": lambda frame: frame,
    "pandas index": lambda frame: frame.set_index(["shop", "day"]),
    "pandas categories": lambda frame: frame.astype({"shop": "category"}),
    "pandas nullable": lambda frame: frame.astype({"sales": "Int64", "shop": "string"}),
    "pandas on arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "polars dates": lambda frame: pl.from_pandas(frame).cast({"day": pl.Date}),
    "arrow": pa.table,
    "dict": lambda frame: frame.to_dict("list"),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_data_frames(kind):
    windows = Windows(FRAMES[kind](panel()), 2, 1, 1, 1, "shop", "day", targets="sales")
    past, future = everything(windows)
    assert list(past) == ["sales", "price"]
    assert past["sales"][:, 0].tolist() == [201, 205, 101, 102, 103, 104, 105]
    assert_same(past["price"], past["sales"] / 2)
    assert_same(future, past["sales"][:, 1:] + 1)
    assert windows.locate(1) == ("b", np.datetime64("2024-01-05"), 7)
    assert windows.dropped == 4
    assert list(map(len, windows.split_at("2024-01-06"))) == [4, 3]


def test_other_ways_to_give_series_and_times():
    frame = panel()
    expected = everything(Windows(frame, 3, by="shop", time="day"))["sales"]
    shops = [own.drop(columns="shop") for _, own in frame.groupby("shop", sort=False)]
    assert_same(everything(Windows(shops, 3, time="day"))["sales"], expected)
    series = frame.set_index(["shop", "day"])["sales"]
    assert_same(everything(Windows(series, 3, by="shop", time="day")), expected)
    kept = Windows(frame, 3, by=frame["shop"].tolist(), time=frame["day"].dt.date)
    assert list(kept[0]) == list(frame)
    assert_same(everything(kept)["sales"], expected)


def test_several_keys():
    data = {"shop": ["a"] * 4 + ["b"] * 2, "item": [1, 2, 1, 2, 1, 1], "sales": np.arange(6)}
    for by in (
        ["shop", "item"],
        (np.array(data["shop"]), np.array(data["item"])),
        ["shop", data["item"]],
    ):
        windows = Windows(data, 2, by=by)
        assert everything(windows)["sales"].tolist() == [[0, 2], [1, 3], [4, 5]]
        assert windows.locate(1) == (("a", 2), 0, 1)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("targets", [1, -1, [2, 0], [1], np.array([3, 1])], ids=str)
def test_target_columns_of_an_array(targets, listed):
    past, future = everything(
        Windows([CUBE] * 2 if listed else CUBE, 4, horizon=2, targets=targets)
    )
    expected = np.array(by_hand(CUBE, 6) * (1 + listed))
    assert_same((past, future), (expected[:, :4], expected[:, 4:, targets]))


def test_target_columns_by_name_and_place():
    x, y = np.arange(3), np.arange(3) + 10
    assert_same(Windows({"x": x, "y": y}, 2, horizon=1, targets=["y"])[0][1], {"y": y[2:]})
    assert_same(Windows((x, y), 2, horizon=1, targets=1)[0], ((x[:2], y[:2]), y[2:]))
    assert_same(Windows((x, y), 2, horizon=1, targets=[1, 0])[0][1], (y[2:], x[2:]))


CLOCKS = {
    "months": pd.date_range("2023-01-01", periods=15, freq="MS"),
    "whole months": np.arange("2023-01", "2024-04", dtype="M8[M]"),
    "summer time": pd.date_range("2024-03-25", periods=15, tz="Europe/Paris"),
    "tenths": np.arange(15) / 10,
    "jitter": np.arange(15) + np.random.default_rng(0).uniform(-0.09, 0.09, 15),
    "durations": pd.timedelta_range(0, periods=15, freq="5ms"),
    "narrow ints": np.arange(-120, 120, 16, dtype=np.int8),
    "unsigned": np.arange(15, dtype=np.uint64),
}


@pytest.mark.parametrize("name", CLOCKS)
def test_only_a_missing_point_is_a_gap(name):
    clock, kept = CLOCKS[name], np.delete(np.arange(15), 6)[::-1]
    assert Windows(np.arange(15), 3, time=clock).dropped == 0
    windows = Windows(kept, 3, time=clock[kept])
    assert everything(windows)[:, 0].tolist() == [0, 1, 2, 3, 7, 8, 9, 10, 11, 12]
    assert list(map(len, windows.split_at(clock[10]))) == [5, 3]


def test_a_year_or_a_month_cuts_at_its_first_day():
    months = Windows(np.arange(15), 1, time=CLOCKS["months"])
    assert list(map(len, months.split_at("2023-05", "2024"))) == [4, 8, 3]


def test_max_step():
    days, points = pd.bdate_range("2024-01-01", periods=15), np.arange(15)
    with pytest.raises(ValueError, match=r"longest unbroken stretch of data has 5.*max_step"):
        Windows(points, 6, time=days)
    for max_step in (72 * HOUR, pd.Timedelta(days=3), np.timedelta64(3, "D"), math.inf):
        assert len(Windows(points, 6, time=days, max_step=max_step)) == 10
    assert Windows(points, 6, time=points / 10, max_step=0.1).dropped == 0


def test_a_stray_time_that_makes_most_steps_gaps_is_reported():
    times = np.array([0, 1, 60, 120, 180], "M8[m]").astype("M8[ns]")
    with pytest.warns(UserWarning, match=r"3 of the clock's 4 steps.*0:01:00") as caught:
        assert len(Windows(np.arange(5), 2, time=times)) == 1
    assert caught[0].filename == __file__


def test_gaps_and_series_on_the_edges_of_scanned_blocks():
    block = 2**17
    for edge in (block - 1, block, block + 1):
        rows = np.arange(2 * block + 1)
        later = rows >= edge
        for options in ({"by": later, "time": rows - edge * later}, {"time": rows + later}):
            assert as_reader(Windows(rows, 2, **options)).segments().tolist() == [
                0,
                edge - 1,
                len(rows) - 2,
            ]


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow", "dict"])
def test_time_zones(kind):
    hours = pd.date_range("2024-01-01", periods=10, freq="h", tz="Asia/Tokyo")
    windows = Windows(FRAMES[kind](pd.DataFrame({"t": hours, "x": range(10)})), 1, time="t")
    assert windows.locate(0).time == np.datetime64("2023-12-31T15:00")
    for cut in (
        hours[3],
        hours[3].to_pydatetime(),
        "2024-01-01T03:00+09:00",
        windows.locate(3).time,
    ):
        assert list(map(len, windows.split_at(cut))) == [3, 7]
    with pytest.raises(ValueError, match="time zone"):
        windows.split_at("2024-01-01T03:00")


def test_split_by_shares_cuts_all_series_at_one_time():
    times = np.concatenate([np.arange(1000), np.arange(500, 1000)])
    windows = Windows(times, 10, horizon=5, by=np.arange(1500) < 1000, time=times)
    parts = windows.split([0.6, 0.2, 0.2])
    assert [(len(part) + part.dropped) / len(windows) for part in parts] == pytest.approx(
        [0.6, 0.2, 0.2], abs=0.002
    )
    assert [part.dropped for part in parts] == [8, 8, 0]
    targets = [everything(part)[1] for part in parts]
    assert [later.min() - earlier.max() for earlier, later in itertools.pairwise(targets)] == [1, 1]
    again = parts[1].split([0.5, 0.5])
    assert everything(again[0])[1].min() == targets[1].min()
    assert everything(again[1])[1].max() == targets[1].max()


def test_without_a_clock_each_series_is_cut_by_its_own_length():
    windows = Windows([np.arange(12), np.arange(22)], 2, horizon=1)
    assert everything(windows.split([0.8, 0.2])[1])[1].ravel().tolist() == [10, 11, 18, 19, 20, 21]
    _, middle, last = windows.split_at(-3, -1)
    assert everything(middle)[1].ravel().tolist() == [9, 10, 19, 20]
    assert last.locate([0, 1], point=2).time.tolist() == [11, 21]


def test_nothing_is_copied_and_no_table_of_starts_is_made():
    rows = 4_000_000
    frame = pd.DataFrame({"x": np.zeros(rows), "t": np.arange(rows), "k": np.arange(rows) // 10**6})
    for data in (frame, pl.from_pandas(frame)):
        tracemalloc.start()
        parts = Windows(data, 128, horizon=8, by="k", time="t").split_at(rows // 2)
        ladle.Loader(parts[1], 128, shuffle=True).peek()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2 * rows
    endless = Windows(np.broadcast_to(np.float32(1), (10**12, 8)), 128, horizon=1)
    assert ladle.Loader(endless.split([0.9, 0.1])[1], 2, shuffle=True).peek()[0].sum() == 2048


def test_a_pickle_holds_the_points_once():
    points = np.arange(10_000.0).reshape(-1, 2)
    windows = Windows(points, 500, horizon=100, targets=1)
    batch = ladle.Loader(windows, 4).peek()
    pickled = pickle.dumps(windows)
    assert len(pickled) < 1.1 * points.nbytes
    assert_same(ladle.Loader(pickle.loads(pickled), 4).peek(), batch)


def test_a_memory_map_goes_to_workers_by_its_path(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(10_000.0).reshape(-1, 2))
    windows = Windows(np.load(tmp_path / "x.npy", mmap_mode="r"), 500)
    assert spec_pickling.file_behind(windows[3])[0] == str(tmp_path / "x.npy")
    with ladle.Loader(windows, 2, workers=1) as loader:
        assert loader.peek()[:, 0, 0].tolist() == [0, 2]


@every_worker
def test_workers(workers):
    windows = Windows(panel(), 2, horizon=1, by="shop", time="day", targets=["price"])
    with ladle.Loader(windows, 3, shuffle=True, workers=workers) as loader:
        assert_same(list(loader), list(ladle.Loader(windows, 3, shuffle=True)))


@pytest.mark.parametrize("starts", ["tiled", "all"])
def test_runs_stop_at_series_and_gaps(starts):
    times = np.delete(np.arange(60), [20, 47])
    windows = Windows(times, 3, by=times < 33, time=times).split_at(5)[1]
    firsts = [batch[:, 0] for batch in ladle.Loader(windows, 4, order=ladle.Runs(starts))]
    assert all((np.diff(own) == 1).all() for own in firsts)
    assert set(np.concatenate(firsts)) == set(everything(windows)[:, 0])


@pytest.mark.parametrize(
    "order", [ladle.Runs(), ladle.Runs("all"), ladle.ShuffleBatches()], ids=repr
)
@pytest.mark.parametrize(
    "windows",
    [
        Windows(CUBE, 2),
        Windows(CUBE, 2, shift=2, horizon=1, targets=1),
        Windows({"x": CUBE, "y": CUBE[:, 0, 0]}, 2, stride=2, by=np.arange(20) < 9),
        Windows(CUBE, 2, time=np.delete(np.arange(21), 10)).split_at(3)[1],
        Windows([CUBE, CUBE + 1], 3),
        Windows(CUBE, 2, time=-np.arange(20)),
    ],
    ids=repr,
)
def test_runs_are_copied_as_they_are_gathered(windows, order):
    loader = ladle.Loader(windows, 2, order=order, epoch_length=ladle.Passes(3))
    expected = [batch.data for batch in loader.copy().batches()]
    for data, wanted in zip(loader, expected, strict=True):
        assert_same(data, wanted)
        for column in leaves(data):
            assert column.flags.c_contiguous and not np.may_share_memory(column, CUBE)


def test_lanes_begin_anew_after_a_gap():
    times = np.delete(np.arange(13), 6)
    batches = list(ladle.Loader(Windows(times, 2, 2, time=times), 1, order=ladle.Lanes()).batches())
    assert [batch.data[0, 0] for batch in batches] == [0, 2, 4, 7, 9, 11]
    assert [batch.resets[0] for batch in batches] == [True, False, False] * 2


def test_windows_as_draws():
    windows = Windows([np.arange(9), np.arange(20, 29)], 3, horizon=1)
    batch = next(ladle.Loader(windows, 4, draws=ladle.Draws(5)).batches())
    assert_same(batch.draws, tuple(whole[batch.draw_ids] for whole in everything(windows)))


def test_concat_gathers_windows_of_one_layout():
    both = ladle.Concat(
        [Windows(np.arange(4), 2), Windows([[7, 8], [5, 6]], 2), np.array([[0, 0]])]
    )
    assert as_reader(both).traits.layout is not None
    assert everything(both)[:, 0].tolist() == [0, 1, 2, 7, 5, 0]


def test_states_and_caches_tell_windows_apart():
    points = np.arange(60.0).reshape(30, 2)
    kinds = [
        Windows(points, 4),
        Windows(points + 1, 4),
        Windows(points, 2, stride=3),
        Windows(points, 4, shift=2),
        Windows(points, 3, horizon=1),
        Windows(points, 3, horizon=1, targets=0),
        Windows(points, 3, horizon=1, targets=1),
        Windows(points, 4, time=-np.arange(30)),
        Windows(points, 4, by=np.arange(30) < 9),
        *Windows(points, 4).split_at(15),
    ]
    assert len(set(map(fingerprint, map(as_reader, kinds)))) == len(kinds)
    assert len({content_key(windows, "") for windows in kinds}) == len(kinds)
    # Both are stored on users' disks, so neither may ever change.
    assert (fingerprint(as_reader(kinds[5])), content_key(kinds[5], "")) == (
        1010014695,
        "845362e7ebd0bcab0cf0b7618efabf4e",
    )


def test_repr():
    windows = Windows(panel(), 2, horizon=1, by="shop", time="day", targets="sales")
    assert repr(windows) == (
        "<7 windows ({'sales': int64[2], 'price': float64[2]}, int64[1]) of 2 series, 4 dropped>"
    )


X, DAYS = np.arange(6), np.arange(6).astype("M8[D]")
TIMED = Windows(X, 2, time=DAYS)
REFUSALS = [
    (lambda: Windows(X, 0), "size is 0"),
    (lambda: Windows(X, 2, shift=1.5), "shift must be a whole number"),
    (lambda: Windows(X, 2, horizon=-1), "horizon is -1"),
    (lambda: Windows(X, 3, 1, 2, 1), "spans 7 points, and data has 6"),
    (lambda: Windows([], 1), "data has 0"),
    (lambda: Windows([[], []], 1), "data has 0"),
    (lambda: Windows(panel()[:0], 1, by="shop", time="day"), "data has 0"),
    (lambda: Windows([X, X], 7), "longest unbroken stretch of data has 6"),
    (lambda: Windows({"x": "series.npy"}, 2), r"data\['x'\] is a str.*ladle.open"),
    (lambda: Windows(iter(X), 2), "Windows reads arrays"),
    (lambda: Windows(np.array(1), 2), "the scalar 1"),
    (lambda: Windows(np.ma.masked_equal(X, 1), 2), "masked array"),
    (lambda: Windows({"a": [[1], [1, 2]]}, 2), r"data\['a'\] makes no array"),
    (lambda: Windows((X, X[1:]), 2), r"data\[1\] has 5.*Several series go in a list"),
    (lambda: Windows({"t": X}, 2, time="t"), "no column"),
    (lambda: Windows(pd.DataFrame([[1, 2]], columns=["a", "a"]), 1), "a name of its own"),
    (lambda: Windows([X, CUBE], 2), r"data\[1\] holds numbers with points of shape \(4, 3\)"),
    (lambda: Windows([{"a": X}, {"b": X}], 2), "holds the columns 'b'"),
    (lambda: Windows([{"a": X}, {"a": DAYS}], 2), r"data\[1\]\['a'\] holds datetime64"),
    (lambda: Windows([X, X], 2, by=[0, 1]), "Leave out by"),
    (lambda: Windows([X, X], 2, time=[X]), "time has 1 items"),
    (lambda: Windows([X, X], 2, time=[X, DAYS]), "different kinds"),
    (lambda: Windows([X, X], 2, time=[X, X // 2]), "of series 1 is repeated, in rows 0 and 1"),
    (lambda: Windows(panel(), 2, by="store"), r"by is 'store', and data has the columns \['day'"),
    (lambda: Windows(panel(), 2, by=["store", "shop"]), "by is 'store'"),
    (lambda: Windows(panel(), 2, time="day"), r"2024-01-01.* in rows 0 and 1.*with by="),
    (lambda: Windows(X, 2, time=0), "data has no names"),
    (lambda: Windows(X, 2, by=X[1:]), r"by has the shape \(5,\)"),
    (lambda: Windows(X, 2, by=[1, 1, 1, 1, np.nan, 1]), "by is nan in row 4"),
    (lambda: Windows(X, 2, by=["a", None, *"aaaa"]), "by is None in row 1"),
    (lambda: Windows(X, 2, by=pd.array([*"aa", None, *"aaa"], "string")), "by is <NA> in row 2"),
    (lambda: Windows(X, 2, time=[0, 1, 2, np.nan, 4, 5]), "time is nan in row 3"),
    (lambda: Windows(X, 2, time=pd.to_datetime([*DAYS[:5], None])), "time is NaT in row 5"),
    (lambda: Windows(X, 2, time=X.astype(str)), "type str.*Parse other text"),
    (lambda: Windows(X, 2, max_step=1), "needs a clock"),
    (lambda: Windows(X, 2, time=DAYS, max_step=1), "Give a duration"),
    (lambda: Windows(X, 2, time=X, max_step=HOUR), "Give a number"),
    (lambda: Windows(X, 2, time=X, max_step=0), "more than 0"),
    (lambda: Windows(X, 2, time=X.astype("M8[M]"), max_step=HOUR), "months differ"),
    (lambda: Windows(CUBE, 2, targets=0), "Pass a horizon"),
    (lambda: Windows(CUBE, 2, horizon=1, targets=4), "has 4 columns"),
    (lambda: Windows(CUBE, 2, horizon=1, targets=[True, False]), "targets is"),
    (lambda: Windows(CUBE, 2, horizon=1, targets=[]), "targets is"),
    (lambda: Windows(X, 2, horizon=1, targets=0), "has 0 columns"),
    (lambda: Windows({"a": X}, 2, horizon=1, targets="b"), r"the columns \['a'\]"),
    (lambda: TIMED.split([0.5, 0.4]), "add up to 1"),
    (lambda: TIMED.split(0.8), "add up to 1"),
    (lambda: TIMED.split_at(), "no time"),
    (lambda: TIMED.split_at(0.8), "0.8 is no time on this clock"),
    (lambda: TIMED.split_at("soon"), "such as '2024-06-01'"),
    (lambda: TIMED.split_at("1971-01-01"), "Part 2 of 2 .* from 1970-01-01 to 1970-01-06"),
    (lambda: TIMED.split_at(DAYS[4], DAYS[2]), "time order"),
    (lambda: Windows(X, 2).split_at(0.8), "Without a clock, a time must be a whole number"),
    (lambda: TIMED.locate(5), "Index 5 is outside"),
    (lambda: TIMED.locate([0.5]), "ids holds float64"),
    (lambda: TIMED.locate(0, point=2), "point is 2"),
]


@pytest.mark.parametrize(("make", "message"), REFUSALS, ids=[pair[1] for pair in REFUSALS])
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make()
