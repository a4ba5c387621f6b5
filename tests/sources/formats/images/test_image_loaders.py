"""`Images`, and loaders that crop and normalise images from any container."""

import pickle
import shutil
import threading
import time

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps
from support import ROOT, assert_same
from support.pictures import encoded, opened, photo, written
from support.records import records, tar

import ladle
from ladle.fetch.transport import recycling
from ladle.sources.formats.images import crops
from ladle.sources.reader import cores

COUNT = 6
JPEGS = [encoded(photo(70 + seed, 90, seed), quality=95) for seed in range(COUNT)]
PIXELS = [np.asarray(opened(data)) for data in JPEGS]
MASKS = [(pixels[..., 0] // 64).astype(np.uint16) * 1000 for pixels in PIXELS]
# So small that the JPEGs are shrunk while they are decoded, which tells the quick path.
CROP = ladle.RandomCrop(12, area=(0.6, 1), flip=True)
NORMALIZE = ladle.Normalize([0.4, 0.5, 0.6], 0.25)
BOTH = {"augment": CROP, "batch_transform": NORMALIZE}
BY_HAND = {
    "augment": lambda sample, rng: CROP(sample, rng),
    "batch_transform": lambda data, rng: NORMALIZE(data),
    "workers": 0,
}


@pytest.fixture
def files(tmp_path):
    return written(tmp_path, {f"all/{n * 2}.jpg": data for n, data in enumerate(JPEGS)})


@pytest.fixture
def masks(tmp_path):
    names = {f"masks/{n * 2}_mask.png": encoded(mask, "PNG") for n, mask in enumerate(MASKS)}
    return written(tmp_path, names)


def epoch(source, size=COUNT, **options):
    with ladle.Loader(source, size, **options) as loader:
        return list(loader)


@pytest.mark.parametrize(
    "column",
    [list, tuple, np.array, pa.array, pl.Series, lambda own: pd.Series(own, range(9, 3, -1))],
)
def test_a_list_or_a_column_keeps_its_order(column, files):
    source = ladle.Images(column(files[::-1]), column([5, 4, 3, 2, 1, 0]))
    assert_same(list(source), [(pixels, n) for n, pixels in enumerate(PIXELS)][::-1])
    assert source.path(-1) == source.locate(5).files == files[0]
    assert source.labels.tolist() == [5, 4, 3, 2, 1, 0]


def test_a_glob_pairs_each_image_with_the_mask_that_is_named_after_it(tmp_path):
    numbers = [1, 10, 2]
    written(tmp_path, {f"x/{n}.jpg": JPEGS[n % 6] for n in numbers})
    written(tmp_path, {f"y/{n}_mask.png": encoded(MASKS[n % 6], "PNG") for n in numbers})
    for pair in [("x/*.jpg", "y/*.png"), ("x", "y")]:
        source = ladle.Images(tmp_path / pair[0], masks=tmp_path / pair[1])
        assert_same(list(source), [(PIXELS[n % 6], MASKS[n % 6]) for n in numbers])
    assert_same(ladle.Images(tmp_path / "x")[0], PIXELS[1])


def test_remote_and_local_files_in_one_list(files):
    fsspec.filesystem("memory").pipe({"/listed/a.jpg": JPEGS[1], "/listed/b": JPEGS[2]})
    source = ladle.Images([files[0], "memory://listed/a.jpg", "memory://listed/b"])
    assert_same(list(pickle.loads(pickle.dumps(source))), PIXELS[:3])
    assert_same(ladle.Images("memory://listed/*.jpg")[0], PIXELS[1])


def test_options_are_those_of_a_folder(files, masks, tmp_path):
    options = {"resize": 40, "crop": (30, 32), "channels": 1}
    expected = epoch(ladle.ImageFolder(tmp_path / "all", **options))[0][0]
    ordered, labels = sorted(files), np.arange(COUNT, dtype=np.int32)
    assert_same(epoch(ladle.Images(ordered, **options))[0], expected)
    for prepare in (None, tuple):
        assert_same(
            epoch(ladle.Images(ordered, labels, **options), prepare=prepare)[0], (expected, labels)
        )
    named = ladle.Images(files[:2], ["dog", "cat"], classes=["cat", "dog"])
    assert (named[0][1], named.classes, ladle.Images(files[:1], ["dog"])[0][1]) == (
        1,
        ["cat", "dog"],
        "dog",
    )
    _, boxes, mask = ladle.Images(
        files[:1], [{"boxes": [[0, 7, 45, 70]]}], masks[:1], resize=(10, 30)
    )[0]
    assert boxes["boxes"].tolist() == [[0, 1, 15, 10]]
    assert_same(mask, MASKS[0][3::7, 1::3])


@pytest.mark.parametrize("orientation", [3, 6])
def test_exif_keeps_masks_and_boxes_on_their_images(orientation, tmp_path):
    stored = np.zeros((70, 90), np.uint8)
    stored[10:30, 5:50] = 1
    data = encoded(PIXELS[0], orientation=orientation, quality=95)
    upright = np.asarray(ImageOps.exif_transpose(opened(data)))
    turned = np.rot90(stored, 2 if orientation == 3 else -1)
    box = [40, 40, 85, 60] if orientation == 3 else [40, 5, 60, 50]
    image, *both = written(
        tmp_path,
        {"a/a.jpg": data, "s.png": encoded(stored, "PNG"), "t.png": encoded(turned, "PNG")},
    )
    assert_same(ladle.ImageFolder(tmp_path / "a", exif_transpose=True)[0][0], upright)
    crop, expected = ladle.RandomCrop(40, flip=True), (upright, np.float32([box]), turned)
    for option, boxes, mask in [(True, [5, 10, 50, 30], both[0]), ("image", box, both[1])]:
        source = ladle.Images([image], np.float32([[boxes]]), [mask], exif_transpose=option)
        assert_same(source[0], expected)
        assert_same(epoch(source, augment=crop), epoch([expected], augment=crop))
    if orientation == 6:
        with pytest.raises(ladle.FormatError, match=r't\.png: .*exif_transpose="image"'):
            ladle.Images([image], masks=[both[1]], exif_transpose=True)[0]


def test_a_mask_of_another_size_is_named_and_can_be_skipped(files, masks):
    source = ladle.Images(files[:2], [0, 1], [masks[0], masks[0]])
    with pytest.raises(ladle.FormatError, match=r"0_mask\.png: the mask of .*2\.jpg has 70 by 90"):
        source[1]
    with pytest.warns(UserWarning):
        assert epoch(source, **BOTH, on_error="skip")[0][1].tolist() == [0]


def test_a_state_and_a_cache_follow_the_files_and_the_labels(files, tmp_path):
    state = ladle.Loader(ladle.Images(files, range(COUNT)), 1).state_dict()
    shutil.copytree(tmp_path / "all", tmp_path / "moved")
    moved = [path.replace("/all/", "/moved/") for path in files]
    ladle.Loader(ladle.Images(moved, range(COUNT)), 1).load_state_dict(state)
    for other in (ladle.Images(files[::-1], range(COUNT)), ladle.Images(files, [0] * COUNT)):
        with pytest.raises(ladle.StateError):
            ladle.Loader(other, 1).load_state_dict(state)
    cache = ladle.Cache("9MB", tmp_path / "cache")
    for labels in ([0] * COUNT, [1] * COUNT):
        source = ladle.Images(files, labels)
        for _ in range(2):
            assert_same(epoch(source, **BOTH, cache=cache), epoch(source, **BOTH))
        # The crop's cache holds the files' bytes, and a loader without it must not get those.
        assert_same(epoch(source, 1, cache=cache)[0], (PIXELS[0][None], np.array(labels[:1])))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda files: (files, [1]), "6 files and 1 labels"),
        (lambda files: (files, None, files[1:]), "6 files and 5 masks"),
        (lambda files: ([files[0], None],), "Row 1 of files is None"),
        (lambda files: (JPEGS,), "Row 0 of files is no path.*EncodedImage"),
        (lambda files: (pd.DataFrame({"path": files}),), "DataFrame. Give its column"),
        (lambda files: ([],), "empty"),
        (lambda files: ([files[0] + "x"],), "No images were found at"),
    ],
)
def test_wrong_arguments(arguments, message, files):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        ladle.Images(*arguments(files))


class Own:
    """A dataset that is not thread-safe, and notices if that is not respected."""

    def __init__(self):
        self.busy, self.threads = False, set()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.alone((ladle.EncodedImage(JPEGS[index]), index))

    def alone(self, value, rng=None):
        assert not self.busy
        self.busy = True
        self.threads.add(threading.current_thread().name)
        time.sleep(0.001)
        self.busy = False
        return value


def containers(root, files):
    ids = list(range(COUNT))
    structs = [{"bytes": data, "path": None} for data in JPEGS[:-1]] + [
        {"bytes": None, "path": files[-1]}
    ]
    pq.write_table(pa.table({"x": structs, "y": ids}), root / "struct.parquet")
    pq.write_table(pa.table({"x": JPEGS, "y": ids}), root / "bytes.parquet")
    shards = {
        "a.tar": tar((f"{n}.jpg", data) for n, data in enumerate(JPEGS)),
        "a.tfrecord": records({"x": data, "y": n} for n, data in enumerate(JPEGS)),
    }
    written(root, shards)
    whole = ladle.Images(files, ids)
    return {
        "Images": whole,
        "undecoded": ladle.Images(files, decode=False),
        "a tuple": (ladle.Images(files), ids),
        "a Concat": ladle.Concat(
            [ladle.Images(files[:2]), ladle.Concat([ladle.Images(files[2:])])]
        ),
        "struct": ladle.Parquet(root / "struct.parquet"),
        "bytes": ladle.Parquet(root / "bytes.parquet"),
        "tar": ladle.Tar(root / "a.tar", {"x": "jpg"}),
        "tar with its own channels": ladle.Tar(root / "a.tar", {"x": "jpg"}, channels=None),
        "tar of bytes": ladle.Tar(root / "a.tar", {"x": "jpg"}, decode=False),
        "TFRecords": ladle.TFRecords(root / "a.tfrecord"),
        "own": Own(),
    }


def test_every_container_gets_the_same_quick_crop(files, tmp_path):
    (expected,) = epoch(JPEGS, **BY_HAND)
    assert not np.array_equal(epoch(PIXELS, **BOTH)[0], expected)
    for name, source in containers(tmp_path, files).items():
        (data,) = epoch(source, **BOTH)
        pixels = data["x"] if isinstance(data, dict) else data[0] if type(data) is tuple else data
        assert np.array_equal(pixels, expected), name
    prepared = epoch(
        ladle.Parquet(tmp_path / "struct.parquet"),
        prepare=lambda row: ladle.EncodedImage(row["x"]),
        **BOTH,
    )
    assert_same(prepared, [expected])


def test_splits_mixes_draws_and_padded_boxes_are_as_by_hand(files, masks):
    boxes = [{"boxes": np.tile([1, 2, 30, 40], (n, 1))} for n in range(COUNT)]
    draws = ladle.Draws(2), ladle.Draws(1, [np.ones(2)] * 3, callbacks=False)
    for labels, wrap, options in [
        (range(COUNT), lambda own: ladle.split(own, [4, 2])[0], {}),
        (range(COUNT), lambda own: ladle.Mix([own, own]), {"shuffle": True}),
        (range(COUNT), lambda own: own, {"draws": dict(zip("ab", draws, strict=True))}),
        (boxes, lambda own: own, {"collate": ladle.Pad()}),
    ]:
        quick, slow = (
            wrap(ladle.Images(files, labels, masks, decode=own)) for own in (True, False)
        )
        assert_same(epoch(quick, 3, **BOTH, **options), epoch(slow, 3, **BY_HAND, **options))


def test_draws_without_callbacks_get_decoded_images(files):
    source = ladle.Images(files[:1] * 2)
    ((_, drawn),) = epoch(
        source, **BOTH, draws=ladle.Draws(1, callbacks=False), cache=ladle.Cache("9MB")
    )
    assert_same(drawn[0, 0], PIXELS[0])


def test_all_cores_are_used_and_the_users_code_takes_turns():
    own = Own()
    options = {"prepare": own.alone, "augment": CROP, "batch_transform": own.alone}
    with ladle.Loader(own, 2, epoch_length=ladle.Passes(5), **options) as loader:
        assert len(list(loader)) == 15
        assert f"Threads({min(cores(), 16)})" in repr(loader)
    assert own.threads and all(name.startswith("ladle-") for name in own.threads)
    epoch(inline := Own(), **BOTH, workers=0)
    assert inline.threads == {threading.current_thread().name}


HUGE = JPEGS[0].replace(b"\x08\x00\x46\x00\x5a", b"\x08\xff\x00\xff\x00")


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {}, {"echo": ladle.Echo(1, buffer=6)}], ids=str
)
@pytest.mark.parametrize(
    ("data", "cause"),
    [(JPEGS[0][:-9], "damaged"), (b"<html>", "<html>"), (HUGE, "more than max_pixels")],
    ids=["cut", "text", "huge"],
)
def test_a_damaged_file_is_named_and_can_be_skipped(data, cause, options, files, tmp_path):
    sound = np.concatenate(
        [x for x, _ in epoch(ladle.Images(files, range(COUNT)), 2, **BOTH, **options)]
    )
    written(tmp_path, {"all/6.jpg": data})
    in_rows = [{"jpg": own, "id": n} for n, own in enumerate([*JPEGS[:3], data, *JPEGS[4:]])]
    for source, path in [(ladle.Images(files, range(COUNT)), files[3]), (in_rows, None)]:
        with pytest.raises(ladle.FormatError, match=cause) as caught:
            epoch(source, 2, **BOTH, **options)
        assert (caught.value.path, caught.value.id) == (path, 3)
    for handling, rows in [("skip", 5), ("replace", 6)]:
        with pytest.warns(UserWarning):
            batches = epoch(
                ladle.Images(files, range(COUNT)), 2, **BOTH, **options, on_error=handling
            )
            slow = epoch(
                ladle.Images(files, range(COUNT), decode=False),
                2,
                **options | BY_HAND,
                on_error=handling,
            )
        assert_same(batches, slow)
        pixels = np.concatenate([x for x, _ in batches])
        assert (
            len(pixels) == rows and sum((own == sound).all((1, 2, 3)).any() for own in pixels) == 5
        )


def test_a_crop_larger_than_max_pixels_is_refused(files):
    with pytest.raises(ladle.FormatError, match="scaled to 100 by 100, more than max_pixels=9999"):
        epoch(ladle.Images(files, max_pixels=9999), augment=ladle.RandomCrop(100))


@pytest.mark.parametrize("workers", [0, None])
def test_wrong_channels_are_never_skipped(workers, files):
    with pytest.raises(ladle.SampleError, match=r"batch_transform failed.*means for 3 channels"):
        epoch(ladle.Images(files, channels=1), **BOTH, on_error="skip", workers=workers)


def test_a_large_batchs_memory_is_reused_only_once_it_is_dropped():
    def new():
        return recycling.recycled((5, 2**20), np.dtype(np.float32))

    first, second = new(), new()
    address, row = first.ctypes.data, first[1]
    del first
    third = new()
    assert address not in (second.ctypes.data, third.ctypes.data) and third.flags.writeable
    del row
    assert new().ctypes.data == address
    idle = recycling._idle
    del second, third
    assert idle() is None


def test_the_golden_pickle():
    """A disk cache holds these bytes for a turned image and its mask."""
    image, mask = pickle.loads(
        (ROOT / "tests/compatibility/golden/encoded-image-1.pickle").read_bytes()
    )
    assert (image.size, image.path, crops.orientation_of_labels(image)) == ((3, 2), "a.png", 6)
    assert image.decode()[..., 0].tolist() == mask.decode().tolist() == [[3, 0], [4, 1], [5, 2]]
