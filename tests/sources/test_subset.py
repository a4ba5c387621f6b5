"""`subset`, and what it and the parts of a split keep of their whole."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import ROOT
from support.json_lines import lines
from support.prefetch import Decodes, patiently

import ladle
from ladle.sources.adapt import as_reader

N, BLOCK = 1200, 100
IDS = np.arange(N)
MIXED = np.random.default_rng(0).integers(0, N, 900)


@pytest.fixture
def table(tmp_path):
    pq.write_table(pa.table({"id": IDS}), tmp_path / "t.parquet", row_group_size=BLOCK)
    return ladle.Parquet(tmp_path / "t.parquet", shuffle_window=3 * 8 * BLOCK)


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        ([5, 2, 5, 1100], [5, 2, 5, 1100]),
        (np.array([-1, 3], np.int8), [N - 1, 3]),
        (range(4, 0, -2), [4, 2]),
        (IDS % 500 == 1, [1, 501, 1001]),
        (pd.Series(IDS < 2, index=IDS[::-1]), [0, 1]),
        (pa.array(IDS > N - 2), [N - 1]),
        ([], []),
    ],
)
def test_sample_i_is_that_of_the_ith_id(table, given, ids):
    for whole in (table, {"id": IDS}):
        part = ladle.subset(whole, given)
        assert [part[at]["id"] for at in range(len(part))] == part.ids.tolist() == ids
        assert part.column("id").tolist() == ids
    assert ladle.subset(table, given).locate(range(len(ids))).rows.tolist() == ids


def test_the_ids_are_copied():
    part = ladle.subset(IDS, given := np.array([3, 4]))
    given[0] = 9
    assert part[0] == 3


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ([N], IndexError, "Index 1200 is outside a source of 1200 samples"),
        ([True, False], ValueError, "The mask has 2 entries, and the source has 1200"),
        ([0.0, 1.0], TypeError, r"ids_or_mask is float64\[2\]"),
        ([True, None], TypeError, "with none missing"),
        ([[1, 2]], TypeError, r"int64\[1, 2\]"),
        (3, TypeError, "Give a list"),
    ],
)
def test_a_bad_choice_is_refused(given, error, message):
    with pytest.raises(error, match=message):
        ladle.subset(IDS, given)


WRAPPERS = {
    "bare": lambda part: part,
    "in a dict": lambda part: {"inner": part, "row": np.arange(len(part))},
    "in a Concat": lambda part: ladle.Concat([{"id": IDS[:7]}, part]),
    "in a subset": lambda part: ladle.subset(part, np.arange(len(part))[::-2]),
    "split": lambda part: ladle.split(part, [0.9, 0.1])[0],
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_unsorted_ids_are_still_shuffled_block_by_block(table, name):
    source = WRAPPERS[name](ladle.subset(table, MIXED))
    expected = as_reader(source).read_many(list(range(len(as_reader(source)))))
    fresh = pickle.loads(pickle.dumps(source))
    decodes, seen = Decodes(fresh), []
    for batch in patiently(ladle.Loader(fresh, 30, shuffle=True).batches()):
        values = [
            own.get("inner", own)["id"] for own in (batch.data, *(expected[i] for i in batch.ids))
        ]
        assert values[0].tolist() == values[1:]
        seen += batch.ids.tolist()
    assert sorted(seen) == list(range(len(expected))) != seen
    assert decodes.counts == dict.fromkeys(range(N // BLOCK), 1) and decodes.waited_for <= 4


def test_a_local_copy_is_striped_as_remote_files_are(tmp_path):
    import fsspec

    for number in range(8):
        data = lines({"id": 10 * number + at} for at in range(10))
        (tmp_path / f"{number}.jsonl").write_bytes(data)
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{number}.jsonl", data)
    found = []
    for path in (tmp_path, f"memory://{tmp_path.name}"):
        part = ladle.subset(ladle.Jsonl(path), np.arange(80) % 10 < 6)
        loader = ladle.Loader(part, 12, order=ladle.Stripes(4), shard=ladle.Shard(1, 4))
        found.append(loader.peek()["id"].tolist())
    assert found[0] == found[1] and len({own // 10 for own in found[0]}) == 2


def test_states_and_disk_caches_know_every_id(table, tmp_path):
    other = np.where(IDS == 7, 8, IDS)
    for whole in (table, {"id": IDS}):
        one, two = (
            ladle.Loader(
                ladle.subset(whole, ids), N, prepare=dict, cache=ladle.Cache("9MiB", tmp_path / "c")
            )
            for ids in (IDS, other)
        )
        assert [data["id"][7] for loader in (one, two) for data in loader] == [7, 8]
        with pytest.raises(ladle.StateError, match="other contents in the subset's ids"):
            two.load_state_dict(one.state_dict())


def test_parts_keep_the_labels_classes_and_paths_of_images(tmp_path):
    for number in range(8):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (1, 1)).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    whole = ladle.ImageFolder(tmp_path)
    train, _ = ladle.split(whole, [6, 2], stratify=whole.labels)
    part = pickle.loads(pickle.dumps(ladle.subset(train, [4, 0, 1])))
    ids = train.ids[part.ids]
    assert part.labels.tolist() == [part[at][1] for at in range(3)] == whole.labels[ids].tolist()
    assert part.classes == ["a", "b"] and part.path(-1) == whole.path(ids[-1])
    with pytest.raises(IndexError):
        part.path(3)
    assert not hasattr(part, "lengths") and not hasattr(part, "columns")


class Own:
    def __init__(self):
        self.targets, self.lengths = list("abcd"), pd.Series([1, 2, 3, 4], index=[3, 2, 1, 0])
        self.labels, self.path, self.secret = ["cat", "dog"], "data/", 1

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index


def test_a_users_dataset_takes_part_by_the_names_of_its_attributes():
    part = ladle.subset(Own(), [3, 0, 0])
    assert (part.targets, part.lengths.tolist()) == (["d", "a", "a"], [4, 1, 1])
    assert (part.labels, part.path) == (["cat", "dog"], "data/")
    assert not hasattr(part, "secret")


def test_a_concat_joins_the_attributes_of_a_users_datasets():
    joined = ladle.Concat([Own(), [], ladle.subset(Own(), [3, 0, 0])])
    assert (joined.targets, joined.lengths.tolist()) == (list("abcddaa"), [1, 2, 3, 4, 4, 1, 1])
    assert (joined.labels, joined.path) == (["cat", "dog"], "data/")
    assert not hasattr(joined, "secret") and not hasattr(joined, "classes")
    with pytest.raises(AttributeError, match="no targets, because one of its sources has none"):
        _ = ladle.Concat([Own(), [4]]).targets


def test_a_concat_of_recordings_and_its_parts_have_their_labels_lengths_and_paths():
    clips = ladle.Audio(ROOT / "tests/compatibility/golden/clips", rate=8000)
    joined = pickle.loads(pickle.dumps(ladle.Concat([ladle.subset(clips, [2, 0]), clips])))
    ids = np.array([2, 0, 0, 1, 2])
    for source, own in ((joined, ids), (ladle.subset(joined, [4, 1]), ids[[4, 1]])):
        assert source.labels.tolist() == clips.labels[own].tolist()
        assert source.lengths.tolist() == clips.lengths[own].tolist()
        assert [source.path(at) for at in range(-len(own), 0)] == list(map(clips.path, own))
        assert (source.classes, source.rate) == (["a", "b"], 8000)
    with pytest.raises(IndexError):
        joined.path(5)


@pytest.fixture
def pets(tmp_path):
    for name in ("train/cat", "train/dog", "more/dog"):
        (tmp_path / name).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (1, 1)).save(tmp_path / name / f"{number}.png")
    return lambda name, **options: ladle.ImageFolder(tmp_path / name, **options)


def test_one_label_for_two_classes_does_not_pass_in_silence(pets):
    parts = [ladle.split(pets("train"), [4, 4])[0], pets("more")]
    for join in (ladle.Mix, ladle.Concat):
        with pytest.warns(UserWarning, match="label 0 stands for 'cat' and for 'dog'"):
            joined = join(parts)
    with pytest.raises(AttributeError, match="no classes, because its sources differ"):
        _ = joined.classes
    mended = ladle.Concat([parts[0], pets("more", classes=parts[0].classes)])
    assert mended.classes == ["cat", "dog"] and mended.labels[4:].tolist() == [1] * 4


def test_draws_find_labels_by_name(pets):
    whole = pets("train")
    with ladle.Loader(whole, 8, draws=ladle.Draws(3, same="labels")) as loader:
        (_, labels), (_, drawn) = loader.peek()
    assert (drawn == labels[:, None]).all()


def test_a_split_finds_labels_by_name_as_orders_do(pets):
    whole = pets("train")
    for source in (whole, (whole, range(8)), ladle.Concat([ladle.subset(whole, range(8))])):
        for option in ("stratify", "groups"):
            named, given = (
                ladle.split(source, [4, 4], **{option: own})[0] for own in ("labels", whole.labels)
            )
            assert named.ids.tolist() == given.ids.tolist()


def test_lanes_begin_anew_at_each_series_of_a_subset():
    chunks = ladle.Windows([np.arange(4), np.arange(10, 14), np.arange(20, 24)], 2, shift=2)
    chosen = ladle.subset(chunks, chunks.locate(np.arange(6)).series != 1)
    batches = ladle.Loader(chosen, 1, order=ladle.Lanes()).batches()
    assert [(own.data[0, 0], own.resets[0]) for own in batches] == [
        (0, 1),
        (2, 0),
        (20, 1),
        (22, 0),
    ]
