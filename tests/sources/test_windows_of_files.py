"""Windows over paths, readers and their wrappers, which must equal those over a frame."""

import pickle

import numpy as np
import pandas as pd
import pytest
from support import assert_same
from support.records import records
from support.served import serving

import ladle
from ladle import Windows
from ladle.fetch.workers import spec_pickling
from ladle.sources.adapt import as_reader
from ladle.sources.combine.subset import subset
from ladle.sources.formats.csv.source import CsvReader
from ladle.sources.formats.parquet.source import ParquetReader

DAYS = pd.bdate_range("2024-01-01", periods=20)
FRAME = pd.DataFrame({"day": DAYS.repeat(2), "shop": ["b", "a"] * 20, "area": [7, 9] * 20})
FRAME = FRAME.assign(sold=np.where(np.arange(40) < 36, np.arange(40) / 2, np.nan), offer=range(40))
ROLES = {"by": "shop", "time": "day", "targets": "sold", "static": ["shop", "area"]}
OPTIONS = ROLES | {"horizon": 2, "future": "offer", "min_size": 2, "workdays": True}


def everything(windows):
    return ladle.Loader(windows, len(windows)).peek()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shops")
    (folder / "parts").mkdir()
    # Only the second half has missing values, so `sold` has another type in each.
    halves = FRAME[:20].astype({"sold": "float32"}), FRAME[20:]
    for number, half in enumerate(halves):
        half.to_parquet(folder / "parts" / f"{number}.parquet", index=False, row_group_size=7)
    FRAME.to_feather(folder / "all.arrow")
    FRAME.to_csv(folder / "all.csv", index=False)
    FRAME.drop(columns="day").to_json(folder / "all.jsonl", orient="records", lines=True)
    np.savez(folder / "all.npz", **{**FRAME, "shop": FRAME["shop"].tolist()})
    return folder


def halves(folder):
    return sorted(folder.glob("parts/*"))


DATA = {
    "a path": lambda folder: folder / "all.csv",
    "a string": lambda folder: str(folder / "all.npz"),
    "a folder": lambda folder: folder / "parts",
    "a glob": lambda folder: f"{folder}/parts/*.parquet",
    "a list of paths": halves,
    "a list of strings": lambda folder: list(map(str, halves(folder))),
    "Csv": lambda folder: ladle.Csv(folder / "all.csv"),
    "Parquet in small windows": lambda folder: ladle.Parquet(halves(folder), shuffle_window="100B"),
    "a Concat": lambda folder: ladle.Concat(list(map(ladle.Parquet, halves(folder)))),
    "a Concat with a frame": lambda folder: ladle.Concat(
        [ladle.open(halves(folder)[0]), FRAME[20:]]
    ),
    "a split": lambda folder: ladle.split(ladle.Csv(folder / "all.csv"), [1.0])[0],
}


@pytest.mark.parametrize("columns", [None, ["sold"]], ids=["all", "chosen"])
@pytest.mark.parametrize("kind", DATA)
def test_files_give_the_windows_of_their_frame(folder, kind, columns):
    read, held = (
        Windows(own, 4, columns=columns, **OPTIONS) for own in (DATA[kind](folder), FRAME)
    )
    for one, other in (
        (read, held),
        (read.latest(), held.latest()),
        (read.split_at("2024-01-17")[1], held.split_at("2024-01-17")[1]),
    ):
        assert_same(everything(one), everything(other))
        assert one.locate(1) == other.locate(1)
    ladle.Loader(held, 2).load_state_dict(ladle.Loader(read, 2).state_dict())


def test_json_lines_and_a_url(folder):
    options = OPTIONS | {"time": DAYS.repeat(2)}
    expected = everything(Windows(FRAME.drop(columns="day"), 4, **options))
    assert_same(everything(Windows(folder / "all.jsonl", 4, **options)), expected)
    with serving(folder) as server:
        windows = Windows(f"{server.url}/all.csv", 4, **OPTIONS)
    assert_same(everything(pickle.loads(pickle.dumps(windows))), expected)


@pytest.mark.parametrize("kind", [kind for kind in DATA if kind != "a string"])
def test_only_the_needed_columns_are_decoded(folder, kind, monkeypatch):
    decoded = set()
    for reader in (CsvReader, ParquetReader):

        def decode(self, number, own=reader.decode):
            decoded.update(self.column_types)
            return own(self, number)

        monkeypatch.setattr(reader, "decode", decode)
    Windows(DATA[kind](folder), 3, horizon=1, by="shop", columns="offer", targets="sold")
    assert decoded == {"shop", "offer", "sold"}


def test_a_column_that_is_not_needed_may_be_unreadable(tmp_path):
    rows = [f"{n},{'oops' if n == 5 else n}" for n in range(40)]
    (tmp_path / "x.csv").write_text("\n".join(["x,junk", *rows]))
    with pytest.raises(ladle.FormatError, match="oops"):
        Windows(tmp_path / "x.csv", 2)
    assert Windows(tmp_path / "x.csv", 2, columns="x")[-1]["x"].tolist() == [38, 39]


def test_a_readers_own_columns_are_the_inputs(folder):
    reader = ladle.Csv(folder / "all.csv", columns=["sold"], dtypes={"sold": "float32"})
    inputs, _ = Windows(reader, 4, **OPTIONS)[0]
    assert list(inputs) == ["sold", "shop", "area", "offer", "mask"]
    assert inputs["sold"].dtype == np.float32


def test_a_damaged_row_is_an_error_and_not_its_neighbour(tmp_path):
    rows = [f"{n},{n},{n}" if n != 20 else "20" for n in range(40)]
    (tmp_path / "x.csv").write_text("\n".join(["x,y,z", *rows]))
    for data in (tmp_path / "x.csv", ladle.Concat([ladle.Csv(tmp_path / "x.csv")])):
        with pytest.raises(ladle.FormatError, match="row 21"):
            Windows(data, 2, columns="x")


def test_a_split_by_series_and_a_shuffled_one(folder):
    for whole in (ladle.Csv(folder / "all.csv"), FRAME):
        parts = ladle.split(whole, [0.5, 0.5], groups=FRAME["shop"])
        for part in parts:
            windows = Windows(part, 4, **OPTIONS)
            own = FRAME[FRAME["shop"] == windows.locate(0).series]
            assert_same(everything(windows), everything(Windows(own, 4, **OPTIONS)))
    with pytest.warns(UserWarning, match="another order.*Pass time="):
        Windows(parts[0], 4)


def test_chosen_rows(folder):
    mask = FRAME["shop"] == "a"
    expected = everything(Windows(FRAME[mask], 4, **OPTIONS))
    for data in (
        ladle.Parquet(folder / "parts", where={"shop": "a"}),
        ladle.open(folder / "all.arrow", where={"shop": "a"}),
        subset(ladle.open(folder / "all.arrow"), mask),
    ):
        for columns in (None, "sold"):
            assert_same(everything(Windows(data, 4, columns=columns, **OPTIONS)), expected)


def test_a_format_that_takes_no_columns(tmp_path):
    (tmp_path / "x.tfrecord").write_bytes(records({"x": n, "y": -n} for n in range(5)))
    assert_same(Windows(tmp_path / "x.tfrecord", 2, columns="y")[1], {"y": np.array([-1, -2])})


def test_readers_as_series_and_as_columns(folder, tmp_path):
    listed = Windows(list(map(ladle.Parquet, halves(folder))), 20, columns="offer")
    assert everything(listed)["offer"].ravel().tolist() == list(range(40))
    np.save(tmp_path / "x.npy", np.arange(40))
    array, table = ladle.Npy(tmp_path / "x.npy"), ladle.Csv(folder / "all.csv", columns=["offer"])
    for data in ((table, array), ladle.Concat([(table, array)])):
        assert_same(Windows(data, 2, time=array)[3], ({"offer": np.arange(3, 5)}, np.arange(3, 5)))


def test_one_npy_file_is_mapped_and_several_are_joined(tmp_path):
    points = np.arange(300_000.0).reshape(-1, 2)
    np.save(tmp_path / "0.npy", points[:1000])
    np.save(tmp_path / "1.npy", points[1000:])
    mapped = Windows(tmp_path / "0.npy", 500, horizon=1, targets=1)
    assert spec_pickling.file_behind(mapped[3][0])[0] == str(tmp_path / "0.npy")
    assert_same(Windows(tmp_path, len(points))[0], points)


def test_a_list_of_strings_is_text_unless_a_column_is_named():
    assert Windows(["0.png", "1.png", "2.png"], 2, by=["a", "a", "a"])[1].tolist() == [
        "1.png",
        "2.png",
    ]


@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_a_zone_in_a_file(tmp_path, kind):
    days = DAYS.tz_localize("Europe/Berlin").delete(12)
    getattr(pd.DataFrame({"day": days, "x": range(19)}), f"to_{kind}")(tmp_path / f"x.{kind}")
    windows = Windows(ladle.open(tmp_path, columns=["x"]), 1, time="day", workdays=True)
    assert as_reader(windows).segments().tolist() == [0, 12, 19]
    for cut in (days[3], "2024-01-03T23:00"):
        assert list(map(len, windows.split_at(cut))) == [3, 16]


def test_refusals(folder):
    path = folder / "all.csv"
    for data in (path, ladle.Csv(path), ladle.Concat([ladle.Csv(path)])):
        for options in ({"by": "store"}, {"static": "store"}, {"columns": ["sold", "store"]}):
            with pytest.raises(ValueError, match=r"has no column 'store'. It has 'day'"):
                Windows(data, 2, **options)
    with pytest.raises(ValueError, match="no column 'sold'"):
        Windows(ladle.Concat([FRAME, FRAME.drop(columns="sold")]), 2)
    with pytest.raises(FileNotFoundError):
        Windows(folder / "absent.csv", 2)
    with pytest.raises(TypeError, match="make windows of ids"):
        Windows(ladle.Concat([[object()] * 3]), 2)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.000", "%Y-%m-%d %H:%M+09:00"])
def test_times_may_be_iso_text_as_json_holds_them(tmp_path, spelling):
    """In the last spelling each Monday is a Sunday in UTC, and `workdays` must go by the zone."""
    text = FRAME.assign(day=FRAME["day"].dt.strftime(spelling))
    text.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    text.to_parquet(tmp_path / "t.parquet")
    expected = Windows(text.assign(day=pd.to_datetime(text["day"])), 4, **OPTIONS)
    ids = np.arange(len(expected))
    for data in (text, tmp_path / "t.jsonl", tmp_path / "t.parquet"):
        windows = Windows(data, 4, **OPTIONS)
        assert_same(everything(windows), everything(expected))
        assert (windows.locate(ids).time == expected.locate(ids).time).all()


@pytest.mark.parametrize(
    "last",
    [None, "", "2024-02-30", "01/02/2024", "2024-01-03 00:00Z", "2024-01-03 00:00:00.0000001"],
)
def test_other_text_is_no_time(last):
    with pytest.raises(TypeError, match="Text must be like"):
        Windows(np.arange(3), 2, time=["2024-01-01", "2024-01-02", last])


def test_a_subset_of_windows_locates_its_own_ids():
    windows = Windows(FRAME, 4, **OPTIONS)
    part = subset(subset(windows, [20, 3, 9]), [2, 0])
    assert_same(part.locate([0, 1], point=4), windows.locate([9, 20], point=4))
    assert part.locate(-1).series == "a"
