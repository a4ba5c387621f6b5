"""Windows, as sources of the samples in rows.py."""

import numpy as np

import ladle
from laws.rows import WIDTH


def with_ids(windows):
    return {"id": np.arange(len(windows)), "x": windows}


def points(start, stop):
    """Points that give sample `i` as their window `i`, and two more that no window may take."""
    return np.append(np.repeat(np.arange(start, stop, dtype=np.float64), WIDTH), [-1, -1])


def between_gaps(n):
    first, second = points(0, n // 2), points(n // 2, n)
    time = np.arange(len(first) + len(second))
    time[len(first) :] += 1
    return with_ids(ladle.Windows(np.append(first, second), WIDTH, WIDTH, time=time))


def of_a_list(n):
    series = [points(start, min(start + 3, n)) for start in range(0, n, 3)]
    return with_ids(ladle.Windows(series, WIDTH, WIDTH))


SOURCES = {"windows between gaps": between_gaps, "windows of a list": of_a_list}
