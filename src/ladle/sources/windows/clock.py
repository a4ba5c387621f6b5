"""The times of the points, and times and spans that a user gives on the same scale."""

from __future__ import annotations

import datetime
import math
import numbers
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FIRST_DAY = {len("2024"): "-01-01", len("2024-06"): "-01"}


class Clock(NamedTuple):
    times: NDArray[Any]  # by row
    zoned: bool  # they had a time zone, and are now in UTC

    @classmethod
    def of(cls, times: NDArray[Any], *, zoned: bool) -> Clock:
        if times.dtype.hasobject and len(times):
            zoned = getattr(times[0], "tzinfo", None) is not None
            times = np.array(list(map(_plain, times)))
        if times.dtype.kind not in "iufmM" and len(times):
            kinds = " and ".join(sorted({type(time).__name__ for time in times.tolist()}))
            raise TypeError(
                f"time holds values of type {kinds}. Give numbers, dates or durations, with none "
                "missing. Parse text with pandas.to_datetime, and periods with .to_timestamp()."
            )
        return cls(times, zoned)

    @classmethod
    def joined(cls, clocks: list[Any]) -> Clock:
        kinds = {clock and (clock.kind, clock.zoned) for clock in clocks}
        if len(kinds) > 1 or None in kinds:
            raise TypeError(
                "The series have times of different kinds. Give them all numbers, or all dates, "
                "and a time zone to all or to none."
            )
        return cls(np.concatenate([clock.times for clock in clocks]), clocks[0].zoned)

    @property
    def kind(self) -> str:
        return {"M": "date", "m": "duration"}.get(self.times.dtype.kind, "number")

    def moment(self, given: Any) -> Any:
        """Return a time that can be compared with the clock's."""
        time = given
        if isinstance(time, str) and self.kind == "date":
            with suppress(ValueError):
                # A year, or a month, stands for its first day.
                time = datetime.datetime.fromisoformat(time + _FIRST_DAY.get(len(time), ""))
        if isinstance(time, datetime.date):
            aware = getattr(time, "tzinfo", None) is not None
            if self.kind == "date" and aware != self.zoned:
                raise ValueError(
                    f"Only one of the clock and the time {given!r} has a time zone. Give one to "
                    "both, as in '2024-06-01T00:00+02:00', or to neither."
                )
        time = _plain(time)
        if _kind(time) != self.kind:
            example = ", such as '2024-06-01'" if self.kind == "date" else ""
            raise TypeError(f"{given!r} is no time on this clock. Give a {self.kind}{example}.")
        return time

    def span(self, given: Any) -> Any:
        """Return `max_step` as the clock's steps can be compared with it, or None for no limit."""
        span, wanted = _plain(given), "number" if self.kind == "number" else "duration"
        if _kind(span) == "number" and span == math.inf:
            return None
        if _kind(span) != wanted:
            example = "" if wanted == "number" else ", such as datetime.timedelta(hours=1)"
            raise TypeError(f"max_step is {given!r}. Give a {wanted}{example}, or math.inf.")
        if not span > span * 0:
            raise ValueError(f"max_step is {given!r}. Use more than 0.")
        if wanted == "duration":
            try:
                np.greater(self.times[:0] - self.times[:0], span)
            except TypeError:
                raise TypeError(
                    f"max_step is {given!r}, which cannot be compared with steps of "
                    f"{self.times.dtype}: months differ in length. Give it in the clock's unit."
                ) from None
        elif self.times.dtype.kind == "f":
            # Steps that are meant to be 0.1 come out a little either side of it.
            return span + 2 * float(np.spacing(max(-self.times.min(), self.times.max())))
        return span


def _plain(time: Any) -> Any:
    """Return Python's and pandas's dates and durations as NumPy's."""
    if isinstance(time, (datetime.date, datetime.timedelta)) and hasattr(time, "to_numpy"):
        return time.to_numpy()
    if isinstance(time, datetime.datetime) and time.tzinfo is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    if isinstance(time, datetime.date):
        return np.datetime64(time)
    return np.timedelta64(time) if isinstance(time, datetime.timedelta) else time


def _kind(time: Any) -> str | None:
    if isinstance(time, (np.datetime64, np.timedelta64)):
        return "date" if isinstance(time, np.datetime64) else "duration"
    return "number" if isinstance(time, numbers.Real) and not isinstance(time, bool) else None
