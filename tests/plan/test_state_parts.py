"""A state knows every file and part of its source, and needs none of them to be saved."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import GOLDEN, Calls, ids_of
from support.records import records, tar

import ladle
from ladle import Concat, Loader, Mix, StateError


def write_parquet(path, values):
    pq.write_table(pa.table({"v": values}), path, compression=None, use_dictionary=False)


# Each writes files of one size, whatever the values.
WRITERS = {
    "npy": lambda path, values: np.save(path, values),
    "npz": lambda path, values: np.savez(path, v=values),
    "parquet": write_parquet,
    "csv": lambda path, values: path.write_text("v\n" + "".join(f"{v}\n" for v in values)),
    "tar": lambda path, values: path.write_bytes(tar((f"{v}.cls", b"%d" % v) for v in values)),
    "tfrecord": lambda path, values: path.write_bytes(records({"v": v} for v in values)),
}
WRAPPERS = {
    "bare": lambda source: source,
    "tuple": lambda source: (np.arange(len(source)), source),
    "concat": lambda source: Concat([source, source]),
    "split": lambda source: ladle.split(source, [0.5, 0.5])[0],
    "mix": lambda source: Mix([source, source]),
}


def shards(folder, ending, count=40, rows=3):
    folder.mkdir()
    paths = [folder / f"{number:03}.{ending}" for number in range(count)]
    for number, path in enumerate(paths):
        WRITERS[ending](path, 1000 + number * rows + np.arange(rows))
    return paths


def swap(first, second):
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)


@pytest.mark.parametrize("ending", WRITERS)
def test_a_state_holds_for_a_copy_of_the_files_and_not_for_swapped_ones(tmp_path, ending):
    shards(tmp_path / "here", ending)
    here = ladle.open(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    shutil.rmtree(tmp_path / "here")
    copied = ladle.open(tmp_path / "there")
    swap(*(tmp_path / "there" / f"{number:03}.{ending}" for number in (1, 28)))
    swapped = ladle.open(tmp_path / "there")
    for wrap in WRAPPERS.values():
        state = json.loads(json.dumps(Loader(wrap(here), 4).state_dict()))
        Loader(wrap(copied), 4).load_state_dict(state)
        with pytest.raises(StateError, match=rf"other contents in \S*001.{ending} than"):
            Loader(wrap(swapped), 4).load_state_dict(state)
        state["data"]["fingerprint"] = None
        Loader(wrap(swapped), 4).load_state_dict(state)


def test_large_files_that_begin_alike_are_told_apart(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.repeat([0, number], 20_000))
    state = Loader(ladle.Npy(tmp_path), 4).state_dict()
    swap(tmp_path / "0.npy", tmp_path / "1.npy")
    with pytest.raises(StateError, match=r"0\.npy"):
        Loader(ladle.Npy(tmp_path), 4).load_state_dict(state)


def test_a_renamed_image_is_noticed(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(100):
        Image.new("L", (1, 1)).save(tmp_path / "cat" / f"{number:03}.png")
    state = Loader(ladle.ImageFolder(tmp_path), 4).state_dict()
    (tmp_path / "cat" / "001.png").rename(tmp_path / "cat" / "001b.png")
    with pytest.raises(StateError, match="names, sizes or labels of the images"):
        Loader(ladle.ImageFolder(tmp_path), 4).load_state_dict(state)


def hugging_face(values):
    import datasets

    return datasets.Dataset.from_dict({"v": values})


def polars_frame(values):
    import polars

    return polars.DataFrame({"v": values})


@pytest.mark.parametrize("join", [Concat, Mix])
@pytest.mark.parametrize(
    "make",
    [
        np.array,
        list,
        lambda values: values,
        lambda values: [np.full(2, value) for value in values],
        lambda values: (np.zeros(len(values)), np.array(values)),
        polars_frame,
        hugging_face,
    ],
    ids=["array", "list", "range", "list of arrays", "tuple", "polars", "datasets"],
)
def test_parts_that_swap_places_are_noticed(join, make):
    parts = [make(range(start, start + 3)) for start in range(0, 120, 3)]
    state = Loader(join(parts), 4).state_dict()
    Loader(join(parts), 4).load_state_dict(state)
    parts[1], parts[28] = parts[28], parts[1]
    with pytest.raises(StateError, match="other contents"):
        Loader(join(parts), 4).load_state_dict(state)


def test_parts_of_other_lengths_are_noticed():
    def loader(*lengths):
        return Loader(Concat([Calls(10_000), *map(Calls, lengths), Calls(10_000)]), 4)

    with pytest.raises(StateError, match=r"other contents in Calls\[5\]"):
        loader(5, 3).load_state_dict(loader(3, 5).state_dict())
    with pytest.raises(StateError, match="has 3 files or parts, and had 4"):
        loader(8).load_state_dict(loader(3, 5).state_dict())


def test_the_other_half_of_a_split_of_files_is_refused(tmp_path):
    shards(tmp_path / "data", "parquet", count=2)
    first, second = ladle.split(ladle.Parquet(tmp_path / "data"), [0.5, 0.5])
    with pytest.raises(StateError, match="the samples that split chose"):
        Loader(second, 2).load_state_dict(Loader(first, 2).state_dict())


def test_a_state_of_many_parts_stays_small():
    parts = list(np.arange(2000).reshape(1000, 2))
    state = Loader(Concat(parts), 4).state_dict()
    assert len(json.dumps(state)) < 4000
    parts[500], parts[501] = parts[501], parts[500]
    with pytest.raises(StateError, match="one of"):
        Loader(Concat(parts), 4).load_state_dict(state)


def golden_sources():
    """The sources that saved the golden states. Neither they nor the files may ever change."""
    import pandas

    files = {path.name: ladle.open(path) for path in sorted((GOLDEN / "files").iterdir())}
    table = pq.read_table(GOLDEN / "files" / "parquet")
    return files | {
        "arrow": table,
        "pandas": pandas.DataFrame({"v": range(12), "word": list("abcdefghijkl")}),
        "polars": polars_frame(range(12)),
        "wrapped": Concat(
            [(files["npy"], range(12)), ladle.split((range(9), range(9)), [5, 4])[0]]
        ),
        "mix": Mix([hugging_face(range(5)), polars_frame(range(7))]),
    }


@pytest.mark.parametrize("version", [1, 2])
def test_golden_states_open_on_every_kind_of_source(version):
    golden = json.loads((GOLDEN / f"state-v{version}-sources.json").read_text())
    sources = golden_sources()
    assert sources.keys() == golden.keys()
    for name, source in sources.items():
        loader = Loader(source, 3, shuffle=True, collate=len)
        loader.load_state_dict(golden[name]["state"])
        assert ids_of(loader) == golden[name]["next"]
