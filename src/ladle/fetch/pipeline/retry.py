"""Retries samples that failed with a transient error."""

from collections.abc import Callable, Iterator
from typing import Any

from ladle._retries import back_off, may_pass, retried
from ladle.fetch.samples.failure import Failure

__all__ = ["retried", "retry_rows"]

_Read = Callable[..., Iterator[list[Any]]]


def retry_rows(samples: list[Any], start: int, count: int, read: _Read, retries: int) -> None:
    """Reread, in place, the samples with a transient error. `samples[0]` is row `start`."""
    for retry in range(retries):
        rows = {
            row
            for row, sample in enumerate(samples, start)
            if type(sample) is Failure and may_pass(sample.cause)
        }
        if not rows:
            return
        back_off(retry)
        others = dict.fromkeys(row for row in range(count) if row not in rows)
        again = next(read(others, one_by_one=True))
        for row in rows:
            samples[row - start] = again[row]
