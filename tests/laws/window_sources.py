"""Windows, as sources of the samples in rows.py."""

import functools

import numpy as np

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.reader import Wrapper
from laws.rows import WIDTH, folder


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


@functools.cache
def of_a_file(n):
    """A series of working days for each sample, whose one window is counted back from its end."""
    ids, steps = np.divmod(np.arange(n * (WIDTH + 1)), WIDTH + 1)
    path = folder() / f"series-{n}.npz"
    days = np.busday_offset("2024-01-01", steps)
    np.savez(path, id=ids, x=np.where(steps, ids, -1.0), day=days, unread=steps)
    options = {"columns": "x", "static": "id", "align": "end", "workdays": True}
    return ladle.Windows(path, WIDTH, WIDTH, by="id", time="day", **options)


class Unmasked(Wrapper):
    """Padded windows without their mask, which the samples in rows.py do not have."""

    def __init__(self, windows):
        self.children = [as_reader(windows)]
        self.traits = self.children[0].traits

    def __len__(self):
        return len(self.children[0])

    def read(self, index):
        return self.unmasked(self.children[0].read(index))

    def gatherer(self):
        gather = self.children[0].gatherer()
        return lambda ids: self.unmasked(gather(ids))

    def unmasked(self, data):
        return {"id": data["id"], "x": data["x"]}

    def cache_identity(self):
        return self.children

    def probe(self, index):
        return self.children[0].probe(index)


def latest(n):
    """`x` is known one point ahead. The first series is short, and its padding is its value, 0."""
    lengths = np.array([3] + [WIDTH] * (n - 1))
    ids = np.repeat(np.arange(n), lengths)
    y = np.ones(len(ids))
    y[lengths.cumsum() - 1] = np.nan
    data = {"id": ids, "x": ids.astype(np.float64), "y": y}
    options = {"columns": "x", "static": "id", "future": "x", "targets": "y", "min_size": 1}
    return Unmasked(ladle.Windows(data, WIDTH - 1, horizon=1, by="id", **options).latest())


SOURCES = {
    "windows between gaps": between_gaps,
    "windows of a list": of_a_list,
    "windows of a file": of_a_file,
    "latest windows": latest,
}
