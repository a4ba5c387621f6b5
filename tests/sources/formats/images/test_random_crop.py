"""`RandomCrop` and `Normalize`, called by hand."""

from collections import namedtuple

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import assert_same
from support.pictures import differences, encoded, noise, opened, photo

import ladle
from ladle.fetch.pipeline.images import normalize
from ladle.sources.formats.images import jpeg, views
from ladle.sources.formats.images.framing import anywhere

CROP = ladle.RandomCrop((24, 32), area=(0.3, 1), flip=True)
PHOTO = photo(72, 96)
JPEG = encoded(PHOTO, quality=95)


def rng(seed=0):
    return np.random.default_rng(seed)


def by_pillow(image, size, area, seed, resample=Image.Resampling.BILINEAR):
    draws = rng(seed)
    top, left, height, width, _ = anywhere(size, area, draws, image.height, image.width)
    image = image.resize(size[::-1], resample, (left, top, left + width, top + height))
    return np.asarray(ImageOps.mirror(image) if draws.random() < 0.5 else image)


@pytest.fixture(params=["kernel", "fallback"])
def _either_way(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(jpeg, "library", lambda: None)
        monkeypatch.setattr(views, "kernel", None)
        monkeypatch.setattr(normalize, "kernel", None)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("size", "area"), [((40, 50), None), ((200, 9), None), ((40, 50), (0.1, 1))]
)
def test_pixels_are_within_two_levels_of_pillows(kind, size, area):
    data, crop = encoded(noise(130, 150), kind), ladle.RandomCrop(size, area=area, flip=True)
    image = opened(data)
    for seed in range(8):
        results = [crop(own, rng(seed)) for own in (data, np.asarray(image), image)]
        assert differences(results[0], by_pillow(image, size, area, seed)).max() <= 2
        assert all(np.array_equal(own, results[0]) for own in results)
        assert all(own.flags.c_contiguous and own.flags.writeable for own in results)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("size", [72, 36, 18])
def test_a_jpeg_that_is_shrunk_while_it_is_decoded_is_within_three_levels_on_average(size):
    crop = ladle.RandomCrop(size, area=(0.8, 1), flip=True)
    for data in (encoded(photo(403, 451)), encoded(noise(403, 451), quality=90)):
        expected = by_pillow(opened(data), (size, size), (0.8, 1), size)
        assert 0 < differences(crop(data, rng(size)), expected).mean() < 3


def test_crops_cover_their_shares_and_half_are_flipped():
    ramps = np.dstack(np.meshgrid(np.arange(200.0), np.arange(200.0)))
    crops = np.array([CROP(ramps, rng(seed)) for seed in range(200)])
    across, down = crops[:, 0, -1, 0] - crops[:, 0, 0, 0], crops[:, -1, 0, 1] - crops[:, 0, 0, 1]
    shares = abs(across) * 32 / 31 * down * 24 / 23 / 200**2
    assert 0.29 < shares.min() < 0.35 and 0.9 < shares.max() <= 1.01
    assert 0.4 < (across < 0).mean() < 0.6
    assert all(ladle.RandomCrop(9)(ramps, rng(seed))[0, :, 0].argmin() == 0 for seed in range(20))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(40, 50), (40, 50, 1), (40, 50, 4), (40, 50, 7), (2, 1, 3)])
def test_an_array_keeps_its_type_and_its_channels(shape, dtype):
    cropped = CROP(np.full(shape, 255, dtype), rng())
    assert (cropped.shape, cropped.dtype) == ((24, 32, *shape[2:]), dtype)
    assert np.allclose(cropped, 255)


Pair = namedtuple("Pair", "mask photo")
MASK = (np.indices((72, 96)).sum(0) // 5 % 3 * 100).astype(np.uint8)
PALETTE = Image.fromarray(MASK).convert("P")
PALETTE.putpalette(noise(256, 1).tobytes())
SAMPLES = {
    "a tuple": ((PHOTO, 7, MASK), lambda own: (own[0], own[2])),
    "a list": ([JPEG, MASK], tuple),
    "a named tuple": (Pair(MASK, JPEG), lambda own: own[::-1]),
    "tar": ({"png": encoded(PALETTE, "PNG"), "jpg": JPEG}, lambda own: (own["jpg"], own["png"])),
    "records": (
        {
            "annotation": {"bytes": encoded(MASK, "PNG"), "path": None},
            "x": {"bytes": JPEG, "path": "a.jpg"},
        },
        lambda own: (own["x"], own["annotation"]),
    ),
    "Pillow": ({"label": PALETTE, "image": opened(JPEG)}, lambda own: (own["image"], own["label"])),
    "objects": ((JPEG, {"masks": np.stack([MASK] * 2)}), lambda own: (own[0], own[1]["masks"][1])),
    "a list of masks": ((JPEG, {"masks": [MASK]}), lambda own: (own[0], own[1]["masks"][0])),
    "a pair under a name": ({"image": (PHOTO, MASK)}, lambda own: own["image"]),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mask_gets_the_same_crop_by_nearest_neighbour(name):
    sample, pick = SAMPLES[name]
    for seed in range(4):
        cropped = CROP(sample, rng(seed))
        pixels, mask = pick(cropped)
        assert type(cropped) is type(sample)
        assert differences(pixels, CROP(PHOTO, rng(seed))).mean() < 3
        assert_same(mask, by_pillow(Image.fromarray(MASK), (24, 32), (0.3, 1), seed, 0))


def test_other_fields_stay_and_all_pictures_are_blended():
    others = {
        "image_id": 3,
        "image_features": np.ones((9, 20)),
        "attention_mask": np.ones((10, 10), int),
        "tokens": [1, 2, 3, 4, 5, 6],
        "text": b"BM is no image",
        "labels": np.eye(3),
    }
    cropped = CROP({"image_left": PHOTO, "image_right": JPEG, **others}, rng())
    assert_same(cropped.pop("image_left"), CROP(PHOTO, rng()))
    assert_same(cropped.pop("image_right"), CROP(JPEG, rng()))
    assert_same(cropped, others)


def around(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


BOX = [30, 20, 70, 45]
INSIDE = np.zeros((72, 96), np.uint8)
INSIDE[20:45, 30:70] = 1


@pytest.mark.parametrize("boxes", [np.array([BOX]), [BOX], {"boxes": [BOX]}, {"bbox": BOX}])
def test_boxes_move_with_the_mask(boxes):
    for seed in range(12):
        _, moved, mask = CROP((JPEG, boxes, INSIDE), rng(seed))
        moved = next(iter(moved.values())) if isinstance(moved, dict) else moved
        assert moved.dtype == np.float32 and differences(moved.ravel(), around(mask)).max() <= 1


def test_a_box_outside_the_crop_keeps_its_row_and_has_no_area():
    corners = np.array([[0, 0, 1, 1], [95, 71, 96, 72]])
    _, target = ladle.RandomCrop(8)((PHOTO, {"boxes": corners, "none": {"boxes": []}}), rng())
    assert target["boxes"].tolist() == [[0, 0, 0, 0], [8, 8, 8, 8]]
    assert target["none"]["boxes"].shape == (0, 4)


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_the_image_with_its_mask_and_boxes(orientation):
    data = encoded(PHOTO, orientation=orientation, quality=95)
    upright = np.asarray(ImageOps.exif_transpose(opened(data)))
    mask = np.asarray(
        ImageOps.exif_transpose(opened(encoded(INSIDE, "PNG", orientation=orientation)))
    )
    image = ladle.EncodedImage(data, exif_transpose=True)
    assert image.size == upright.shape[:2] and ladle.EncodedImage(data).size == (72, 96)
    assert_same(image.decode(), upright)
    assert_same(image.decode(box=(3, 5, 40, 21)), upright[3:43, 5:26])
    for seed in range(3):
        expected = CROP((upright, mask, [around(mask)]), rng(seed))
        for sample in [
            (image, INSIDE, [BOX]),
            (image, encoded(INSIDE, "PNG"), [BOX]),
            (ladle.EncodedImage(data, exif_transpose="image"), mask, [around(mask)]),
        ]:
            pixels, *labels = CROP(sample, rng(seed))
            assert differences(pixels, expected[0]).max() <= 1
            assert_same(tuple(labels), expected[1:])


TURNED = ladle.EncodedImage(encoded(PHOTO, orientation=6), exif_transpose=True)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (("cat.jpg", 1), "no image in a sample that holds int, str.*ladle.Images"),
        (np.zeros((3, 40, 50)), "Put the channels last"),
        (np.zeros((0, 5, 3)), "empty"),
        ((PHOTO, MASK[1:]), "A mask has 71 by 96 pixels, and the image has 72 by 96"),
        ({"image": JPEG, "seg": encoded(MASK[1:], "PNG")}, "'seg' has 71 by 96"),
        ({"image": JPEG, "image2": PHOTO[1:]}, "'image2' has 71 by 96.*on each"),
        ((TURNED, MASK.T), 'has 96 by 72.*exif_transpose="image"'),
        ((PHOTO, {"bbox": [[50, 50, 10, 10]]}), r"'bbox' holds \[50.0, 50.0, 10.0, 10.0\]"),
        ((PHOTO, {"boxes": [[1, 2, 3]]}), r"shape \(1, 3\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sample_that_cannot_be_cropped_is_refused(sample, message):
    with pytest.raises(ValueError, match=message):
        CROP(sample, rng())


MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize("first", [False, True])
def test_normalize_scales_the_pictures_of_any_structure(first):
    batch, masks, labels = np.stack([PHOTO, PHOTO[::-1]]), np.stack([MASK] * 2), np.eye(2)
    expected, scale = (batch / 255 - MEAN) / STD, ladle.Normalize(MEAN, STD, channels_first=first)
    expected = expected.transpose(0, 3, 1, 2) if first else expected
    result = scale(batch)
    assert result.dtype == np.float32 and result.flags.c_contiguous
    assert differences(result, expected).max() < 1e-6
    assert differences(scale(batch / 255), expected).max() < 1e-6
    assert_same(scale(batch[:, ::-1][0]), result[1])
    assert_same(scale((labels, batch, masks), rng()), (labels, result, masks))
    assert_same(scale([batch, ["a", "b"]]), [result, ["a", "b"]])
    assert_same(
        scale({"mask": batch, "x": batch, "boxes": np.ones((2, 5, 4))}),
        {"mask": batch, "x": result, "boxes": np.ones((2, 5, 4))},
    )
    assert_same(scale({"image1": batch, "image2": batch}), {"image1": result, "image2": result})


@pytest.mark.usefixtures("_either_way")
@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((5, 6, 7), (5, 1, 6, 7)),
        ((6, 7), (1, 6, 7)),
        ((6, 7, 1), (1, 6, 7)),
        ((2, 5, 6, 7, 3), (2, 5, 3, 6, 7)),
    ],
)
def test_normalize_takes_one_number_for_grey_or_for_all_channels(shape, expected):
    white = np.full(shape, 255, np.uint8)
    assert_same(ladle.Normalize(0.5, 0.25)(white), np.full(shape, 2, np.float32))
    assert_same(
        ladle.Normalize(0.5, 0.25, channels_first=True)(white), np.full(expected, 2, np.float32)
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ladle.RandomCrop(0), "size is 0"),
        (lambda: ladle.RandomCrop(1.5), "whole number"),
        (lambda: ladle.RandomCrop(10**5), "the limit is 80,000,000"),
        (lambda: ladle.RandomCrop(8, area=0.5), "two shares"),
        (lambda: ladle.RandomCrop(8, area=("a", "b")), "two shares"),
        (lambda: ladle.RandomCrop(8, area=(0.5, 2)), "two shares"),
        (lambda: ladle.RandomCrop(8, flip=0.5), "True or False"),
        (lambda: CROP(PHOTO, 0), "default_rng"),
        (lambda: ladle.Normalize("imagenet", 1), "mean is 'imagenet'"),
        (lambda: ladle.Normalize([0, 0], [1, 1, 1]), "2 numbers, and std has 3"),
        (lambda: ladle.Normalize(0, [1, 0, 1]), "above 0"),
        (lambda: ladle.Normalize(np.nan, 1), "finite"),
        (lambda: ladle.Normalize(MEAN, STD)(np.zeros((2, 3, 8, 8))), "channels last"),
        (lambda: ladle.Normalize(255 * MEAN, 255 * STD)(PHOTO), "by 255 too"),
        (lambda: ladle.Normalize(0, 1)(([JPEG], np.arange(1))), "no images"),
        (lambda: ladle.EncodedImage("cat.jpg"), "data is a str.*read_bytes"),
        (lambda: ladle.EncodedImage({"bytes": None, "path": None}), "data is None"),
        (lambda: ladle.EncodedImage(JPEG, exif_transpose="yes"), "exif_transpose is 'yes'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
