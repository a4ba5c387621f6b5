"""Takes weekends and holidays out of the steps of a clock."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.sources.memory.frames import is_a
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.windows.clock import Clock


def calendar_of(workdays: Any) -> np.busdaycalendar | None:
    """Check the argument `workdays` of `Windows`."""
    if workdays is None or isinstance(workdays, (bool, np.bool_)):
        return np.busdaycalendar() if workdays else None
    if not isinstance(workdays, np.busdaycalendar):
        raise TypeError(
            f"workdays is {workdays!r:.80}. Give True for Monday to Friday, or a calendar, as in "
            "np.busdaycalendar(weekmask='Mon Tue Wed Thu Fri Sat', holidays=['2024-12-25'])."
        )
    return workdays


def local_times(column: Any, clock: Clock) -> NDArray[Any]:
    """Return the times of a clock as they are in their own zones, which decide the weekday."""
    if clock.kind != "date" or not np.can_cast("M8[D]", clock.times.dtype):
        raise TypeError(
            f"workdays needs a clock that tells the day, and time holds {clock.times.dtype}. "
            "Give dates, or leave out workdays."
        )
    if not clock.zoned:
        return clock.times
    if is_a(column, "polars", "Series") and column.dtype != sys.modules["polars"].Object:
        plain = column.dt.replace_time_zone(None)
    elif is_a(column, "pyarrow", "Array", "ChunkedArray"):
        plain = arrow("compute").local_timestamp(column)
    elif getattr(getattr(column, "dtype", None), "tz", None) is not None:
        plain = getattr(column, "dt", column).tz_localize(None)
    else:
        plain = np.array([time.replace(tzinfo=None) for time in column], object)
    return Clock.of(np.asarray(plain), zoned=False).times


def working_steps(steps: NDArray[Any], local: NDArray[Any], calendar: np.busdaycalendar) -> Any:
    """Subtract from each time step the days off that lie entirely within it.

    A day off that has rows is therefore counted like any other day.
    """
    days = local.astype("M8[D]")
    apart = np.diff(days).astype(np.int64)
    long = np.flatnonzero(apart > 1)
    off = apart[long] - 1 - np.busday_count(days[long] + 1, days[long + 1], busdaycal=calendar)
    long, off = long[off > 0], off[off > 0]
    # By local time, since summer time usually begins and ends on a day off.
    steps[long] = local[long + 1] - local[long] - off.astype("m8[D]")
    return steps
