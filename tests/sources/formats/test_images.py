"""ImageFolder, and the decoding of images."""

import io
import pickle
import shutil
from contextlib import nullcontext

import fsspec
import numpy as np
import pytest
from PIL import Image

import ladle
from ladle.sources.formats.images.decoding import decode_image


def picture(height=120, width=160, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def by_pillow(data, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(data)).convert(mode))


def folder(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def distance(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


JPEG = encoded(picture())
KINDS = {
    "a.jpg": JPEG,
    "b.JPG": encoded(picture(), subsampling=0),
    "c.JPEG": encoded(picture().convert("L")),
    "cmyk.jpg": encoded(picture().convert("CMYK")),
    "progressive.jpg": encoded(picture(), progressive=True),
    "restarts.jpg": encoded(picture(), restart_marker_rows=1),
    "padded.jpg": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "padded progressive.jpg": encoded(picture(), progressive=True)[:-2] + bytes(40) + JPEG[-2:],
    "stray bytes.jpg": JPEG.replace(b"\xff\xc0", b"\0\0\xff\xc0"),
    "png under another name.jpg": encoded(picture(), "PNG"),
    "alpha.PNG": encoded(picture().convert("RGBA"), "PNG"),
    "palette.png": encoded(picture().convert("P"), "PNG"),
    "bits.png": encoded(picture().convert("1"), "PNG"),
    **{f"other.{kind}": encoded(picture(), kind) for kind in ("webp", "bmp", "gif", "tiff", "ppm")},
}


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_file_gives_pillows_pixels(name, tmp_path):
    root, expected = folder(tmp_path, {f"class/{name}": KINDS[name]}), by_pillow(KINDS[name])
    assert np.array_equal(ladle.ImageFolder(root)[0][0], expected)
    assert np.array_equal(ladle.ImageFolder(root, crop=(50, 61))[0][0], expected[35:85, 49:110])
    has_palette = name in ("palette.png", "other.gif")
    with pytest.warns(UserWarning, match="class numbers") if has_palette else nullcontext():
        grey = ladle.ImageFolder(root, channels=1)[0][0]
    assert distance(grey, by_pillow(KINDS[name], "L")[..., None]) < 1
    assert ladle.ImageFolder(root, channels=4, resize=30)[0][0].shape == (30, 40, 4)


def test_sixteen_bits_are_scaled_and_own_channels_can_be_kept():
    deep = np.arange(0, 65536, 256, np.uint16).reshape(16, 16)
    pixels = decode_image(encoded(Image.fromarray(deep), "PNG"), channels=None)
    assert np.array_equal(pixels, (deep >> 8)[..., None])
    own = [decode_image(KINDS[name], channels=None) for name in ("c.JPEG", "a.jpg", "alpha.PNG")]
    assert [pixels.shape[2] for pixels in own] == [1, 3, 4]


def test_a_crop_that_stops_the_decoder_early_is_exact(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(70, 45, 3), dtype=np.uint8)
    for subsampling in range(3):
        data = encoded(Image.fromarray(noise), subsampling=subsampling)
        image, _ = ladle.ImageFolder(folder(tmp_path, {"a.jpg": data}), decode=False)[0]
        for rows in range(1, 71):
            assert np.array_equal(image.decode(box=(0, 3, rows, 40)), by_pillow(data)[:rows, 3:43])


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("short", [700, 401, 256, 100, 33])
def test_resize_and_crop_agree_with_doing_one_after_the_other(kind, short, tmp_path):
    data = encoded(picture(401, 603), kind)
    root, long, crop = folder(tmp_path, {"a.jpg": data}), 603 * short // 401, short * 7 // 8
    whole = Image.open(io.BytesIO(data)).resize((long, short), Image.Resampling.BILINEAR)
    expected = np.asarray(whole)[(short - crop) // 2 :, (long - crop) // 2 :][:crop, :crop]
    assert distance(ladle.ImageFolder(root, resize=short, crop=crop)[0][0], expected) < 2.5
    assert distance(ladle.ImageFolder(root, resize=(short, long))[0][0], np.asarray(whole)) < 2.5


@pytest.mark.parametrize("shape", [(1, 1), (3, 500), (500, 3), (20, 30), (17, 17)])
def test_images_of_any_shape_fill_the_crop(shape, tmp_path):
    root = folder(tmp_path, {"a.jpg": encoded(Image.new("RGB", shape, (90, 90, 90)))})
    image, rng = ladle.ImageFolder(root, decode=False)[0][0], np.random.default_rng(0)
    results = [ladle.ImageFolder(root, crop=n, resize=r)[0][0] for n in (2, 32) for r in (None, 2)]
    results += [image.random_crop(n, rng, area=a) for n in (2, 32) for a in (None, (0.01, 1))]
    assert [pixels.shape[:2] for pixels in results] == ([(2, 2)] * 2 + [(32, 32)] * 2) * 2
    assert all((pixels == 90).all() for pixels in results)


def test_classes_labels_and_paths(tmp_path):
    names = ["cat/2.jpg", "cat/deep/1.jpg", "cat-big/é.jpg", "dog/_DSC1.jpg", "dog/a.jpg"]
    others = ["dog/notes.txt", "dog/._a.jpg", ".ipynb_checkpoints/a.jpg", "README"]
    source = ladle.ImageFolder(folder(tmp_path, dict.fromkeys(names + others, JPEG)), crop=8)
    assert source.classes == ["cat", "cat-big", "dog"]
    assert [source.path(index) for index in range(5)] == [str(tmp_path / name) for name in names]
    with ladle.Loader(source, 5) as loader:
        x, y = loader.peek()
        assert "Threads" in repr(loader)
    assert (x.shape, x.dtype, y.dtype) == ((5, 8, 8, 3), np.uint8, np.int64)
    assert y.tolist() == source.labels.tolist() == [0, 0, 1, 2, 2]
    folder(tmp_path, {"stray.png": JPEG})
    with pytest.raises(ValueError, match=r"stray\.png is in no class"):
        ladle.ImageFolder(tmp_path)


def test_a_remote_folder():
    fsspec.filesystem("memory").pipe({"/pets/cat/a.jpg": JPEG, "/pets/dog/b.jpg": JPEG})
    source = ladle.ImageFolder("memory://pets")
    assert (source.classes, source[1][1]) == (["cat", "dog"], 1)
    assert np.array_equal(source[1][0], by_pillow(JPEG))


def test_random_crops_follow_the_seed_and_differ_with_each_use(tmp_path):
    source = ladle.ImageFolder(folder(tmp_path, {"a/a.jpg": JPEG, "b/b.jpg": JPEG}), decode=False)

    def crops(area, **options):
        def augment(sample, rng):
            return sample[0].random_crop(32, rng, area=area)

        echo = ladle.Echo(4, buffer=2)
        with ladle.Loader(source, 1, augment=augment, echo=echo, **options) as loader:
            return np.concatenate(list(loader))

    for area in (None, (0.08, 1)):
        assert len({crop.tobytes() for crop in crops(area)}) == 8
        assert np.array_equal(crops(area), crops(area, workers=ladle.Threads(2)))
    assert np.array_equal(crops(None), crops(None, cache=ladle.Cache("1MB")))
    places = np.lib.stride_tricks.sliding_window_view(by_pillow(JPEG), (32, 32, 3))
    assert (places == crops(None)[0]).all(axis=(3, 4, 5)).any()


PNG = encoded(picture(), "PNG")
HUGE = JPEG.replace(b"\x08\x00\x78\x00\xa0", b"\x08\xff\x00\xff\x00")


@pytest.mark.parametrize("crop", [None, 8])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JPEG[:-200], "damaged"),
        (JPEG[:100], "cannot be opened"),
        (KINDS["progressive.jpg"][:-200], "damaged"),
        (KINDS["cmyk.jpg"][:-200], "damaged"),
        (PNG[:-200], "damaged"),
        (b"", "empty"),
        (b"<html>Not found", "<html>"),
        (HUGE, "65280 by 65280 pixels, more than max_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_the_others_still_come(data, cause, crop, tmp_path):
    source = ladle.ImageFolder(folder(tmp_path, {"a/1.jpg": JPEG, "a/2.jpg": data}), crop=crop)
    batches = iter(ladle.Loader(source, 1, workers=0))
    next(batches)
    with pytest.raises(ladle.FormatError, match=cause) as caught:
        next(batches)
    assert (caught.value.path, caught.value.id) == (str(tmp_path / "a/2.jpg"), 1)


def test_the_limit_can_be_set(tmp_path):
    root = folder(tmp_path, {"a.jpg": JPEG, "b.png": PNG})
    for index in range(2):
        assert ladle.ImageFolder(root, max_pixels=120 * 160)[index][0].shape == (120, 160, 3)
        with pytest.raises(ladle.FormatError, match="max_pixels=19199"):
            ladle.ImageFolder(root, max_pixels=120 * 160 - 1, decode=False)[index]


def test_a_state_follows_the_images_when_they_move(tmp_path):
    first = folder(tmp_path / "first", {"a/1.jpg": JPEG, "a/2.jpg": JPEG})
    state = ladle.Loader(ladle.ImageFolder(first), 1).state_dict()
    second = shutil.copytree(first, tmp_path / "second")
    ladle.Loader(ladle.ImageFolder(second), 1).load_state_dict(state)
    (second / "a/2.jpg").rename(second / "a/3.jpg")
    with pytest.raises(ladle.StateError):
        ladle.Loader(ladle.ImageFolder(second), 1).load_state_dict(state)


def test_paths_reach_workers_as_buffers_that_they_share(tmp_path):
    source = ladle.ImageFolder(folder(tmp_path, {f"a/{n}.jpg": b"" for n in range(500)}))
    assert len(pickle.dumps(source, 5, buffer_callback=[].append)) < 1500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop": 0}, "crop is 0"),
        ({"resize": (1, 2, 3)}, "height, width"),
        ({"resize": 0.5}, "whole number"),
        ({"channels": 2}, "channels is 2"),
        ({"decode": False, "crop": 8}, "decode method"),
    ],
)
def test_wrong_arguments(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        ladle.ImageFolder(tmp_path, **options)


def test_wrong_roots(tmp_path):
    with pytest.raises(FileNotFoundError, match="No images"):
        ladle.ImageFolder(tmp_path)
    with pytest.raises(ValueError, match="not a folder"):
        ladle.ImageFolder(folder(tmp_path, {"a.jpg": JPEG}) / "*.jpg")
