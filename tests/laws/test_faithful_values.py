"""Faithful values: a table's rows arrive as pyarrow reads them, in a form fixed by their type."""

import datetime
import decimal
import functools
import math
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support.arrow_files import write_arrow
from support.effort import examples

import ladle

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NUMBERS = [pa.bool_(), pa.int8(), pa.uint16(), pa.int32(), pa.int64(), pa.uint64()]
NUMBERS += [pa.float32(), pa.float64()]
TIMES = [pa.date32(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")]
TIMES += [pa.timestamp("ms", "Asia/Tokyo"), *map(pa.timestamp, UNITS), *map(pa.duration, UNITS)]
OTHERS = [pa.null(), pa.string(), pa.large_string(), pa.binary(), pa.string_view()]
OTHERS += [pa.decimal128(7, 2), pa.decimal128(38, 0), pa.decimal128(30, 10)]
OTHERS += [pa.dictionary(pa.int32(), pa.string())]
WIDER = {pa.int8(): pa.int32(), pa.float32(): pa.float64(), pa.string(): pa.large_string()}
WIDER |= {pa.timestamp("ms"): pa.timestamp("ns"), pa.duration("s"): pa.duration("us")}


def containers(inner):
    return st.one_of(
        inner.map(pa.list_),
        inner.map(pa.large_list),
        inner.map(lambda kind: pa.list_(kind, 2)),
        st.lists(inner, min_size=1, max_size=3).map(lambda own: pa.struct(zip("xyz", own))),  # noqa: B905
        inner.map(lambda kind: pa.map_(pa.string(), kind)),
    )


LEAVES = st.one_of(*map(st.sampled_from, (NUMBERS, NUMBERS[2:5], TIMES, OTHERS)))
TYPES = st.one_of(LEAVES, containers(LEAVES), st.recursive(LEAVES, containers, max_leaves=4))


def value_of(kind, rng, gaps, length, large):
    """Make one value. `gaps` is the chance of a null, and `length` that of all lists, if any."""
    types, again = (
        pa.types,
        functools.partial(value_of, rng=rng, gaps=gaps, length=length, large=large),
    )
    if types.is_null(kind) or (rng.random() < gaps and not types.is_fixed_size_list(kind)):
        return None
    if types.is_struct(kind):
        return {field.name: again(field.type) for field in kind}
    if types.is_map(kind):
        return [(key, again(kind.item_type)) for key in "ab"[: rng.integers(3)]]
    if types.is_nested(kind):
        count = getattr(kind, "list_size", None) or length or rng.integers(3)
        return [again(kind.value_type) for _ in range(count)]
    number = int(rng.integers(100))
    if types.is_integer(kind):
        top = int(np.iinfo(kind.to_pandas_dtype()).max)
        return top - number if large and number % 2 else number
    if types.is_decimal(kind):
        number += 10**20 * (large and kind.precision > 20)
        return decimal.Decimal(number).scaleb(-min(kind.scale, 2))
    if types.is_time(kind):
        return datetime.time(number % 24, second=number % 60)
    if types.is_temporal(kind):
        return number * 1001
    if types.is_boolean(kind) or types.is_floating(kind):
        return number % 2 == 0 if types.is_boolean(kind) else number / 4
    return b"%d\0" % number if types.is_binary(kind) else f"é{number % 3}"


def varied(kind, rng):
    """Return a type that another shard might give the same column."""
    if pa.types.is_struct(kind):
        kept = list(kind)[: kind.num_fields - (kind.num_fields > 1 and rng.random() < 0.5)]
        return pa.struct([(field.name, varied(field.type, rng)) for field in kept])
    return (
        pa.list_(varied(kind.value_type, rng)) if pa.types.is_list(kind) else WIDER.get(kind, kind)
    )


@st.composite
def shards(draw, differing):
    """Tables with the same columns. Some are empty, and with `differing` their types vary."""
    kinds = draw(st.lists(TYPES, min_size=1, max_size=3))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    habits = [(rng.choice([0, 0.3]), rng.choice([0, 0, 1, 2]), rng.random() < 0.15) for _ in kinds]
    tables = []
    for rows in rng.permutation([rng.integers(2, 6), *rng.integers(4, size=2)]):
        columns = {}
        for name, kind, habit in zip("abc", kinds, habits, strict=False):
            if differing and rng.random() < 0.4:
                kind = varied(kind, rng) if rows and rng.random() < 0.8 else pa.null()
            columns[name] = pa.array([value_of(kind, rng, *habit) for _ in range(rows)], kind)
        tables.append(pa.table(columns))
    return tables


def as_parquet(tables, folder, statistics=True):
    for number, table in enumerate(tables):
        path = folder / f"{number}.parquet"
        # pyarrow cannot cut a record of string views into row groups.
        rows = None if "string_view" in str(table.schema) else 2
        try:
            pq.write_table(table, path, row_group_size=rows, write_statistics=statistics)
        except pa.ArrowNotImplementedError:
            assert rows is None  # pyarrow 18 cannot write string views at all.
            return None
        read, written = (str(own.types) for own in (pq.read_schema(path), table.schema))
        if read.count("duration") < written.count("duration"):
            tables[number] = pq.read_table(path)  # pyarrow 18 reads those in a map as integers.
    return ladle.Parquet(folder)


def as_arrow_files(tables, folder, window="1B"):
    """With the default window, the files are mapped wherever their types allow it."""
    for number, table in enumerate(tables):
        write_arrow(folder / f"{number}.arrow", table, rows=2, footer=number == 1)
    return ladle.open(folder, shuffle_window=window)


def as_pandas(tables, folder):
    import pandas as pd

    return pa.concat_tables(tables).to_pandas(types_mapper=pd.ArrowDtype)


def as_polars(tables, folder):
    import polars

    # Polars has types of its own, so what it holds is what must arrive.
    try:
        frame = polars.from_arrow(pa.concat_tables(tables))
    except polars.exceptions.PanicException:  # It cannot take in every table.
        return None
    tables[:] = [frame.to_arrow()]
    return frame


def as_hugging_face(tables, folder):
    import datasets

    try:
        dataset = datasets.Dataset(pa.concat_tables(tables), fingerprint="0")
    except ValueError:  # It has no maps, for one.
        return None
    tables[:] = [dataset.data.table]
    return dataset


# For each kind of table: how to make it from shards, and whether their types may differ.
KINDS = {
    "parquet": (as_parquet, True),
    "parquet without statistics": (functools.partial(as_parquet, statistics=False), True),
    "arrow files": (functools.partial(as_arrow_files, window="1MiB"), True),
    "mapped arrow files": (as_arrow_files, False),
    "arrow": (lambda tables, folder: pa.concat_tables(tables), False),
    "concat": (lambda tables, folder: ladle.Concat([pa.table(own) for own in tables]), True),
    "pandas": (as_pandas, False),
    "polars": (as_polars, False),
    "hugging face": (as_hugging_face, False),
}
ROUTES = [
    {},
    {"workers": ladle.Threads(2)},
    {"last": "pad", "on_error": "replace"},
    {"cache": ladle.Cache("1MiB")},
    {"echo": ladle.Echo(2, buffer=16), "workers": ladle.Threads(1)},
    {"beside": True},
]


def missing(value):
    if isinstance(value, (np.datetime64, np.timedelta64)):
        return bool(np.isnat(value))
    return value is None or (isinstance(value, (float, np.floating)) and math.isnan(value))


def nanoseconds(time):
    if hasattr(time, "to_numpy"):
        time = time.to_numpy()
    elif isinstance(time, datetime.datetime) and time.tzinfo:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(time, (datetime.date, datetime.timedelta)):
        time = np.datetime64(time) if isinstance(time, datetime.date) else np.timedelta64(time)
    unit = np.datetime_data(time.dtype)[0]
    return int(time.astype(np.int64)) * (86_400 * 10**9 if unit == "D" else UNITS[unit])


def assert_value(got, stored, padded, rounded):
    """Compare an entry with what pyarrow reads. `rounded` is whether Ladle has warned."""
    again = functools.partial(assert_value, padded=False, rounded=rounded)
    if isinstance(got, dict):
        assert set(stored or ()) <= set(got)
        for name, own in got.items():
            assert_value(own, (stored or {}).get(name), padded, rounded)
    elif padded and isinstance(got, np.ndarray):
        stored = stored or []
        again(got[: len(stored)], stored)
        assert not got[len(stored) :].any()
    elif stored is None:
        assert missing(got)
    elif isinstance(stored, (list, tuple)):
        for pair in zip(got, stored, strict=True):
            again(*pair)
    elif isinstance(stored, (datetime.date, datetime.timedelta)):
        assert nanoseconds(got) == nanoseconds(stored)
    elif isinstance(stored, decimal.Decimal) and not isinstance(got, decimal.Decimal):
        assert rounded or decimal.Decimal(f"{got:.15g}") == stored
    else:
        assert (got.item() if isinstance(got, np.generic) else got) == stored


def entry(column, row, rows):
    if isinstance(column, dict):
        return {name: entry(own, row, rows) for name, own in column.items()}
    assert len(column) == rows
    return column[row]


def form(column, padded):
    if isinstance(column, dict):
        return tuple((name, form(own, padded)) for name, own in column.items())
    if isinstance(column, list):
        return list
    return column.dtype, column.ndim, column.shape[1 + padded :]


def check(kind, tables, padded, route):
    options = dict(route, collate=ladle.Pad() if padded else None)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        forms = set()
        try:
            if (source := KINDS[kind][0](tables, Path(folder))) is None:
                return
            stored = [row for table in tables for row in table.to_pylist()]
            beside = options.pop("beside", False)
            source = (source, range(len(stored))) if beside else source
            with ladle.Loader(source, 2, shuffle=True, **options) as loader:
                batches = list(loader.batches())
        except (ValueError, ladle.LadleError) as error:
            # The one refusal: a whole number that float64 would round, beside a missing value.
            assert "float64" in str(error) and large_beside_gaps(tables), error
            return
    rounded = any("more digits than float64" in str(warning.message) for warning in told)
    for batch in batches:
        for part in (batch, *batch.microbatches(1)):
            data = part.data[0] if beside else part.data
            for row, index in enumerate(part.ids):
                assert_value(entry(data, row, len(part)), stored[index], padded, rounded)
            forms.add(form(data, padded))
    assert len(forms) == 1
    if "on_error" not in route and "echo" not in route:
        assert sorted(np.concatenate([batch.ids for batch in batches])) == list(range(len(stored)))


def large_beside_gaps(tables):
    spelled = [
        str([table[name].to_pylist() for table in tables]) for name in tables[0].column_names
    ]
    lacks = len({table.schema for table in tables}) > 1
    return any(
        (lacks or "None" in own) and ("92233720368" in own or "18446744073" in own)
        for own in spelled
    )


def seeded(usual):
    own = settings(
        max_examples=examples(usual, thorough=20 * usual),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(0)(own(test))


@pytest.mark.parametrize("kind", KINDS)
@seeded(50)
@given(data=st.data(), padded=st.booleans(), route=st.sampled_from(ROUTES))
def test_each_row_arrives_as_stored_in_one_form(kind, data, padded, route):
    check(kind, data.draw(shards(KINDS[kind][1])), padded, route)


@pytest.mark.parametrize("padded", [False, True], ids=["plain", "padded"])
@pytest.mark.parametrize("kind", ["parquet", "arrow", "hugging face"])
def test_in_processes(kind, padded):
    """A process is slow to start, so one table has many types."""
    rng = np.random.default_rng(0)
    leaves = [pa.int32(), pa.float32(), pa.string(), pa.timestamp("us"), pa.decimal128(7, 2)]
    kinds = [*leaves, *map(pa.list_, leaves)]
    if kind != "arrow":
        kinds += [pa.struct(zip("abcdefghij", kinds, strict=True))]
        kinds += list(map(pa.list_, kinds[5:]))
    else:
        kinds = kinds[:7]  # These are read by column.
    columns = {
        f"c{number}": pa.array([value_of(own, rng, 0.2, 0, False) for _ in range(9)], own)
        for number, own in enumerate(kinds)
    }
    check(kind, [pa.table(columns)], padded, {"workers": ladle.Processes(1)})
