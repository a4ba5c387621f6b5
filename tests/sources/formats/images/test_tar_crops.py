"""`RandomCrop` on tar shards, which leave their images for the crop to decode."""

import io
import pickle

import numpy as np
import pytest
from support import ROOT, assert_same
from support.pictures import encoded, noise, photo, written
from support.records import tar

import ladle

JPEG = encoded(photo(), quality=95)
# It does not shrink, so decoding a part gives the pixels of decoding the whole.
CROP = ladle.RandomCrop(40, flip=True)


def shard(root, **files):
    members = [(name.replace("_", "."), data) for name, data in files.items()]
    return written(root, {"a.tar": tar(members)})[0]


def epoch(source, augment=CROP, **options):
    with ladle.Loader(source, 2, augment=augment, **options) as loader:
        return list(loader)


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("channels", [1, 3, 4, None])
@pytest.mark.parametrize(
    "fields",
    [
        None,
        {"x": "png", "y": "cls"},
        {"image": "jpg", "mask": "png", "small": "thumb.png"},
        {"image": "npy", "small": "thumb.png"},
    ],
)
def test_the_batches_are_those_of_whole_images(tmp_path, fields, channels):
    png, thumb = encoded(noise(120, 160), "PNG"), encoded(noise(9, 9), "PNG")
    files = {"a_jpg": JPEG, "a_png": png, "a_thumb_png": thumb, "a_npy": npy(photo())}
    source = ladle.Tar(shard(tmp_path, **files, a_cls=b"3"), fields, channels=channels)
    assert_same(epoch(source), epoch(source, lambda sample, rng: CROP(sample, rng)))


def test_stored_values_are_not_blended(tmp_path):
    depths = noise(20, 30, 1)[..., 0].astype(np.uint16) // 128 * 4000
    source = ladle.Tar(shard(tmp_path, a_png=encoded(depths, "PNG")), channels="stored")
    assert np.unique(epoch(source)[0]["png"]).tolist() == [0, 4000]


@pytest.mark.parametrize("data", [b"no image", JPEG[:900]], ids=["header", "pixels"])
def test_damage_names_the_shard_the_offset_and_the_file(tmp_path, data):
    path = shard(tmp_path, a_jpg=JPEG, b_jpg=data)
    source = ladle.Tar(path)
    with pytest.raises(ladle.FormatError) as whole:
        source[1]
    with pytest.raises(ladle.FormatError, match=r"a\.tar.*b\.jpg cannot be decoded") as cropped:
        epoch(source)
    assert (cropped.value.path, cropped.value.offset) == (path, whole.value.offset)
    with pytest.warns(UserWarning, match="The loader goes on"):
        assert epoch(source, on_error="skip", max_errors=9)[0]["__key__"] == ["a"]


def test_a_cache_of_encoded_images_serves_no_loader_without_a_crop(tmp_path):
    source, cache = ladle.Tar(shard(tmp_path, a_jpg=JPEG)), ladle.Cache("1MB", tmp_path / "c")
    assert_same(epoch(source, cache=cache), epoch(source, cache=cache))
    assert epoch(source, None, cache=cache)[0]["jpg"].shape == (1, 120, 160, 3)


def test_the_golden_pickle():
    """A disk cache holds these bytes for a PNG of a shard, which is cut short."""
    golden = ROOT / "tests/compatibility/golden/encoded-image-1-in-shard.pickle"
    image = pickle.loads(golden.read_bytes())
    with pytest.raises(ladle.FormatError, match=r"In a\.tar: b\.png cannot be decoded") as caught:
        image.decode()
    assert (image.size, caught.value.path, caught.value.offset) == ((4, 5), "a.tar", 1024)
