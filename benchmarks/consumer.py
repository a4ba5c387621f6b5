"""The one consumer that every contender feeds, and the check on what it is fed."""

import time
import zlib

import numpy as np


def drain(batches, seconds, epoch_steps=None):
    """Take `(x, y)` batches for at least `seconds`, and give the samples per second.

    Given `epoch_steps`, stop after a whole number of epochs, so that the region holds one shuffle
    per epoch wherever it began. A contender too slow for one epoch stops on time, and may so
    escape its shuffle.
    """
    samples = 0
    clock = time.perf_counter
    start = clock()
    for steps, (_, y) in enumerate(batches, 1):
        samples += y.shape[0]
        elapsed = clock() - start
        if elapsed >= seconds and (not epoch_steps or steps % epoch_steps in (0, steps)):
            return samples / elapsed
    raise RuntimeError("The batches ran out before the clock did.")


def steady_rate(batches, *, warm_up, seconds, epoch_steps=None):
    """Time the first batch, then the rate once the workers run.

    The warm-up runs straight into the timed region, so the queues are as empty when the clock
    starts as when it stops.
    """
    start = time.perf_counter()
    next(batches)
    first = time.perf_counter() - start
    drain(batches, warm_up)
    return {"rate": drain(batches, seconds, epoch_steps), "first_batch": first * 1e3}


def digest(pairs):
    """Sum up `(row, label)` pairs: the order does not count, but the pairing does."""
    count = total = 0
    layouts = set()
    for row, label in pairs:
        count += 1
        total += zlib.crc32(row, zlib.crc32(int(label).to_bytes(8, "little")))
        layouts.add((row.dtype, row.shape))
    return count, total, layouts


def check_epoch(batches, expected_pairs, *, sizes, shuffled=True):
    """Raise unless the batches hold each expected pair once, in batches of the given `sizes`."""
    lengths, labels, expected_labels = [], [], []

    def delivered():
        for x, y in batches:
            x, y = np.asarray(x), np.asarray(y).tolist()
            lengths.append(len(y))
            labels.extend(y)
            yield from zip(x, y, strict=True)

    def expected():
        for row, label in expected_pairs:
            expected_labels.append(label)
            yield row, label

    got, wanted = digest(delivered()), digest(expected())
    if got != wanted:
        raise RuntimeError(f"The epoch's count, checksum and layout are {got}, not {wanted}.")
    if odd := set(lengths[:-1]) - set(sizes):
        raise RuntimeError(f"Got batches of {sorted(odd)} rows, not of {sorted(sizes)}.")
    if shuffled and labels == expected_labels:
        raise RuntimeError("The epoch was not shuffled.")
