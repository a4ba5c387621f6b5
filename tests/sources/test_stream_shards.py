"""A Hugging Face stream gives its shards as parts."""

import json
import warnings
from itertools import islice

import pytest
from support import flat

from ladle import Loader, Shard, Steps, Stream, merge_states

SHARDS, ROWS = 8, 90


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{shard}.jsonl" for shard in range(SHARDS)]
    for shard, path in enumerate(paths):
        path.write_text("".join(json.dumps({"n": 1000 * shard + n}) + "\n" for n in range(ROWS)))
    return paths


def dataset_of(files):
    import datasets

    # The builder itself, since `load_dataset` reports each use to the Hub.
    from datasets.packaged_modules.json.json import Json

    paths = datasets.data_files.DataFilesDict.from_patterns({"train": list(map(str, files))})
    builder = Json(data_files=paths, cache_dir=str(files[0].parent / "cache"))
    return builder.as_streaming_dataset("train")


def loader_of(dataset, rank=0, world=1, **options):
    return Loader(
        Stream(dataset, parts=4, **options),
        global_batch_size=120,
        epoch_length=Steps(100),
        prepare=lambda row: row["n"],
        shard=Shard(rank, world),
    )


def take(loader, steps):
    return [batch.tolist() for batch in islice(loader, steps)]


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_rank_opens_only_its_own_shards(files, shuffled):
    dataset = dataset_of(files)
    dataset = dataset.shuffle(seed=1, buffer_size=20) if shuffled else dataset
    whole = flat(take(loader_of(dataset), 12))
    every = [1000 * shard + n for shard in range(SHARDS) for n in range(ROWS)]
    assert sorted(whole[:720]) == sorted(whole[720:]) == every
    assert not shuffled or whole[:720] != whole[720:]
    own = {n // 1000 for n in whole[1::4]}
    assert len(own) == 2 and (shuffled or own == {1, 5})
    for shard in set(range(SHARDS)) - own:
        files[shard].unlink()
    assert flat(take(loader_of(dataset, 1, 4), 12)) == whole[1::4]


@pytest.mark.parametrize("shuffle", ["none", "theirs", "ours"])
def test_a_resume_under_other_ranks_is_exact(files, shuffle):
    dataset, options = dataset_of(files), {"shuffle_buffer": 16 * (shuffle == "ours")}
    dataset = dataset.shuffle(seed=1, buffer_size=20) if shuffle == "theirs" else dataset
    rest = flat(take(loader_of(dataset, **options), 14)[10:])
    stopped = [loader_of(dataset, rank, 2, **options) for rank in range(2)]
    for loader in stopped:
        take(loader, 10)
    state = json.loads(json.dumps(merge_states(loader.state_dict() for loader in stopped)))
    for rank in range(4):
        loader = loader_of(dataset, rank, 4, **options)
        loader.load_state_dict(state)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            assert flat(take(loader, 4)) == rest[rank::4]
        # Its own shuffle leaves its buffer out of its state, so the part's pass is read again.
        skipped = any("read again from its start" in str(one.message) for one in caught)
        assert skipped == (shuffle == "theirs") == (loader.stats.reads > 260)
        assert flat(take(loader.copy(), 1)) == flat(take(loader, 1))


def test_the_parts_must_suit_the_shards(files):
    dataset = dataset_of(files)
    with pytest.raises(ValueError, match=r"parts is 9, and the dataset has 8 shard.* at most 8"):
        Stream(dataset, parts=9)
    with pytest.warns(UserWarning, match="some parts 2 and others 3"):
        Stream(dataset, parts=3)
    loader = Loader(Stream(dataset, parts=dataset.num_shards), 8, epoch_length=Steps(1))
    assert loader.peek()["n"].tolist() == list(range(0, 8000, 1000))
