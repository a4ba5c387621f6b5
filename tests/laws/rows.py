"""The samples that every source under the laws holds: {"id": i, "x": a row filled with i}."""

import tempfile

import numpy as np

# Wide enough that batches of a few rows go through shared slabs, and single rows do not.
WIDTH = 2048
# For the files of sources. It lasts as long as the process.
FOLDER = tempfile.TemporaryDirectory()


def sample(index):
    return {"id": index, "x": np.full(WIDTH, index, np.float64)}


def arrays(n, start=0):
    ids = np.arange(start, start + n)
    return {"id": ids, "x": np.repeat(ids[:, None], WIDTH, axis=1).astype(np.float64)}
