"""Image files for tests, and what Pillow makes of them."""

import io

import numpy as np
from PIL import Image


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def photo(height=120, width=160, seed=0):
    """Smooth colours with a little grain, so that a JPEG has both short and long blocks."""
    smooth = Image.fromarray(noise(7, 9, 3, seed)).resize((width, height), Image.Resampling.BICUBIC)
    grain = noise(height, width, 1, seed) // 8 * (np.arange(width) < width // 2)[:, None]
    return (np.asarray(smooth) * 0.87 + grain).astype(np.uint8)


def encoded(pixels, kind="JPEG", *, orientation=None, **options):
    if orientation is not None:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = orientation
    image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def written(root, files):
    """Write files by their names, and return their paths."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return [str(root / name) for name in files]


def differences(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, np.float64) - np.asarray(second))
