"""Windows for forecasts: static and future columns, padding, alignment, `latest` and workdays."""

import datetime
import itertools
import math
import pickle
import sys
import tracemalloc
import warnings
from collections import namedtuple
from decimal import Decimal
from typing import NamedTuple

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
from ladle._trees import leaves, map_leaves
from ladle.fetch.cache.key import content_key
from ladle.sources.adapt import as_reader
from ladle.sources.reader import fingerprint

MONDAY, HOUR = np.datetime64("2024-01-01"), datetime.timedelta(hours=1)
Pair = namedtuple("Pair", "left right")


def everything(windows):
    """All samples as one batch. The gather and the sample-by-sample path must agree."""
    batch = ladle.Loader(windows, len(windows)).peek()
    assert_same(batch, ladle.Loader(windows, len(windows), prepare=lambda s: s).peek())
    return batch


def shops(lengths=(30, 9, 17), planned=0):
    """Shops whose sales end on one day, with the rows of some further days' plans."""
    rows = [
        (f"s{n}", MONDAY + day, 10 * n, 100.0 * n + day if day < 30 else np.nan, day % 3)
        for n, length in enumerate(lengths)
        for day in range(30 - length, 30 + planned)
    ]
    return pd.DataFrame(rows, columns=["shop", "day", "area", "sold", "offer"])


def forecasting(frame, size=12, **options):
    usual = {"by": "shop", "time": "day", "targets": "sold", "static": "area", "future": "offer"}
    return Windows(frame, size, **{"horizon": 2, "min_size": 3} | usual | options)


class Row(NamedTuple):
    series: int
    day: int
    known: bool  # it has a target

    @property
    def code(self):
        return 100 * self.series + self.day + 1


class Case(NamedTuple):
    series: list  # the rows of each
    size: int
    shift: int
    stride: int
    horizon: int
    min_size: int | None
    align: str
    static: bool
    future: bool
    timed: bool
    max_step: int | None
    holidays: list | None  # None if all days count

    def step(self, one, other):
        between = range(one.day + 1, other.day) if self.holidays is not None else ()
        return other.day - one.day - sum(day % 7 > 4 or day in self.holidays for day in between)

    def stretches(self, rows):
        steps = [self.step(*pair) for own in self.series for pair in itertools.pairwise(own)]
        limit = (self.max_step or 1.5 * min(steps, default=1)) if self.timed else math.inf
        found = []
        for number, row in enumerate(rows):
            if not number or self.step(rows[number - 1], row) > limit:
                found.append([])
            found[-1].append(row)
        return found

    def time(self, row):
        return row.day if self.timed else self.series[row.series].index(row)

    def window(self, stretch, last):
        """The rows of the window that ends at a place, and of its horizon. None is padding."""
        places = [last + self.stride * k for k in range(1 - self.size, self.horizon + 1)]
        rows = [stretch[place] if 0 <= place < len(stretch) else None for place in places]
        real = sum(row is not None for row in rows[: self.size])
        return rows if real >= (self.min_size or self.size) else None

    def windows(self):
        """Each as its rows, and the first row of its stretch."""
        found = []
        for rows in self.series:
            history = without_unknown_end(rows) if self.future else rows
            for stretch in self.stretches(history):
                lasts = range(len(stretch) - self.horizon * self.stride)
                fitting = [own for last in lasts if (own := self.window(stretch, last))]
                back = self.align == "end"
                chosen = fitting[:: -self.shift][::-1] if back else fitting[:: self.shift]
                found += [(own, stretch[0]) for own in chosen]
        return found

    def latest(self, cut=math.inf):
        found = []
        for rows in self.series:
            history = [row for row in rows if self.time(row) < cut]
            for last in (without_unknown_end(history) if self.horizon else history)[-1:]:
                (stretch,) = [own for own in self.stretches(rows) if last in own]
                window = self.window(stretch, stretch.index(last))
                if window and not self.future:
                    found.append((window[: self.size], stretch[0]))
                elif window and all(window[self.size :]):
                    found.append((window, stretch[0]))
        return found

    def sample(self, rows, latest):
        past = rows[: self.size]
        inputs = {
            "y": np.array([target(row) if row else 0.0 for row in past]),
            "x": np.array(
                [
                    [row.code, -row.code] if row else [0, 0]
                    for row in (rows if self.future else past)
                ]
            ),
            "kind": np.array([7 + row.series if row else 0 for row in past]),
        }
        if self.static:
            inputs["kind"] = inputs["kind"][-1]
        if self.min_size:
            inputs["mask"] = np.array([row is not None for row in past])
        if latest or not self.horizon:
            return inputs
        return inputs, np.array([target(row) for row in rows[self.size :]])


def target(row):
    return row.code / 2 if row.known else np.nan


def without_unknown_end(rows):
    return list(itertools.dropwhile(lambda row: not row.known, rows[::-1]))[::-1]


@st.composite
def cases(draw):
    timed, days = draw(st.sampled_from([True, True, False])), st.integers(0, 35)
    holidays = draw(st.lists(days, max_size=2) | st.none()) if timed else None
    series = []
    for number in range(draw(st.integers(1, 4))):
        start, length = draw(st.integers(0, 9)), draw(st.integers(1, 26))
        absent = {*draw(st.sets(days, max_size=2)), *(holidays or ())}
        if holidays is not None and draw(st.integers(0, 3)) < 3:
            absent |= {day for day in range(40) if day % 7 > 4}
        own = sorted(set(range(start, start + length)) - absent) or [start]
        known, blank = len(own) - draw(st.integers(0, 5)), draw(st.sets(days, max_size=1))
        series.append(
            [Row(number, day, n < known and day not in blank) for n, day in enumerate(own)]
        )
    size, horizon = draw(st.sampled_from([3, 4, 2, 5, 1])), draw(st.sampled_from([2, 1, 0, 3]))
    return Case(
        series,
        size,
        shift=draw(st.integers(1, 4)),
        stride=draw(st.integers(1, 2)),
        horizon=horizon,
        min_size=draw(st.sampled_from([*range(1, size + 1), None, None])),
        align=draw(st.sampled_from(["start", "end"])),
        static=draw(st.booleans()),
        future=bool(horizon) and draw(st.booleans()),
        timed=timed,
        max_step=draw(st.none() | st.integers(1, 3)) if timed else None,
        holidays=holidays,
    )


def build(case, form):
    """Return the windows of a case, and a function from a located series and row to its `Row`."""

    def table(rows):
        codes = np.array([row.code for row in rows])
        return {
            "y": np.array([target(row) for row in rows]),
            "x": np.stack([codes, -codes], axis=1),
            "kind": codes // 100 + 7,
            "unread": codes,
            "name": codes // 100,
            "day": MONDAY + (codes % 100 - 1),
        }

    rows = [row for own in case.series for row in own]
    if form == "interleaved":
        # Each series keeps its first row first, so they keep their order.
        heads = [own[0] for own in case.series]
        rest = sorted(set(rows) - set(heads), key=lambda row: (row.day, row.series))
        rows = heads + (rest[::-1] if case.timed else rest)
    lists = [own[::-1] if case.timed else own for own in case.series]
    calendar = case.holidays is not None and np.busdaycalendar(
        holidays=[MONDAY + day for day in case.holidays]
    )
    windows = Windows(
        list(map(table, lists)) if form == "list" else table(rows),
        *(case.size, case.shift, case.stride, case.horizon),
        by=None if form == "list" else "name",
        time="day" if case.timed else None,
        targets="y" if case.horizon else None,
        columns=["y", "x", "kind"],
        static="kind" if case.static else None,
        future="x" if case.future else None,
        min_size=case.min_size,
        align=case.align,
        max_step=case.max_step and np.timedelta64(case.max_step, "D"),
        workdays=calendar,
    )
    return windows, lambda series, row: lists[series][row] if form == "list" else rows[row]


def assert_holds(source, expected, case, row_at, latest=False):
    assert len(source) == len(expected)
    held = {rows[case.size - 1].series for rows, _ in expected}
    assert source.lost.tolist() == sorted(set(range(len(case.series))) - held)
    if not expected:
        return
    samples = [case.sample(rows, latest) for rows, _ in expected]
    assert_same([source[n] for n in range(len(source))], samples)
    reader, ids = as_reader(source), np.arange(len(source))
    batch = ladle.Loader(samples, len(samples)).peek()
    assert_same(reader.gatherer()(ids[::-1]), map_leaves(lambda own: own[::-1], batch))
    for low, high in itertools.pairwise(reader.segments().tolist()):
        assert len({first for _, first in expected[low:high]}) == 1
        run = reader.range_gatherer()(range(low, high))
        assert_same(run, map_leaves(lambda own, run=slice(low, high): own[run], batch))
    for point in (0, case.size - 1, -1):
        series, times, rows = source.locate(ids, point=point)
        wanted = [own[point] or first for own, first in expected]
        assert list(map(row_at, series, rows)) == wanted
        assert series.tolist() == [row.series for row in wanted]
        times = (times - MONDAY).astype(int) if case.timed else times
        assert times.tolist() == list(map(case.time, wanted))


def assert_latest(source, expected, case, row_at):
    if expected:
        assert_holds(source.latest(), expected, case, row_at, latest=True)
    else:
        with pytest.raises(ValueError, match=r"latest\(\) lacks"):
            source.latest()


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=examples(300))
@given(cases(), st.sampled_from(["sorted", "interleaved", "list"]), st.integers(2, 18))
def test_any_options_give_the_windows_of_a_plain_loop(case, form, cut):
    expected, latest = case.windows(), case.latest()
    if not expected and not (case.future and latest):
        with pytest.raises(ValueError, match="A sample spans"):
            build(case, form)
        return
    windows, row_at = build(case, form)
    assert_holds(windows, expected, case, row_at)
    assert_latest(windows, latest, case, row_at)

    def targets(window):
        rows, first = window
        return [case.time(row or first) for row in rows[-case.horizon :]]

    before = [window for window in expected if max(targets(window)) < cut]
    after = [window for window in expected if min(targets(window)) >= cut]
    time = MONDAY + cut if case.timed else cut
    if not (before and after):
        with pytest.raises(ValueError, match="no window"):
            windows.split_at(time)
        return
    first, second = windows.split_at(time)
    assert_holds(first, before, case, row_at)
    assert_holds(second, after, case, row_at)
    assert first.dropped == len(expected) - len(before) - len(after)
    assert_latest(first, case.latest(cut), case, row_at)
    assert_latest(second, latest, case, row_at)


def test_the_form_of_a_sample_and_of_the_latest_inputs():
    windows = forecasting(shops(planned=2), 5, static=["shop", "area"], future=["offer", "day"])
    inputs, sold = windows[0]
    assert list(inputs) == ["shop", "day", "area", "sold", "offer", "mask"]
    assert (inputs["shop"], inputs["area"], sold.tolist()) == ("s0", 0, [3, 4])
    assert inputs["sold"].tolist() == [0, 0, 0, 1, 2]
    assert inputs["offer"].tolist() == [0, 0, 0, 1, 2, 0, 1]
    assert inputs["mask"].tolist() == [False, False, True, True, True]
    trained, latest = everything(windows), windows.latest()
    assert not np.isnan(trained[1]).any()
    batch = everything(latest)
    assert batch.pop("shop") == latest.locate([0, 1, 2]).series.tolist() == ["s0", "s1", "s2"]
    for name, column in batch.items():
        assert (column.dtype, column.shape[1:]) == (inputs[name].dtype, inputs[name].shape)
    assert batch["sold"][:, -1].tolist() == [29, 129, 229]
    assert latest.locate(1, point=5).time == batch["day"][1, 5] == MONDAY + 30
    assert repr(latest.latest()) == repr(latest)


def test_where_the_mask_goes():
    x = np.arange(1, 4)
    padded, mask = np.array([0, 1]), np.array([False, True])
    assert_same(Windows(x, 2, min_size=1)[0], (padded, mask))
    assert_same(Windows(x, 2, horizon=1, min_size=1)[0], ((padded, mask), x[1:2]))
    assert_same(Windows((x, -x), 2, min_size=1)[0], (padded, -padded, mask))
    assert_same(Windows(Pair(x, -x), 2, min_size=1)[0], (Pair(padded, -padded), mask))
    assert_same(Windows({"a": (x,)}, 2, min_size=1)[0], {"a": (padded,), "mask": mask})
    assert_same(Windows(x, 2, min_size=2)[0], (x[:2], mask | True))


@pytest.mark.parametrize(
    ("column", "blank"),
    [
        (np.array(["a", "b", "c"]), ""),
        (np.array(["a", "b", "c"], object), None),
        (np.arange(3).astype("M8[D]"), datetime.date(1970, 1, 1)),
        (np.ones((3, 2), ">f4"), [0, 0]),
        (np.ones((3, 0)), []),
    ],
    ids=["text", "objects", "dates", "big-endian", "no features"],
)
@pytest.mark.parametrize("size", [2, 9])
def test_any_column_is_padded_even_if_no_window_is_whole(column, blank, size):
    for data in (column, [column, column]):
        windows, mask = ladle.Loader(Windows(data, size, min_size=1), 3).peek()
        assert windows.dtype == column.dtype and windows.flags.writeable
        assert windows[0].tolist() == [blank] * (size - 1) + column[:1].tolist()
        assert windows[2, -2:].tolist() == column[1:].tolist()
        assert mask.sum(axis=1).tolist() == [1, 2, min(size, 3)]


def test_the_columns_of_a_tuple_are_named_by_place():
    x = np.arange(4)
    (window, ahead) = Windows((x, x * 0 + 7, -x), 2, horizon=1, static=1, future=-1)[0]
    assert_same((window, ahead), ((x[:2], np.int64(7), -x[:3]), (x[2:3],)))
    assert_same(Windows((x, -x), 2, horizon=1, columns=[1], targets=0)[0], ((-x[:2],), x[2:3]))


def test_targets_are_by_default_what_is_not_known():
    windows = forecasting(shops(planned=2).assign(note=""), targets=None)
    assert list(windows[0][1]) == ["sold", "note"] and len(windows.latest()) == 3


def test_columns_choose_the_inputs_and_nothing_else_is_looked_at():
    data = {**shops(), "broken": object()}
    inputs, sold = forecasting(data, columns=["day"])[0]
    assert list(inputs) == ["day", "area", "offer", "mask"] and sold.tolist() == [3, 4]
    indexed = forecasting(shops().set_index(["shop", "day"]), static=["area", "shop"])
    assert indexed[-1][0]["shop"] == "s2"


STATICS = {
    "text": (["a", None], ["a", None]),
    "text with NA": (pd.array(["a", None], "string"), ["a", None]),
    "NumPy's text": (np.array(["a", "bcd"]), ["a", "bcd"]),
    "NaN": ([0.5, np.nan], np.array([0.5, np.nan])),
    "dates": (np.array([MONDAY, "NaT"], "M8[D]"), np.array([MONDAY, "NaT"], "M8[D]")),
    "vectors": (np.eye(2), np.eye(2)),
    "arrays as objects": (pd.Series(list(np.eye(2))), np.eye(2)),
    "objects": ([Decimal(1), Decimal(2)], [Decimal(1), Decimal(2)]),
}


@pytest.mark.parametrize("kind", STATICS)
def test_any_column_can_be_static(kind):
    values, expected = STATICS[kind]
    column = np.take(values, [0, 0, 1, 1], axis=0)
    data = {"x": range(4), "s": column.tolist() if isinstance(values, list) else column}
    assert_same(everything(Windows(data, 2, by=[0, 0, 1, 1], static="s"))["s"], expected)
    with pytest.raises(ValueError, match=r"(?s)column 's' varies .* in row 1 and .* in row 2\."):
        Windows(data, 2, static="s")


@pytest.mark.parametrize("row", [1, 2**17 - 1, 2**17, 2**17 + 1])
def test_a_static_column_is_checked_in_every_row(row):
    by = np.arange(2**17 + 4) >= 2**17 + 2
    area = (np.arange(len(by)) >= row) + by * 5
    with pytest.raises(ValueError, match=f"'area' .* 0 in row {row - 1} and 1 in row {row} of"):
        Windows({"area": area}, 1, by=by, static="area")


def test_planned_rows_may_leave_static_columns_empty():
    frame = shops(planned=2)
    frame["area"] = frame["area"].where(frame["sold"].notna())
    assert everything(forecasting(frame).latest())["area"].tolist() == [0, 10, 20]


def test_lost_series_are_counted_and_named():
    frame = shops([30] * 171 + [9] * 29)
    with pytest.warns(UserWarning, match="29 of 200 series .*'s171'.*24 more.*min_size") as caught:
        windows = forecasting(frame, min_size=None)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert windows.lost.tolist() == [f"s{n}" for n in range(171, 200)]
    with pytest.warns(UserWarning, match="29 of 200 series .* a smaller min_size"):
        forecasting(frame, min_size=8)
    assert not len(forecasting(frame, min_size=7).lost)


def test_counted_from_the_end_the_last_week_holds_every_series():
    frame, week = shops(range(22, 31)), MONDAY + 23
    options = {"size": 8, "shift": 7, "horizon": 7, "min_size": None}
    with pytest.warns(UserWarning, match=r'lacks 7 of the 9 series.*align="end"'):
        assert len(forecasting(frame, **options).split_at(week)[1].lost) == 7
    train, test = forecasting(frame, **options, align="end").split_at(week)
    assert test.locate(range(len(test))).series.tolist() == frame["shop"].unique().tolist()
    # What was known at the cut is what the test's forecasts are made from.
    assert_same(everything(train.latest()), everything(test)[0])


def test_shares_and_indices_leave_out_the_planned_rows():
    windows = forecasting(shops([22, 12], planned=5).drop(columns="day"), 2, time=None, min_size=1)
    assert everything(windows.split_at(-2)[1])[1].tolist() == [[28, 29], [128, 129]]
    train, test = windows.split([0.8, 0.2])
    assert (len(train), train.dropped, len(test)) == (22, 2, 6)
    assert everything(train.latest())["sold"][:, -1].tolist() == [24, 126]
    timed = forecasting(shops(planned=20))
    assert len(timed.split([0.5, 0.5])[1]) == pytest.approx(len(timed) / 2, abs=2)


def test_latest_says_which_series_it_lacks_and_why():
    frame = shops([30, 9, 17, 20], planned=2)
    frame = frame[(frame["shop"] != "s0") | (frame["day"] != MONDAY + 31)]
    frame = frame[(frame["shop"] != "s2") | (frame["day"] != MONDAY + 27)]
    message = r"lacks 2 of 4 series: 's0', 's2'\. For 1, .* 3 points.* For 1, .* add 2 rows"
    with pytest.warns(UserWarning, match=message):
        latest = forecasting(frame).latest()
    assert (latest.lost.tolist(), latest.dropped) == (["s0", "s2"], 2)


def test_the_rows_of_one_forecast_are_enough():
    served = forecasting(shops([12, 12], planned=2), min_size=None)
    expected = everything(forecasting(shops([30, 30], planned=2), min_size=None).latest())
    assert_same(everything(served.latest()), expected)
    with pytest.raises(ValueError, match="is empty"):
        ladle.Loader(served, 1)
    with pytest.raises(ValueError, match=r"enough only for latest\(\)"):
        served.split([0.5, 0.5])


def test_weekends_and_listed_holidays_are_no_gaps():
    days = pd.bdate_range("2024-12-09", "2025-01-10").drop(["2024-12-25", "2025-01-08"])
    points = np.arange(len(days))

    def stretches(workdays, days=days):
        windows = Windows(points[: len(days)], 1, time=days, workdays=workdays)
        return np.diff(as_reader(windows).segments()).tolist()

    assert stretches(True) == [12, 9, 2]
    assert stretches(np.busdaycalendar(holidays=["2024-12-25"])) == [21, 2]
    assert stretches(
        np.busdaycalendar("Sun Mon Tue Wed Thu", ["2024-12-24"]), days.shift(-1, "D")
    ) == [21, 2]
    sometimes = pd.bdate_range("2024-01-01", periods=9, freq="C", weekmask="Mon Wed Fri").delete(4)
    assert stretches(np.busdaycalendar("Mon Wed Fri"), sometimes) == [4, 4]


ZONED = {
    "pandas": lambda times: pd.Series(times),
    "an index": lambda times: times,
    "pandas on arrow": lambda times: pa.chunked_array([times]).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "polars": lambda times: pl.from_pandas(pd.Series(times)),
    "arrow": lambda times: pa.chunked_array([times]),
    "objects": lambda times: list(times.to_pydatetime()),
}


@pytest.mark.parametrize("kind", ZONED)
@pytest.mark.parametrize("zone", ["Pacific/Auckland", "America/Los_Angeles"])
def test_the_weekday_is_that_of_the_times_own_zone(kind, zone):
    # Both zones change their clocks on a weekend in these weeks.
    hours = pd.date_range("2024-09-23", "2024-11-06", freq="h", tz=zone)
    hours = hours[hours.day_of_week < 5].delete(500)
    windows = Windows(np.arange(len(hours)), 1, time=ZONED[kind](hours), workdays=True)
    assert as_reader(windows).segments().tolist() == [0, 500, len(hours)]


def test_opening_hours_need_max_step_for_the_nights():
    hours = pd.date_range("2024-01-01", "2024-01-20", freq="h")
    hours = hours[
        (hours.day_of_week < 5) & (hours.hour >= 9) & (hours.hour < 17) & (hours.day != 17)
    ]
    windows = Windows(np.arange(len(hours)), 1, time=hours, max_step=17 * HOUR, workdays=True)
    assert as_reader(windows).segments().tolist() == [0, 12 * 8, 14 * 8]


@every_worker
def test_workers(workers):
    windows = forecasting(shops(planned=2), static=["shop", "area"], shift=3, align="end")
    for source in (windows, windows.latest()):
        with ladle.Loader(source, 4, shuffle=True, workers=workers) as loader:
            assert_same(list(loader), list(ladle.Loader(source, 4, shuffle=True)))


@pytest.mark.parametrize(
    "options",
    [
        {"order": ladle.Runs()},
        {"order": ladle.Runs("all")},
        {"order": ladle.Lanes()},
        {"shuffle": True, "draws": ladle.Draws(2)},
        {"shuffle": True, "cache": ladle.Cache("1MB"), "prepare": tuple},
        {"shuffle": True, "echo": ladle.Echo(2), "shard": ladle.Shard(1, 2)},
    ],
    ids=lambda options: repr(list(options.values())[-1]),
)
def test_every_way_of_loading_gives_the_same_windows(options):
    windows = forecasting(shops(planned=2))
    whole, loader = everything(windows), ladle.Loader(windows, 4, **options)
    for batch in itertools.chain(loader.batches(), loader.batches()):
        assert_same(batch.data, map_leaves(lambda own, ids=batch.ids: own[ids], whole))
        if batch.draws is not None:
            assert_same(batch.draws, map_leaves(lambda own, ids=batch.draw_ids: own[ids], whole))


def test_lanes_take_every_point_once_when_padded_and_counted_from_the_end():
    windows = Windows([np.arange(1, 8), np.arange(11, 13)], 3, 3, min_size=1, align="end")
    batches = list(ladle.Loader(windows, 1, order=ladle.Lanes()).batches())
    chunks = [batch.data[0][0].tolist() for batch in batches]
    assert chunks == [[0, 0, 1], [2, 3, 4], [5, 6, 7], [0, 11, 12]]
    assert [batch.resets[0] for batch in batches] == [True, False, False, True]


def test_they_join_other_sources_on_the_fast_path():
    one, other = (forecasting(shops(own, 2), static="shop").latest() for own in ([30], [9, 17]))
    both = ladle.Concat([one, other])
    assert as_reader(both).traits.layout is not None
    assert everything(both)["shop"] == ["s0", "s0", "s1"]
    assert_same(everything(pickle.loads(pickle.dumps(other))), everything(other))
    assert len(ladle.Loader(ladle.Mix([one, other]), 3).peek()["shop"]) == 3


def test_writing_to_a_batch_changes_no_other():
    data = {"x": np.arange(9), "s": np.ones((9, 2))}
    windows = Windows(data, 3, static="s", min_size=1)
    expected = everything(windows)
    for options in ({}, {"order": ladle.Runs()}, {"prepare": dict}):
        for batch in ladle.Loader(windows, 2, **options):
            for column in batch.values():
                column[...] = 0
    assert_same(everything(windows), expected)


def test_a_batch_costs_no_python_for_each_sample():
    windows = forecasting(shops([30, 9, 17] * 20, planned=2), static=["shop", "area"])
    gather, calls = as_reader(windows).gatherer(), []
    for size in (40, 800):
        calls.append(0)
        sys.setprofile(lambda *_: calls.append(calls.pop() + 1))
        try:
            batch = gather(np.arange(size))
        finally:
            sys.setprofile(None)
        assert not batch[0]["mask"].all() and all(len(own) == size for own in leaves(batch))
    assert calls[0] == calls[1]


def test_no_option_copies_the_data():
    rows = 4_000_000
    data = {"y": np.zeros(rows), "x": np.zeros(rows), "k": np.arange(rows) // 10**6}
    data["y"][-8:] = np.nan
    tracemalloc.start()
    windows = Windows(data, 128, 1, 1, 8, "k", static="k", future="x", min_size=1, align="end")
    with warnings.catch_warnings(action="ignore"):
        for source in (windows, windows.latest()):
            ladle.Loader(source, 128, shuffle=True).peek()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * rows


def test_states_and_caches_tell_the_options_apart():
    # With values all alike, only the options can tell these apart.
    days = np.delete(MONDAY + np.arange(33), [9, 20])
    data = {"a": np.ones(31), "b": np.ones(31)}

    def make(**options):
        return Windows(
            data, 3, **{"shift": 2, "horizon": 1, "time": days, "targets": "a"} | options
        )

    kinds = [
        make(),
        make(align="end"),
        make(static="b"),
        make(future="b"),
        make(columns=["b"]),
        make(min_size=3),
        make(min_size=2),
        make(workdays=np.busdaycalendar("1111111", [MONDAY + 9])),
        make(workdays=np.busdaycalendar("1111111", [MONDAY + 20])),
        make().latest(),
        make(min_size=2).latest(),
        make().split_at(MONDAY + 16)[0].latest(),
        *make(align="end").split_at(MONDAY + 16),
    ]
    assert len(set(map(fingerprint, map(as_reader, kinds)))) == len(kinds)
    assert len({content_key(windows, "") for windows in kinds}) == len(kinds)
    assert len(kinds[0]) == len(kinds[1])
    with pytest.raises(ladle.StateError):
        ladle.Loader(kinds[1], 2).load_state_dict(ladle.Loader(kinds[0], 2).state_dict())
    # Both are stored on users' disks, so neither may ever change.
    windows = forecasting(shops(planned=2), shift=2, align="end")
    stored = [
        (fingerprint(as_reader(one)), content_key(one, "")) for one in (windows, windows.latest())
    ]
    assert stored == [
        (1242223488, "d6915a3e277f3e1809fc1af3a1a771a6"),
        (1017037441, "32f61d7068d6230cce330b3f9a6c05b9"),
    ]


X, DAYS = np.arange(6), MONDAY + np.arange(6)
REFUSALS = [
    (lambda: Windows(X, 2, min_size=3), "min_size is 3, and size is 2"),
    (lambda: Windows(X, 2, min_size=0), "min_size is 0"),
    (lambda: Windows(X, 9, min_size=7), "spans 7 points.*smaller min_size"),
    (lambda: Windows(X, 9), "pass min_size"),
    (lambda: Windows({"mask": X}, 2, min_size=1), "adds the key 'mask'"),
    (lambda: Windows(X, 2, align="right"), "align is 'right'"),
    (lambda: Windows(X, 2, 3, horizon=1).split_at(-1, 9), "Part 3 .* or pass align"),
    (lambda: Windows(np.ones((6, 2)), 2, static=0), "static picks among separate columns"),
    (lambda: Windows((X, X), 2, static=2), r"static is \[2\], and a window has 2 columns"),
    (lambda: Windows({"a": X}, 2, static="b"), r"static names 'b'.* the columns \['a'\]"),
    (lambda: Windows({"a": X}, 2, static={"a": 1}), "Give the name of a column"),
    (lambda: Windows({"a": X}, 2, static=X * 0), "each once"),
    (lambda: Windows({"a": X}, 2, columns=[]), "columns is empty"),
    (lambda: Windows({"a": X}, 2, horizon=1, columns="a", targets="b"), "targets names 'b'"),
    (lambda: Windows({"a": X}, 2, future="a"), "future is 'a', and horizon is 0"),
    (lambda: Windows({"a": X}, 2, horizon=1, future="a"), "none is left to forecast"),
    (lambda: forecasting(shops(), future=["sold"]), "'sold' .* would hold the answer"),
    (lambda: forecasting(shops(), future="area"), "both static and future"),
    (lambda: forecasting(shops(), static="sold"), "both static and targets"),
    (lambda: forecasting(shops(), static="offer", future=None), "'offer' varies.* series 's0'"),
    (lambda: forecasting(shops()).latest(), "lacks 3 of 3 series.* NaN for the targets"),
    (lambda: forecasting(shops().assign(sold=np.nan)), "unbroken stretch of data has 0"),
    (lambda: Windows(X, 2).latest().split_at(3), "Split first"),
    (lambda: Windows(X, 2, horizon=1).latest().locate(0, point=2), "follows point=-1"),
    (lambda: Windows(X, 2, workdays=True), "workdays needs a clock"),
    (lambda: Windows(X, 2, time=X, workdays=True), "time holds int64"),
    (lambda: Windows(X, 2, time=X.astype("M8[M]"), workdays=True), "tells the day"),
    (lambda: Windows(X, 2, time=DAYS, workdays=["2024-12-25"]), "np.busdaycalendar"),
]


@pytest.mark.parametrize(("make", "message"), REFUSALS, ids=[pair[1] for pair in REFUSALS])
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
