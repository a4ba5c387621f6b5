"""A value arrives as it was stored, or Ladle says what it would lose."""

import datetime
import enum
import warnings
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from support import Calls, assert_same, every_worker, records
from support.effort import examples

import ladle
from ladle import Loader

BIG, HUGE = 2**60 + 1, 2**63 + 1
FAR, FINE = np.datetime64("2500-01-01"), np.datetime64(1, "ns")
HIDDEN = np.ma.masked_equal([1.0, -9.0], -9.0)
Flag = enum.IntEnum("Flag", {"LOW": 1, "HIGH": HUGE})


def batch_of(source, **options):
    with Loader(source, len(source), **options) as loader:
        return loader.peek()


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([[HUGE, 1], [2, 3]], "u8"),
        ([[[HUGE], [1]], [[2], [3]]], "u8"),
        ([[HUGE, 1], [-2, 3]], object),
        ([[2**70, 1], [2, 3]], object),
        ([[np.uint64(BIG), -1]], "i8"),
        ([np.int64(-BIG), np.uint64(BIG)], "i8"),
        ([HUGE, True], "u8"),
        ([Flag.LOW, Flag.HIGH], "u8"),
        ([2**70, 0.5], object),
        ([2**60, 0.5, True], "f8"),
        ([[2**60, 0.5]], "f8"),
        ([np.bytes_(b"a\0"), np.bytes_(b"b")], object),
        ([np.datetime64("2024-01-01"), np.datetime64(1, "ms")], "M8[ms]"),
        ([np.timedelta64(1, "h"), np.timedelta64(1, "s")], "m8[s]"),
    ],
)
def test_mixed_kinds_keep_their_values(rows, dtype):
    batch = batch_of(rows)
    assert batch.dtype == dtype
    assert (list(batch) if batch.dtype.kind in "Mm" else batch.tolist()) == rows


@pytest.mark.parametrize("rows", [[Decimal("0.1")] * 2, [Fraction(1, 3)] * 2, ["a\0", "b"]])
def test_objects_are_listed(rows):
    assert_same(batch_of(rows), rows)


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (0.5, BIG, f"{BIG} would change as float64"),
        (0.5, 2**63 - 1, "would change as float64"),
        (1j, BIG, "would change as complex128"),
        ([0.5, 1.0], [BIG, 0.5], "would change as float64"),
        (np.ones(2, "f4"), np.array([1, BIG]), "would change as float64"),
        (np.array([1]), np.array(["1"]), "No one type"),
        (np.array([b"a"]), np.array(["a"]), "No one type"),
        (np.timedelta64(1, "s"), 1, "No one type"),
        (np.ones(1, "m8[D]"), np.ones(1, "m8[M]"), "No one type"),
        (FINE, FAR, "2500-01-01 would change"),
        (np.array([FINE]), np.array([FAR]), "2500-01-01 would change"),
        (np.zeros(1, [("a", "f8")]), np.array([(BIG,)], [("a", "i8")]), "would change"),
        (np.ones(2), HIDDEN, "mask"),
        (1.0, np.ma.masked, "mask"),
        ([1.0, 2.0], [1.0, np.ma.masked], "mask"),
        ([[1.0, 2.0]] * 2, [[1.0, 2.0], HIDDEN], "mask"),
        ([np.ones(2), 1], [HIDDEN, 1], "mask"),
        (1, Decimal(1), "do not stack"),
    ],
)
@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
def test_a_value_that_would_change_is_refused(usual, odd, message, workers):
    with Loader([{"x": x} for x in [usual] * 5 + [odd]], 3, workers=workers) as loader:
        loop = iter(loader)
        next(loop)
        with pytest.raises(ladle.SampleError, match=message) as caught:
            next(loop)
    assert caught.value.id == 5 and "sample['x']" in str(caught.value)


def test_records_on_workers():
    table = np.array([(1, 0.5), (2, 1.5)], [("a", "i4"), ("b", "f8")])
    for rows in (table[:, None], [np.array(record) for record in table]):
        batch = batch_of([{"x": (row, 1)} for row in rows], workers=ladle.Threads(1))
        assert_same(batch["x"][0].ravel(), table)


def test_masks():
    assert_same(batch_of([np.ma.array([1.0, 2.0], mask=False)]), np.array([[1.0, 2.0]]))
    assert batch_of([HIDDEN], collate=np.ma.stack).mask.tolist() == [[False, True]]
    pytest.importorskip("torch")
    with pytest.raises(ladle.LadleError, match="mask would be lost"):
        batch_of([HIDDEN], collate=np.ma.stack, to="torch")


numbers = st.sampled_from(
    [1, -1, True, 0.5, BIG, HUGE, 2**70, np.uint64(BIG), np.int8(3), np.float32(0.25)]
)
cells = [numbers, st.lists(numbers, min_size=2, max_size=2), numbers.map(lambda n: np.array([n]))]
cells += [st.sampled_from([np.ones(1, ">f4"), np.ones(1, "<f4"), np.array([BIG], ">i8")])]


@seed(0)
@settings(max_examples=examples(40, thorough=3000), deadline=None)
@given(
    st.one_of(
        [st.lists(st.tuples(one, st.integers(1, 6)), min_size=1, max_size=4) for one in cells]
    ),
    st.integers(1, 4),
)
@example([([0.5, 2**70], 1), ([1, 1], 1)], 2)
def test_every_route_gives_the_stored_values(stretches, size):
    rows = [value for value, count in stretches for _ in range(count)]

    def batches(**options):
        found = []
        with Loader(rows, size, **options) as loader:
            try:
                found.extend(loader.batches())
            except ladle.SampleError as error:
                return found, error.id
        return found, None

    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return value.tolist() if hasattr(value, "tolist") else value

    inline, fault = batches()
    echoed = batches(echo=ladle.Echo(2, buffer=32))[0] if len(rows) >= size else []
    for batch in inline + echoed:
        assert batch.data.tolist() == [plain(rows[index]) for index in batch.ids]
    for options in ({"workers": ladle.Threads(2)}, {"cache": ladle.Cache("1MB")}):
        other, other_fault = batches(**options)
        assert other_fault == fault
        assert_same([batch.data for batch in other], [batch.data for batch in inline])


def test_concat_of_different_types():
    whole = ladle.Concat([np.array([-1, BIG]), np.array([BIG + 2], "u8")])
    assert_same(batch_of(whole), np.array([-1, BIG, BIG + 2]))
    for parts in ([np.array([BIG]), np.array([0.5])], [np.array([FAR]), np.array([FINE])]):
        with pytest.raises(ladle.SampleError, match=r"In sample 0.*would change"):
            batch_of(ladle.Concat(parts))


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_npy_files_in_different_units(tmp_path, save):
    save(tmp_path / "a", np.array([FINE]))
    save(tmp_path / "b", np.array(["2024-01-01"], "M8[D]"))
    batch = batch_of(ladle.Npy(tmp_path))
    assert list(batch if save is np.save else batch["arr_0"]) == [FINE, np.datetime64("2024-01-01")]
    save(tmp_path / "c", np.array([FAR]))
    with pytest.raises(ladle.FormatError, match=r"c\.np.*2500-01-01 does not fit"):
        batch_of(ladle.Npy(tmp_path))


def test_npy_durations_that_no_unit_holds(tmp_path):
    for unit in "DM":
        np.save(tmp_path / unit, np.ones(1, f"m8[{unit}]"))
    with pytest.raises(ladle.FormatError, match="No unit holds both"):
        ladle.Npy(tmp_path)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_npy_version_3(tmp_path, save):
    table = np.array([(1, 2.5), (3, 4.5)], [("温度\\", "i4"), ("é😀", "f8")])
    with warnings.catch_warnings(action="ignore"):
        save(tmp_path / "a", table)
    batch = batch_of(ladle.Npy(tmp_path))
    assert_same(batch if save is np.save else batch["arr_0"], table)


def test_npy_version_3_with_an_endless_header(tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\3\0\xff\xff\xff\xff" + b" " * 50_000)
    with pytest.raises(ladle.FormatError, match="10,000 characters"):
        ladle.Npy(tmp_path)


def test_windows_keep_their_values():
    assert ladle.Windows([HUGE, 1, 2], 2)[0].tolist() == [HUGE, 1]
    with pytest.warns(UserWarning, match="2 of 3 series are lost"):
        assert len(ladle.Windows(np.arange(4), 2, by=[HUGE, HUGE + 1, 1, 1])) == 1
    assert len(ladle.Windows(np.arange(4), 2, by=[1, 1, "1", "1"])) == 2
    assert ladle.Windows([np.array([1, 2]), np.array([0.5, 1])], 2)[0].tolist() == [1, 2]
    clock = 2**60 + np.arange(-4, 4)
    early, _ = ladle.Windows(np.arange(8), 1, time=clock).split_at(float(2**60))
    assert len(early) == 4


@pytest.mark.parametrize(
    ("data", "time"),
    [
        ([BIG, 0.5], None),
        ([1.0, np.ma.masked], None),
        ([np.array([0.5]), np.array([BIG])], None),
        ([np.array([BIG], "u8"), np.array([1])], None),
        ([np.ones(1), np.ones(1)], [np.array([FAR]), np.array([FINE])]),
        ([np.ones(1), np.ones(1)], [np.array([BIG]), np.array([0.5])]),
        (np.ones(2), [FAR, FINE]),
    ],
)
def test_windows_refuse_what_would_change(data, time):
    with pytest.raises(ValueError, match=r"would change|mask"):
        ladle.Windows(data, 1, time=time)


def test_windows_refuse_times_beyond_the_clock():
    times = np.arange(4).astype("M8[ns]")
    with pytest.raises(ValueError, match="no one unit"):
        ladle.Windows(np.ones(4), 1, time=times).split_at("2600")
    with pytest.raises(ValueError, match="no one unit"):
        ladle.Windows(np.ones(4), 1, time=times, max_step=datetime.timedelta(days=200_000))


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_large_integers_beside_a_null(library):
    module = pytest.importorskip(library)
    make = {
        "pandas": lambda values: module.Series(values, dtype="Int64"),
        "polars": lambda values: module.Series(values),
        "pyarrow": lambda values: module.chunked_array([values]),
    }[library]
    assert ladle.Windows(make([2**60, None]), 2)[0][0] == 2**60
    with pytest.raises(ValueError, match=f"{BIG} would change"):
        ladle.Windows(make([BIG, None]), 2)


def test_labels_that_differ_stay_apart():
    def ids(labels):
        return (
            Loader(np.arange(12), 6, order=ladle.ClassBalanced(labels, per_class=2)).peek().tolist()
        )

    codes = [0] * 9 + [1, 1, 2]
    for names in ([1, HUGE, HUGE + 1], [b"a", b"a\0", b"b"], [1, 2, "a"]):
        assert ids([names[code] for code in codes]) == ids(codes)
    with pytest.raises(TypeError, match="one type"):
        ladle.ClassBalanced([1, "1"], per_class=1)
    with pytest.raises(ValueError, match=r"labels .*mask"):
        ladle.ClassBalanced(HIDDEN, per_class=1)
    with pytest.raises(ValueError, match=r"lengths\[0\] is"):
        ladle.Buckets([HUGE, 1])


def test_groups_that_differ_stay_apart():
    parts = ladle.split(np.arange(3), [1, 1, 1], groups=[1, HUGE, HUGE + 1])
    assert list(map(len, parts)) == [1, 1, 1]
    with pytest.raises(ValueError, match=r"stratify .*mask"):
        ladle.split(np.arange(2), [1, 1], stratify=HIDDEN)


def test_jax_says_once_that_it_rounds_large_floats():
    pytest.importorskip("jax")
    batch_of(np.array([0.1, 2.0**30, np.nan, np.inf, 0]), to="jax")
    for value in (2.0**24 + 1, 1e300, 1e-60):
        with pytest.warns(UserWarning, match="jax_enable_x64") as caught, np.errstate(all="ignore"):
            list(Loader(np.full(6, value), 2, to="jax"))
        assert len(caught) == 1


def test_tfrecord_floats_that_a_narrower_type_changes(tmp_path):
    path = tmp_path / "a.tfrecord"
    path.write_bytes(b"".join(records.record(records.example({"x": x})) for x in (0.1, 2049.0)))
    source = ladle.TFRecords(path, {"x": {"dtype": "float16"}})
    assert source[0]["x"] == np.float16(0.1)
    with pytest.warns(UserWarning, match="above 2,048.*feature 'x'"):
        assert source[1]["x"] == 2048


def test_a_tensorflow_signature_does_not_wrap():
    tf = pytest.importorskip("tensorflow")
    from ladle.tensorflow import dataset

    narrow = dataset(Loader(np.array([1, BIG]), 1), signature=tf.TensorSpec([None], tf.int32))
    with pytest.raises((ValueError, tf.errors.OpError), match=f"{BIG}, which would change"):
        list(narrow)


def nested(depth, wrap=lambda inner: (inner,)):
    sample = 1
    for _ in range(depth):
        sample = wrap(sample)
    return sample


def odd_at_five(kind, index):
    if index != 5:
        return {"x": 1}
    if kind == "itself":
        sample = []
        sample += [sample, sample]
        return {"x": sample}
    return {"x": nested(kind, lambda inner: {"x": inner})}


@every_worker
def test_samples_at_the_limit_of_depth(workers):
    with Loader([nested(100)] * 4, 2, workers=workers) as loader:
        for batch in loader:
            for _ in range(100):
                (batch,) = batch
            assert batch.tolist() == [1, 1]
    with pytest.raises(ladle.SampleError, match="Sample 0 is nested more than 100"):
        batch_of([nested(101)], workers=workers)


@pytest.mark.parametrize("kind", [100, 5000, "itself"])
@pytest.mark.parametrize("workers", [0, ladle.Threads(2)])
@pytest.mark.parametrize(
    "options", [{}, {"collate": list}, {"prepare": dict}, {"echo": ladle.Echo(2, buffer=16)}]
)
def test_samples_past_the_limit_of_depth(kind, workers, options):
    samples = [odd_at_five(kind, index) for index in range(8)]
    with Loader(samples, 1, workers=workers, **options) as loader:
        loader.state_dict()
        with pytest.raises(ladle.SampleError, match="more than 100 levels"):
            list(loader)


def test_lists_of_numbers_with_more_axes_than_numpy_has():
    assert batch_of([nested(63, lambda inner: [inner])]).ndim == 64
    with pytest.raises(ladle.SampleError, match="64 axes, and the limit is 63"):
        batch_of([nested(64, lambda inner: [inner])], workers=ladle.Threads(1))


def test_a_source_that_contains_itself():
    source = {}
    source["x"] = source
    with pytest.raises(ValueError, match="more than 100 levels"):
        Loader(source, 1)


@pytest.mark.parametrize("kind", [5000, "itself"])
def test_deep_samples_in_a_process(kind):
    def sample(index):
        value = [] if index == 5 else 1
        if index == 5 and kind == "itself":
            value += [value, value]
        for _ in range(kind if index == 5 and kind != "itself" else 0):
            value = [value]
        return value

    with Loader(Calls(8, sample), 1, workers=ladle.Processes(1)) as loader:
        loop = iter(loader)
        assert [next(loop).tolist() for _ in range(5)] == [[1]] * 5
        with pytest.raises(ladle.SampleError, match="more than 100 levels") as caught:
            next(loop)
    assert caught.value.id == 5
