"""Holds the times of the rows, and converts a user's times and spans to the same scale."""

from __future__ import annotations

import datetime
import math
import numbers
import re
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._casts import Loss, named_array, promoted_type

_FIRST_DAY = {len("2024"): "-01-01", len("2024-06"): "-01"}
# Text without a dash, such as "2024" or "20240601", might be a plain number.
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d)?")
# Python would drop what is finer than a microsecond.
_ISO_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0{0,3})?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
)


class Clock(NamedTuple):
    """The time of each row, from the `time` argument of `Windows`."""

    times: NDArray[Any]  # by row
    # Whether the times had a zone, and so were converted to UTC. None for a reader's: unknown.
    zoned: bool | None
    local: NDArray[Any] | None = None  # the same in their own zones, if `workdays` needs them

    @classmethod
    def of(cls, times: NDArray[Any], *, zoned: bool | None) -> Clock:
        if times.dtype.hasobject and len(times):
            zoned = getattr(times[0], "tzinfo", None) is not None
            times = named_array("time", list(map(_plain, times)))
        if times.dtype.kind not in "iufmM" and len(times):
            kinds = " and ".join(sorted({type(time).__name__ for time in times.tolist()}))
            raise TypeError(
                f"time holds values of type {kinds}. Give numbers, dates or durations, with none "
                "missing. Text must be like '2024-06-01' or '2024-06-01 09:30', all with a zone or "
                "all without. Parse other text with pandas.to_datetime, and periods with "
                ".to_timestamp()."
            )
        return cls(times, zoned)

    @classmethod
    def joined(cls, clocks: list[Any]) -> Clock:
        kinds = {clock and clock.kind for clock in clocks}
        zones = {clock and clock.zoned for clock in clocks} - {None}
        if len(kinds) > 1 or None in kinds or len(zones) > 1:
            raise TypeError(
                "The series have times of different kinds. Give them all numbers, or all dates, "
                "and a time zone to all or to none."
            )
        times = [clock.times for clock in clocks]
        try:
            joined = np.concatenate(times, dtype=promoted_type(times))
        except Loss as loss:
            raise ValueError(f"The times of the series do not fit together. {loss}") from None
        local = None if clocks[0].local is None else np.concatenate([one.local for one in clocks])
        return cls(joined, next(iter(zones), None), local)

    @property
    def kind(self) -> str:
        return {"M": "date", "m": "duration"}.get(self.times.dtype.kind, "number")

    def moment(self, given: Any) -> Any:
        """Convert a user's time to a value that can be compared with the clock's times."""
        time = given
        if isinstance(time, str) and self.kind == "date":
            with suppress(ValueError):
                # A year, or a month, stands for its first day.
                time = datetime.datetime.fromisoformat(time + _FIRST_DAY.get(len(time), ""))
        if isinstance(time, datetime.date):
            aware = getattr(time, "tzinfo", None) is not None
            if self.kind == "date" and self.zoned not in (None, aware):
                raise ValueError(
                    f"Only one of the clock and the time {given!r} has a time zone. Give one to "
                    "both, as in '2024-06-01T00:00+02:00', or to neither."
                )
        time = _plain(time)
        if _kind(time) != self.kind:
            example = ", such as '2024-06-01'" if self.kind == "date" else ""
            raise TypeError(f"{given!r} is no time on this clock. Give a {self.kind}{example}.")
        if self.kind != "number":
            self._check_unit(given, time, np.array([self.times.min(), self.times.max()]))
        elif self.times.dtype.kind in "iu" and math.isfinite(time):
            # Compared with a float, large integers would be rounded.
            return math.ceil(time) if isinstance(time, (float, np.floating)) else time
        return time

    def _check_unit(self, given: Any, time: Any, own: NDArray[Any]) -> None:
        """Raise if a time overflows the finer of the two units. NumPy would wrap it silently."""
        try:
            promoted_type([own, np.array([time])])
        except Loss:
            raise ValueError(
                f"{given!r} cannot be compared with a clock of {self.times.dtype}, because no one "
                "unit holds both. Give a value in the clock's unit, and within its range."
            ) from None

    def span(self, given: Any) -> Any:
        """Convert `max_step` to a value comparable with the clock's steps, or None for no limit."""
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
            self._check_unit(given, span, self.times[:0] - self.times[:0])
        elif self.times.dtype.kind == "f":
            # Steps that are meant to be 0.1 come out a little either side of it.
            return span + 2 * float(np.spacing(max(-self.times.min(), self.times.max())))
        return span


def from_iso_text(times: NDArray[Any]) -> NDArray[Any] | None:
    """Parse a column of ISO dates or times, as JSON holds them. Return None for any other column.

    Times with zones are returned as `datetime` objects, so that each keeps its zone.
    """
    if times.dtype.kind not in "OTU" or not len(times) or not isinstance(times[0], str):
        return None
    places: dict[str, int] = {}
    try:
        rows = [places.setdefault(text, len(places)) for text in times.tolist()]
        if all(map(_ISO_DATE.fullmatch, places)):
            return np.array(list(places), "M8")[rows]
        if not all(map(_ISO_TIME.fullmatch, places)):
            return None
        moments = list(map(datetime.datetime.fromisoformat, places))
    except (TypeError, ValueError):
        return None
    zones = {moment.tzinfo is not None for moment in moments}
    return (
        None if len(zones) > 1 else np.array(moments, object if True in zones else "M8[us]")[rows]
    )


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
