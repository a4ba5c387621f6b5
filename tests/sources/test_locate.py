"""`locate` gives the file and the row of an id, on every reader and through wrappers."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.json_lines import lines
from support.records import records, tar

import ladle

# The ids in each file. Some files are empty.
PARTS = [[], [0, 1, 2, 3, 4], [], [], [5], [6, 7, 8], []]
NUMBERS = np.array([1, 1, 1, 1, 1, 4, 5, 5, 5])
ROWS = np.array([0, 1, 2, 3, 4, 0, 0, 1, 2])


def table(ids):
    return pa.table({"id": pa.array(ids, pa.int64())})


WRITERS = {
    "parquet": lambda path, ids: pq.write_table(table(ids), path, row_group_size=2),
    "csv": lambda path, ids: path.write_text("\n".join(["id", *map(str, ids)]) + "\n"),
    "jsonl": lambda path, ids: path.write_bytes(lines({"id": own} for own in ids)),
    "jsonl.gz": lambda path, ids: path.write_bytes(gzip.compress(lines({"id": i} for i in ids))),
    "npy": lambda path, ids: np.save(path, np.array(ids, np.int64)),
    "npz": lambda path, ids: np.savez_compressed(path, id=np.array(ids, np.int64)),
    "tar": lambda path, ids: path.write_bytes(tar((f"{i}.cls", b"%d" % i) for i in ids)),
    "tfrecord": lambda path, ids: path.write_bytes(records({"id": own} for own in ids)),
}


def written(folder, ending="parquet"):
    """Return a source, and the file of each of its samples."""
    paths = [folder / f"{number}.{ending}" for number in range(len(PARTS))]
    for path, ids in zip(paths, PARTS, strict=True):
        WRITERS[ending](path, ids)
    return ladle.open(paths), np.array(list(map(str, paths)), object)[NUMBERS]


@pytest.mark.parametrize("ending", WRITERS)
def test_every_reader_locates_one_id_or_many(tmp_path, ending):
    source, files = written(tmp_path, ending)
    ids = np.array([8, 0, 5, 4, 6, 5])
    found = source.locate(ids)
    assert (found.files.tolist(), found.rows.tolist()) == (files[ids].tolist(), ROWS[ids].tolist())
    assert source.locate(7) == source.locate(-2) == (files[7], 1)
    assert source.locate(ids.reshape(2, 3)).rows.tolist() == [[2, 0, 0], [4, 0, 0]]
    assert [own.shape for own in source.locate([])] == [(0,), (0,)]


def test_an_image_is_row_0_of_its_file(tmp_path):
    for name in "abc":
        Image.new("RGB", (1, 1)).save(tmp_path / f"{name}.png")
    files, rows = ladle.ImageFolder(tmp_path).locate([2, 0])
    assert files.tolist() == [str(tmp_path / "c.png"), str(tmp_path / "a.png")]
    assert rows.tolist() == [0, 0]


def test_wrappers_locate_through_their_sources(tmp_path):
    (first, files), (second, others) = written(tmp_path), written(tmp_path, "csv")
    joined = ladle.Concat([first, second])
    part = ladle.split((np.arange(18), joined), [0.5, 0.5])[0]
    found = part.locate(np.arange(9))
    assert found.files.tolist() == np.append(files, others)[part.ids].tolist()
    assert found.rows.tolist() == np.tile(ROWS, 2)[part.ids].tolist()
    assert joined.locate(14) == (others[5], 0)


def test_what_cannot_be_located_is_refused(tmp_path):
    source, _ = written(tmp_path)
    with pytest.raises(IndexError, match="Index 9 is outside a source of 9 samples"):
        source.locate([0, 9])
    with pytest.raises(TypeError, match="ids holds float64"):
        source.locate([0.5])
    with pytest.raises(TypeError, match="not all read from files"):
        ladle.Concat([source, {"id": np.arange(3)}]).locate([0, 10])
    with pytest.raises(TypeError, match="not all read from files"):
        ladle.split(np.arange(4), [2, 2])[0].locate(0)


def test_a_mix_locates_no_ids():
    sources, ids = ladle.Mix([range(3), range(4)]).locate([])
    assert sources.tolist() == ids.tolist() == []


def test_an_option_for_windows_is_refused_elsewhere():
    with pytest.raises(TypeError, match="point=, which only a subset of Windows takes"):
        ladle.subset(range(5), [1, 2]).locate(0, point=1)
