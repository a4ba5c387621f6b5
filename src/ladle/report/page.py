"""Puts the page together, and writes it."""

import os
from collections.abc import Callable
from importlib.resources import files
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ladle._files import replacing
from ladle.report import charts, loading, samples
from ladle.report.formatting import count, number
from ladle.report.history import History
from ladle.report.markup import Content, Markup, card, field, tag
from ladle.steering.ledger.ledger import Ledger
from ladle.steering.loader_view import view_of

# The browser itself then runs no script and makes no request, whatever the page holds.
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_BINS = 40
_LISTED = 20


def page(
    title: str,
    history: History,
    ledger: Ledger | None,
    hardest: int,
    show: Callable[[Any], Any] | None,
) -> str:
    loader, points = history.loader, history.points()
    stats = loader.stats
    body: list[Content] = [tag("h1", title), tag("p", tag("code", repr(loader)))]
    if points[-1].steps:
        body += [
            loading.headline(points[-1]),
            _section("Loading", loading.over_time(points, stats, history.first_stats)),
        ]
    else:
        body.append(_section("Loading", tag("p", "No step was recorded. Call record() at each.")))
    if stats.sources:
        body.append(_section("The mix", loading.sources(stats.sources)))
    if ledger is not None:
        body.append(_section("Losses", _losses(ledger)))
        if cards := samples.hardest(ledger, hardest, view_of(loader), show):
            body.append(_section("The hardest samples", tag("ol", cards, id="hardest")))
    if stats.errors:
        body.append(_section("Samples that failed", _failures(stats.errors)))
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", Markup(files("ladle.report").joinpath("style.css").read_text("utf-8"))),
    ]
    whole = tag("html", tag("head", head), tag("body", tag("main", body)), lang="en")
    return f"<!doctype html>\n{whole.html}\n"


def write(path: str | os.PathLike[str], html: str) -> None:
    target, data = Path(path).expanduser(), html.encode()
    if target.exists() and not target.is_file():
        # A device or a pipe must not be replaced, and a folder raises.
        target.write_bytes(data)
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as file:
        file.write(data)


def _section(title: str, content: Content) -> Markup:
    return tag("section", tag("h2", title), content)


def _losses(ledger: Ledger) -> Content:
    losses = ledger.smoothed_loss[np.isfinite(ledger.smoothed_loss)].astype(np.float64)
    broken = np.flatnonzero((ledger.times_seen > 0) & ~np.isfinite(ledger.last_loss))
    warning = None
    if len(broken):
        ids = ", ".join(map(str, broken[:_LISTED])) + ", ..." * (len(broken) > _LISTED)
        text = f"The last loss of {count(len(broken), 'sample')} is NaN or infinite: {ids}."
        warning = tag("p", text, class_="wrong")
    if not len(losses):
        return warning, tag("p", "The ledger holds no finite loss.")
    median, high = np.quantile(losses, [0.5, 0.99])
    facts = {
        "seen": f"{np.count_nonzero(ledger.times_seen):,} of {len(ledger):,}",
        "mean": number(losses.mean()),
        "median": number(median),
        "99th percentile": number(high),
    }
    if (correct := ledger.correct).count():
        facts["last predicted right"] = f"{correct.mean():.1%}"
    listed = tag("div", (field(*fact) for fact in facts.items()), class_="legend")
    note = "how many samples have each smoothed loss, on a log scale"
    return warning, card("losses", "Loss distribution", note, _histogram(losses), listed)


def _histogram(losses: Any) -> Markup:
    low, high = losses.min(), losses.max()
    if low == high:
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    # Losses often begin just above 0, where the axis would then have no label.
    low = 0 if 0 < low < high / _BINS else low
    counts, cuts = np.histogram(losses, _BINS, (low, high))
    x, y, edges = charts.span_axis(low, high), charts.log_axis(int(counts.max())), cuts.tolist()
    tips = [
        f"{number(start)} to {number(end)}: {count(amount, 'sample')}"
        for (start, end), amount in zip(pairwise(edges), counts.tolist(), strict=True)
    ]
    drawing = charts.bars(x, y, edges, np.log10(counts.clip(0.1)).tolist())
    return charts.chart("Loss distribution", x, y, drawing, edges, tips)


def _failures(errors: dict[int, str]) -> Markup:
    listed = islice(errors.items(), _LISTED)
    lines = [field(f"id {index}", text) for index, text in listed]
    if len(errors) > _LISTED:
        lines.append(tag("p", f"And {len(errors) - _LISTED:,} more, in loader.stats.errors."))
    return tag("div", lines, id="failures", class_="card")
