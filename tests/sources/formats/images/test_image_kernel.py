"""The kernel's decoding, scaling and normalising, each against its fallback."""

from pathlib import Path

import numpy as np
import PIL
import pytest
import simplejpeg
from support.effort import examples
from support.pictures import differences, encoded, noise, opened, photo

import ladle
from ladle._native import kernel
from ladle.fetch.pipeline.images import normalize
from ladle.sources.formats.images import jpeg, views
from ladle.sources.formats.images.views import View

pytestmark = pytest.mark.skipif(kernel is None, reason="The kernel is not built.")
needs_library = pytest.mark.skipif(jpeg.library() is None, reason="Pillow has no libjpeg-turbo.")

PHOTO = photo(131, 173)
FILES = {
    **{
        own: simplejpeg.encode_jpeg(PHOTO, 92, colorsubsampling=own)
        for own in ("444", "422", "420", "440", "411", "Gray")
    },
    "own codes": encoded(PHOTO, optimize=True, quality=97),
    "long codes": encoded(noise(131, 173) // 128 * 255, quality=100, subsampling=0),
    "long runs": encoded(np.indices((131, 173)).sum(0).astype(np.uint8) % 2 * 60, quality=60),
    "progressive": encoded(PHOTO, progressive=True),
    "restarts": encoded(PHOTO, restart_marker_blocks=5),
    "rgb": encoded(PHOTO, keep_rgb=True),
    "a trailer": encoded(PHOTO) + b"\xff\xd8 and more",
}


def random_view(rng, height, width):
    tall, wide = np.maximum(1, rng.random(2) * (height, width))
    top, left = rng.random(2) * (height - tall, width - wide)
    if rng.random() < 0.3:
        return View(int(top), int(left), int(tall), int(wide), (int(tall), int(wide)))
    size = np.array([tall, wide]) / rng.choice([0.4, 1, 2.3, 5, 11]) * rng.uniform(0.7, 1, 2)
    return View(top, left, tall, wide, tuple(np.ceil(size).astype(int).tolist()))


def by_kernel(window, flips=None):
    shape = window.box[2:] if flips is None else (*window.view.size, window.box[4])
    pixels = np.zeros(shape, np.uint8)
    return pixels if jpeg.run([window.task(pixels, flips)])[0] else None


@pytest.fixture
def by_simplejpeg(monkeypatch):
    monkeypatch.setattr(jpeg, "suits_kernel", lambda *_: False)
    return lambda window: jpeg.decode(window, *PHOTO.shape[:2])


def test_pillows_own_wheel_gives_the_quick_path():
    if not (Path(PIL.__file__).parents[1] / "pillow.libs").exists():
        pytest.skip("This Pillow is not from its wheel for Linux.")
    assert jpeg.library() is not None


@needs_library
@pytest.mark.parametrize("name", FILES)
def test_a_window_is_exactly_that_of_the_whole_image(name, by_simplejpeg):
    rng, steps = np.random.default_rng(0), set()
    for turn in range(examples(80, thorough=1000)):
        view = random_view(rng, 131, 173) if turn else View.whole(131, 173)
        window = jpeg.Window.of(FILES[name], 131, 173, 1 if turn % 4 == 3 else 3, view, 1)
        expected, flips = by_simplejpeg(window), bool(turn % 2)
        assert np.array_equal(by_kernel(window), expected)
        assert np.array_equal(
            by_kernel(window, flips), views.quick_bilinear(expected, window.view, flips)
        )
        steps.add(window.step)
    assert len(steps) > 1


@needs_library
@pytest.mark.parametrize("name", ["420", "own codes", "progressive", "restarts"])
def test_the_kernel_declines_a_damaged_file_or_agrees_on_it(name, by_simplejpeg):
    rng, sound, outcomes = np.random.default_rng(1), FILES[name], set()
    codes = sound.index(b"\xff\xc4")
    for turn in range(examples(150, thorough=3000)):
        data, place = bytearray(sound), rng.integers(codes, len(sound))
        if turn % 5:
            data[place] = rng.integers(256)
        else:
            del data[place : place + rng.integers(1, 400)]
        window = jpeg.Window.of(bytes(data), 131, 173, 3, View.whole(131, 173), 1)
        outcomes.add((pixels := by_kernel(window)) is None)
        assert pixels is None or np.array_equal(pixels, by_simplejpeg(window))
    assert outcomes == {True, False}


@needs_library
@pytest.mark.parametrize("name", ["420", "progressive", "restarts"])
def test_a_file_that_is_cut_short_below_the_window_is_declined(name):
    top = View(0, 0, 8, 8, (8, 8))
    for lost in (1, 2, 3, 100, len(FILES[name]) // 2, len(FILES[name]) - 2):
        assert by_kernel(jpeg.Window.of(FILES[name][:-lost], 131, 173, 3, top, 1)) is None


@pytest.mark.parametrize("channels", [1, 3])
def test_scaling_is_within_two_levels_of_pillow_and_the_same_on_any_processor(channels):
    rng, beyond_one = np.random.default_rng(channels), []
    for turn in range(examples(150, thorough=2000)):
        pixels = noise(*rng.integers(1, 120, 2), channels, turn)
        view, flips = random_view(rng, *pixels.shape[:2]), bool(turn % 2)
        quick = views.quick_bilinear(pixels, view, flips)
        apart = differences(quick, views.mirrored(views.bilinear(*views.part(pixels, view)), flips))
        assert apart.max() <= (0 if view.is_plain_crop else 2)
        beyond_one += (apart > 1).ravel().tolist()
        kernel.resize(pixels, pixels.shape, view, flips, plain := np.empty_like(quick), False)
        assert np.array_equal(plain, quick)
    assert np.mean(beyond_one) < 1e-4


def test_a_far_shrunken_image_keeps_its_mean():
    pixels = noise(3, 40_000)
    scaled = views.quick_bilinear(pixels, View(0, 0, 3, 40_000, (1, 2)), False)
    assert differences(scaled, opened(encoded(pixels, "BMP")).resize((2, 1), 2)).max() <= 2


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 3), (3, 5, 7, 1), (2, 9, 31, 4), (2, 190, 181, 3)])
def test_normalising_gives_the_bits_of_its_fallback(shape, first, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    numbers = np.linspace(0.3, 0.6, shape[3])
    scaling = normalize.scaling_of(ladle.Normalize(numbers, numbers / 2, channels_first=first))
    results = []
    # From several places within a line of the cache, with a guard on each side.
    for start in (1, 2, 3, 16):
        memory = np.full(pixels.size + 32, 77, np.float32)
        results.append(memory[start : start + pixels.size].reshape(scaling.shape(pixels)))
        scaling.write(pixels, results[-1])
        assert (memory[:start] == 77).all() and (memory[start + pixels.size :] == 77).all()
    monkeypatch.setattr(normalize, "kernel", None)
    scaling.write(pixels, expected := np.empty_like(results[0]))
    assert all(np.array_equal(result, expected) for result in results)


def test_the_kernel_refuses_buffers_that_do_not_fit():
    pixels, out = noise(8, 8), np.empty((4, 4, 3), np.uint8)
    for shape, view in [
        ((9, 8, 3), View(0, 0, 8, 8, (4, 4))),
        ((8, 8, 3), View(0, 0, 8, 8, (4, 5))),
        ((8, 8, 3), View(5, 0, 8, 8, (4, 4))),
        ((8, 8, 3), View(np.nan, 0, 8, 8, (4, 4))),
    ]:
        with pytest.raises(ValueError, match="do not fit"):
            kernel.resize(pixels, shape, view, False, out)
    ones = np.ones(3, np.float32)
    with pytest.raises(ValueError, match="do not fit"):
        kernel.normalize(pixels, 64, 3, ones, ones, False, np.empty(191, np.float32))
