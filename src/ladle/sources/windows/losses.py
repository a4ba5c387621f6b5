"""Builds the warnings and errors about series that are left without a window."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._warnings import warn
from ladle.sources.windows.grid import Grid, Shape

OR_ALIGN = ', or pass align="end"'
_NAMED = 5


def too_short(shape: Shape, found: str, *, timed: bool = False) -> ValueError:
    """Return the error for data that gives no window at all."""
    size = "size" if shape.least == shape.size else "min_size"
    pad = ", or pass min_size to pad short windows" * (shape.least == shape.size > 1)
    hint = " If its clock has harmless gaps, pass max_step or workdays." * timed
    return ValueError(
        f"A sample spans {shape.reach} points, and {found}. Use a smaller {size}, stride or "
        f"horizon{pad}.{hint}"
    )


def warn_of_short(grid: Grid, lost: NDArray[Any]) -> None:
    """Warn of the series that are too short for any window."""
    if len(lost):
        total = np.count_nonzero(np.diff(grid.points.bounds))
        warn(
            f"{len(lost)} of {total} series are lost, because a sample needs {grid.shape.reach} "
            f"points without a gap: {_listed(lost)}. {_keep_short(grid.shape)}The attribute `lost` "
            "names them all."
        )


def warn_of_unaligned(grid: Grid, shift: int, begin: Ids, end: Ids, held: Any) -> None:
    """Warn of series that the last part of a split lacks, but would have with align="end"."""
    points = grid.points
    firsts, counts = grid.windows(shift, "end", end)
    lasts = (firsts + (counts - 1) * shift)[counts > 0]
    series = points.series(lasts)
    reaching = series[grid.point(lasts, grid.shape.targets.lead) >= begin[series]]
    if len(missed := np.unique(reaching[~held[reaching]])):
        warn(
            f"The last part of the split lacks {len(missed)} of the {len(np.unique(reaching))} "
            f"series that could have a window in it, because shift={shift} counts from the start "
            f'of each: {_listed(points.names[missed])}. Pass align="end" to count from the end.'
        )


def check_latest(grid: Grid, absent: NDArray[Any], held: int, unknown: int) -> None:
    """Warn of the series that `latest` leaves out, or raise if it leaves out all of them.

    `held` is how many it keeps. `unknown` is how many of the absent series are long enough, but
    lack the planned rows for their future columns.
    """
    if not len(absent):
        return
    shape, causes = grid.shape, ""
    if short := len(absent) - unknown:
        causes += (
            f" For {short}, the history does not end in {shape.window.reach} points without a gap. "
            f"{_keep_short(shape)}"
        ).rstrip()
    if unknown:
        causes += (
            f" For {unknown}, the future columns are not known through the horizon. After the last "
            f"target of each, add {shape.horizon * shape.stride} rows without a gap, which hold "
            "the future columns and have NaN for the targets."
        )
    message = f"latest() lacks {len(absent)} of {len(absent) + held} series: {_listed(absent)}."
    if not held:
        raise ValueError(message + causes)
    warn(message + causes)


def _keep_short(shape: Shape) -> str:
    if shape.least == 1:
        return ""
    remedy = "Pass min_size" if shape.least == shape.size else "Use a smaller min_size"
    return f"{remedy} to keep short series, padded and masked. "


def _listed(names: NDArray[Any]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_NAMED].tolist())
    return shown + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)
