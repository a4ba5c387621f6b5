"""The data. Workers import this module, so it must import nothing heavier than NumPy."""

import gzip
import os
import time
from pathlib import Path

import numpy as np


def fashion_mnist(part="train"):
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

    def read(name, header):
        if not (folder / name).is_file():
            raise SystemExit(
                f"Fashion-MNIST is missing: there is no {folder / name}. Install it with "
                "`apt-get install dataset-fashion-mnist`, or set FASHION_MNIST to the folder "
                "that holds its *-ubyte.gz files."
            )
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
    return images, read(f"{part}-labels-idx1-ubyte.gz", 8).astype(np.int64)


def tabular():
    rng = np.random.default_rng(0)
    return rng.random((2_000_000, 32), np.float32), rng.integers(10, size=2_000_000)


class Ready:
    """Samples that cost nothing to make: one of a few float32 arrays, labelled with its index."""

    def __init__(self, length, shape):
        self.length = length
        # An odd count, so that a row paired with the wrong batch's label changes the digest.
        self.rows = list(np.random.default_rng(0).random((3, *shape), np.float32))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.rows[index % len(self.rows)], index


def compute(steps):
    total = 0
    for step in range(steps):
        total = (total + step) % 251
    return total


class Computed(Ready):
    """Each read holds the GIL for a fixed amount of work."""

    def __init__(self, length, shape, steps):
        super().__init__(length, shape)
        self.steps = steps

    def __getitem__(self, index):
        compute(self.steps)
        return super().__getitem__(index)


class Remote(Ready):
    """Each read waits 5 ms, as on a network store, and then owns the bytes that it received."""

    def __getitem__(self, index):
        time.sleep(0.005)
        row, label = super().__getitem__(index)
        return row.copy(), label


class Slow:
    """Rows behind a store that serves one every `seconds`, which may be changed on the way."""

    def __init__(self, x, y, seconds):
        self.x, self.y, self.seconds = x, y, seconds
        self._owed = 0.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        # A sleep of microseconds overshoots by more than it lasts, so the wait is run up as a debt.
        self._owed += self.seconds
        if self._owed > 0.002:
            start = time.perf_counter()
            time.sleep(self._owed)
            self._owed -= time.perf_counter() - start
        return self.x[index], self.y[index]


class Logged(Ready):
    """Each read appends its index to a file as an int64, whichever process makes it."""

    def __init__(self, length, shape, path):
        super().__init__(length, shape)
        self.path = path

    def __getitem__(self, index):
        with open(self.path, "ab", buffering=0) as log:
            log.write(np.int64(index).tobytes())
        return super().__getitem__(index)


class Indices:
    """A dataset of any length in no memory: each sample is its own index."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Fresh(Indices):
    """Each read makes 64 KiB of its own."""

    def __getitem__(self, index):
        return np.full(2**14, index, np.float32), index
