"""Builds the loading section of the report: throughput, waiting, batch size and stages."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from ladle.fetch.samples.stats_snapshot import SourceStats, Stats
from ladle.report import charts
from ladle.report.charts import PERCENT, Axis
from ladle.report.formatting import count, duration, number, size
from ladle.report.history import Point
from ladle.report.markup import Content, Markup, card, tag

T = TypeVar("T")
_STRETCHES = 60
_NAMED_RANKS = 8
# The shortest duration, which avoids dividing by zero when two steps have the same time.
_INSTANT = 1e-9


def headline(last: Point) -> Markup:
    figures = {
        f"samples a second{_whose(last)}": number(_rate(Point(), last)),
        "of the time spent waiting": f"{_waiting(Point(), last):.0%}",
        f"samples{_whose(last)}": f"{last.samples:,}",
        "steps": f"{last.steps:,}",
        "in all": duration(last.seconds),
    }
    pairs = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("dl", pairs, id="headline")


def over_time(points: list[Point], stats: Stats, first: Stats) -> Content:
    """Return the charts, and a line for each that would have nothing to show."""
    x = charts.time_axis(max(points[-1].seconds, _INSTANT))
    cards = [*_rates(x, points), _batch_size(x, points)]
    notes = []
    if any(point.echo_factor != 1 for point in points):
        edges, factors = _held(points, lambda point: point.echo_factor)
        cards.append(_setting("echo", "Echo factor", "uses of each load", x, edges, factors))
    else:
        notes.append("The echo factor was 1 throughout.")
    if len(points[-1].shares) > 1:
        cards.append(_shares(x, points))
    else:
        notes.append("There are no rank shares: one rank took every batch whole.")
    cards.append(_stages(stats, first))
    return tag("div", cards, class_="cards"), tag("p", " ".join(notes)) if notes else None


def sources(by_name: dict[str | int, SourceStats]) -> Markup:
    """Return a table of the sources of a mix."""
    titles = ("source", "wanted", "delivered", "samples", "passes")
    rows = [
        tag(
            "tr",
            tag("th", tag("bdi", name if isinstance(name, str) else f"source {name}")),
            tag("td", f"{number(100 * one.weight)}%"),
            tag("td", f"{number(100 * one.share)}%"),
            tag("td", f"{one.samples:,}"),
            tag("td", "unknown" if one.passes is None else number(one.passes)),
        )
        for name, one in by_name.items()
    ]
    table = tag("table", tag("tr", (tag("th", title) for title in titles)), rows)
    return card("sources", "Sources", "over all ranks, since the start of the run", table)


def _rates(x: Axis, points: list[Point]) -> list[Markup]:
    # Single steps are too uneven to read.
    kept = points[:1]
    for point in points[1:-1]:
        if min(point.seconds - kept[-1].seconds, x.high - point.seconds) >= x.high / _STRETCHES:
            kept.append(point)
    kept.append(points[-1])
    edges = [point.seconds for point in kept]
    rates, waits = ([each(*pair) for pair in pairwise(kept)] for each in (_rate, _waiting))

    def drawn(label: str, y: Axis, values: list[float], tips: list[str]) -> Markup:
        drawing = charts.line(x, y, edges, values)
        return charts.chart(label, x, y, drawing, edges, charts.tips_over_time(edges, tips))

    tips = [f"{number(rate)} samples a second" for rate in rates]
    throughput = drawn("Throughput over time", charts.amount_axis(max(rates)), rates, tips)
    waiting = drawn("Waiting over time", PERCENT, waits, [f"{wait:.0%} waiting" for wait in waits])
    return [
        card("throughput", "Throughput", f"samples a second{_whose(points[-1])}", throughput),
        card("waiting", "Waiting", "the loop's time that goes to getting batches", waiting),
    ]


def _batch_size(x: Axis, points: list[Point]) -> Markup:
    if all(point.batch_size for point in points[1:]):
        edges, sizes = _held(points, lambda point: point.batch_size or 0)
        unit = "rows a step" + ", over all ranks" * (len(points[-1].shares) > 1)
        return _setting("batch-size", "Batch size", unit, x, edges, sizes)
    means = [
        (end.samples - start.samples) / (end.steps - start.steps) for start, end in pairwise(points)
    ]
    edges = [point.seconds for point in points]
    return _setting("batch-size", "Batch size", "rows a step, on this rank", x, edges, means)


def _setting(
    name: str, title: str, unit: str, x: Axis, edges: list[float], values: Sequence[float]
) -> Markup:
    y, low, high = charts.amount_axis(max(values)), min(values), max(values)
    tips = [
        f"From {duration(at)}: {number(value)}" for at, value in zip(edges, values, strict=False)
    ]
    drawn = charts.chart(
        f"{title} over time", x, y, charts.stairs(x, y, edges, values), edges, tips
    )
    extent = number(low) + f" to {number(high)}" * (high > low)
    return card(name, title, f"{unit}: {extent}", drawn)


def _shares(x: Axis, points: list[Point]) -> Markup:
    edges, shares = _held(points, lambda point: point.shares)
    tips = [
        f"From {duration(at)}: {', '.join(map(str, own[:_NAMED_RANKS]))}"
        f"{', ...' * (len(own) > _NAMED_RANKS)} rows"
        for at, own in zip(edges, shares, strict=False)
    ]
    drawing = charts.bands(x, edges, shares)
    legend = [
        tag("li", f"rank {rank}: {count(rows, 'row')}", class_=charts.colour(rank))
        for rank, rows in enumerate(shares[-1])
    ]
    return card(
        "shares",
        "Rank shares",
        "each rank's part of a step, with rank 0 lowest",
        charts.chart("Rank shares over time", x, PERCENT, drawing, edges, tips),
        tag("ul", legend, class_="legend") if len(legend) <= _NAMED_RANKS else None,
    )


def _stages(stats: Stats, first: Stats) -> Markup:
    spent = {stage: seconds - first.stages[stage] for stage, seconds in stats.stages.items()}
    rows = [
        tag(
            "tr",
            tag("th", stage),
            tag("td", tag("div", style=f"width:{seconds / max(spent.values()):.1%}")),
            tag("td", duration(seconds)),
        )
        for stage, seconds in spent.items()
        if seconds > 0
    ]
    note = f"added over the workers, for {count(stats.reads - first.reads, 'read')}"
    if hits := stats.cache_hits - first.cache_hits:
        note += f" and {count(hits, 'cache hit')}"
    if fetched := stats.bytes_fetched - first.bytes_fetched:
        note += f", with {size(fetched)} fetched"
    return card("stages", "Time by stage", note, tag("table", rows))


def _held(points: list[Point], setting: Callable[[Point], T]) -> tuple[list[float], list[T]]:
    """Return the times between which a setting held, and its values."""
    edges, values = [0.0], [setting(points[1])]
    for point in points[2:-1]:
        if setting(point) != values[-1]:
            edges.append(point.seconds)
            values.append(setting(point))
    return [*edges, points[-1].seconds], values


def _whose(point: Point) -> str:
    return ", on this rank" * (len(point.shares) > 1)


def _rate(start: Point, end: Point) -> float:
    return (end.samples - start.samples) / max(end.seconds - start.seconds, _INSTANT)


def _waiting(start: Point, end: Point) -> float:
    return min(1.0, (end.waited - start.waited) / max(end.seconds - start.seconds, _INSTANT))
