"""Image files, as a source of the samples in rows.py, and as one of photographs to crop."""

import functools

import numpy as np
from support.pictures import encoded, photo, written

import ladle
from laws.table_sources import Widened, new_folder

MOST = 100


@functools.cache
def swatches(n):
    """Each image is filled with its id, and its mask with one more."""
    root = new_folder()
    return [
        written(
            root,
            {
                f"{name}/{index}.png": encoded(np.full((2, 3), index + more, np.uint8), "PNG")
                for index in range(n)
            },
        )
        for more, name in enumerate(("images", "masks"))
    ]


def id_of(sample):
    pixels, label, mask = sample
    assert (pixels == label).all() and (mask == label + 1).all()
    return label


def images(n):
    files, masks = swatches(n)
    return Widened(ladle.Images(files, np.arange(n), masks), id_of)


@functools.cache
def photographs():
    """JPEGs that the kernel takes, a PNG among every five, and a mask for each."""
    root, sizes = new_folder(), [(64 + index % 7, 80 - index % 5) for index in range(MOST)]
    files = {
        f"{index}.image": encoded(photo(*size, index), "JPEG" if index % 5 else "PNG", quality=95)
        for index, size in enumerate(sizes)
    }
    masks = {
        f"{n}.mask": encoded(photo(*size)[..., 0] // 32, "PPM") for n, size in enumerate(sizes)
    }
    return written(root, files), written(root, masks)


SOURCES = {"images": images}
