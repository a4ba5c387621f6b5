"""The samples that every source under the laws holds, {"id": i, "x": a row filled with i}, and
callbacks for them. Worker processes import this, so keep it light.
"""

import atexit
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np

# Wide enough that batches of a few rows go through shared slabs, and single rows do not.
WIDTH = 2048


@functools.cache
def folder():
    """For the files of sources. It lasts as long as the process."""
    path = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, path)
    return path


def sample(index):
    return {"id": index, "x": np.full(WIDTH, index, np.float64)}


def arrays(n, start=0):
    ids = np.arange(start, start + n)
    return {"id": ids, "x": np.repeat(ids[:, None], WIDTH, axis=1).astype(np.float64)}


# The callbacks all write to what they are given, which must do no harm.
def augment(row, rng):
    row["x"][0] += rng.random()
    return row


def collate(rows):
    return {name: np.array([row.pop(name) for row in rows]) for name in ("id", "x")}


def transform(data, rng):
    data["x"][:, 1] += rng.random()
    return data
