"""Draws SVG charts without scripts. Labels are HTML, so they do not stretch with the chart."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from ladle.report.formatting import duration
from ladle.report.markup import Content, Markup, tag

_SIDE = 1000
_COLOURS = 8
_TIME_UNITS = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


class Axis(NamedTuple):
    """The range of an axis, and its ticks as (value, label) pairs."""

    low: float
    high: float
    ticks: list[tuple[float, str]]

    def share(self, value: float) -> float:
        return min(max((value - self.low) / (self.high - self.low), 0), 1)


PERCENT = Axis(0, 1, [(quarter / 4, f"{25 * quarter}%") for quarter in range(5)])


def span_axis(low: float, high: float, spell: Callable[[float], str] = "{:.9g}".format) -> Axis:
    step = _round_step(high - low)
    marks = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, [(mark * step, spell(mark * step)) for mark in marks])


def time_axis(seconds: float) -> Axis:
    unit, name = next((pair for pair in _TIME_UNITS if seconds >= 2 * pair[0]), _TIME_UNITS[-1])
    _, _, ticks = span_axis(0, seconds / unit, lambda value: f"{value:g} {name}")
    return Axis(0, seconds, [(value * unit, label) for value, label in ticks])


def amount_axis(largest: float) -> Axis:
    """Return an axis from 0 to a round number above `largest`."""
    step = _round_step(largest or 1)
    marks = math.floor(largest / step) + 1
    return Axis(0, marks * step, [(at * step, _short(at * step)) for at in range(marks + 1)])


def log_axis(largest: int) -> Axis:
    """Return a log axis for counts. It starts below 1, so that a count of 1 is visible."""
    top = max(1, math.ceil(math.log10(largest)))
    powers = range(0, top + 1, math.ceil(top / 5))
    return Axis(-0.3, top, [(power, _short(10**power)) for power in powers])


def line(x: Axis, y: Axis, edges: Sequence[float], values: Sequence[float]) -> Content:
    """Draw rates, each at the middle of the stretch between two edges."""
    middles = [(start + end) / 2 for start, end in pairwise(edges)]
    ends = [(edges[0], values[0]), *zip(middles, values, strict=True), (edges[-1], values[-1])]
    return _filled(x, y, ends)


def stairs(x: Axis, y: Axis, edges: Sequence[float], values: Sequence[float]) -> Content:
    """Draw settings, each of which holds between two edges."""
    return _filled(x, y, _corners(edges, values))


def bands(x: Axis, edges: Sequence[float], parts: Sequence[Sequence[int]]) -> Content:
    """Draw stacked shares for each interval between `edges`, with the first at the bottom."""
    tops = [[top / sum(own) for top in accumulate(own)] for own in parts]
    return [
        _area(x, PERCENT, _corners(edges, [own[at] for own in tops]), f"band {colour(at)}")
        for at in reversed(range(len(parts[0])))
    ]


def bars(x: Axis, y: Axis, edges: Sequence[float], values: Sequence[float]) -> Content:
    return [
        _area(x, y, [(start, value), (end, value)], "band")
        for (start, end), value in zip(pairwise(edges), values, strict=True)
        if value > y.low
    ]


def colour(number: int) -> str:
    return f"c{number % _COLOURS}"


def tips_over_time(edges: Sequence[float], tips: Sequence[str]) -> list[str]:
    return [f"At {duration(end)}: {tip}" for end, tip in zip(edges[1:], tips, strict=True)]


def chart(
    label: str, x: Axis, y: Axis, drawing: Content, edges: Sequence[float], tips: Sequence[str]
) -> Markup:
    """Add axes to a drawing, and one tooltip for each interval between `edges`."""
    across = [_SIDE * x.share(edge) for edge in edges]
    targets = [
        tag("rect", tag("title", tip), x=f"{start:.1f}", width=f"{end - start:.1f}", height=_SIDE)
        for (start, end), tip in zip(pairwise(across), tips, strict=True)
    ]
    rules = "".join(f"M0 {_SIDE * (1 - y.share(value)):.0f}H{_SIDE}" for value, _ in y.ticks)
    return tag(
        "div",
        tag(
            "svg",
            [tag("path", d=rules, class_="rule"), drawing, targets],
            viewBox=f"0 0 {_SIDE} {_SIDE}",
            preserveAspectRatio="none",
            role="img",
            aria_label=label,
        ),
        [tag("span", text, class_="y", style=f"bottom:{y.share(at):.1%}") for at, text in y.ticks],
        [tag("span", text, class_="x", style=f"left:{x.share(at):.1%}") for at, text in x.ticks],
        class_="plot",
    )


def _corners(edges: Sequence[float], values: Sequence[float]) -> list[tuple[float, float]]:
    corners = [(edges[0], values[0])]
    for edge, (before, after) in zip(edges[1:], pairwise(values), strict=False):
        if before != after:
            corners += [(edge, before), (edge, after)]
    return [*corners, (edges[-1], values[-1])]


def _filled(x: Axis, y: Axis, points: list[tuple[float, float]]) -> Content:
    return _area(x, y, points, "area"), tag("polyline", points=_spelt(x, y, points))


def _area(x: Axis, y: Axis, points: list[tuple[float, float]], kind: str) -> Markup:
    outline = [(points[0][0], y.low), *points, (points[-1][0], y.low)]
    return tag("polygon", points=_spelt(x, y, outline), class_=kind)


def _spelt(x: Axis, y: Axis, points: list[tuple[float, float]]) -> str:
    return " ".join(f"{_SIDE * x.share(a):.0f},{_SIDE * (1 - y.share(b)):.0f}" for a, b in points)


def _round_step(span: float) -> float:
    """Return 1, 2 or 5 times a power of ten, of which a span holds from two to five."""
    power = 10.0 ** math.floor(math.log10(span / 2))
    return next(power * factor for factor in (5, 2, 1) if factor == 1 or span >= 2 * power * factor)


def _short(value: float) -> str:
    unit, suffix = next((pair for pair in _SUFFIXES if value >= pair[0]), (1, ""))
    return f"{value / unit:g}{suffix}"
