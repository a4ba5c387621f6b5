"""The folders that Hugging Face's `datasets` saves and caches."""

import json

import numpy as np
import pytest
from support.range_server import range_server

import ladle

datasets = pytest.importorskip("datasets")


def dataset(start, stop):
    ids = range(start, stop)
    columns = {"id": ids, "input_ids": [[own] * (own % 3 + 1) for own in ids]}
    return datasets.Dataset.from_dict({name: list(own) for name, own in columns.items()})


def ids_of(source):
    return source.column("id").tolist()


def test_a_saved_dataset_is_read_in_the_order_of_its_state(tmp_path):
    dataset(0, 9).save_to_disk(tmp_path, num_shards=3)
    # These leave files of their own in the folder.
    datasets.load_from_disk(tmp_path).map(lambda row: {"id": -1}).filter(bool)
    assert len(list(tmp_path.glob("cache-*.arrow"))) == 2
    assert ids_of(ladle.open(tmp_path)) == list(range(9))
    state = json.loads((tmp_path / "state.json").read_text())
    state["_data_files"].reverse()
    (tmp_path / "state.json").write_text(json.dumps(state))
    assert ids_of(ladle.open(tmp_path)) == list(datasets.load_from_disk(tmp_path)["id"])
    with range_server() as server:
        server.files |= {f"/d/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
        assert ids_of(ladle.open(f"{server.url}/d/state.json")) == [6, 7, 8, 3, 4, 5, 0, 1, 2]
    (tmp_path / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(ladle.FormatError, match=r"names data-00001-of-00003\.arrow, which is not"):
        ladle.open(tmp_path)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "../x.arrow"}]}))
    with pytest.raises(ladle.FormatError, match="is not the name of a file"):
        ladle.open(tmp_path)


def test_all_the_splits_of_a_folder_are_read_with_a_warning(tmp_path):
    datasets.DatasetDict(train=dataset(0, 4), test=dataset(4, 6)).save_to_disk(tmp_path)
    with pytest.warns(UserWarning, match="holds the splits 'train', 'test'"):
        assert ids_of(ladle.open(tmp_path)) == list(range(6))
    assert ids_of(ladle.open(tmp_path / "test")) == [4, 5]
    assert ids_of(ladle.Arrow([tmp_path / "test", tmp_path / "train"])) == [4, 5, 0, 1, 2, 3]


def test_the_files_of_the_cache(tmp_path):
    (tmp_path / "rows.csv").write_text("id\n1\n2\n")
    loaded = datasets.Dataset.from_csv(str(tmp_path / "rows.csv"), cache_dir=str(tmp_path / "c"))
    mapped = loaded.map(lambda row: {"id": row["id"] * 10})
    assert ids_of(ladle.open([own["filename"] for own in mapped.cache_files])) == [10, 20]
    assert ids_of(ladle.open(tmp_path / "c")) == [1, 2]


def test_the_librarys_own_array_types(tmp_path):
    shapes = {"fixed": (2, 2), "open": (None, 2)}
    features = datasets.Features({own: datasets.Array2D(shapes[own], "int32") for own in shapes})
    values = np.arange(12).reshape(3, 2, 2)
    datasets.Dataset.from_dict(dict.fromkeys(shapes, values), features).save_to_disk(tmp_path)
    for window in ("1B", "1MiB"):
        data = ladle.Loader(ladle.Arrow(tmp_path, shuffle_window=window), 3).peek()
        assert data["fixed"].tolist() == data["open"].tolist() == values.tolist()


def test_a_dataset_gives_its_columns_through_its_indices():
    chosen = dataset(0, 9).select([7, 2, 5, 0]).with_format("numpy", ["input_ids"])
    part = ladle.subset(chosen, [2, 0])
    assert part.columns == {"id": "int64", "input_ids": "int32[?]"}
    assert ids_of(part) == [5, 7]
