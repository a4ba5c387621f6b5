"""Writes a whole run's results into the manual: the machine, two tables, and the charts."""

import re
from dataclasses import dataclass

from . import charts, report
from .runner import ROOT

PAGE, CHARTS = ROOT / "docs/reference/benchmarks.md", ROOT / "docs/assets"
SIGNS = {">=": "≥", "<=": "≤", ">": ">", "<": "<"}
# Contenders that are no loader, and only show what the machine can do.
LIMITS = {"bare", "memcpy", "tokenizer"}


@dataclass(frozen=True)
class Comparison:
    """A line of the table of results. Every contender but Ladle's own and the limits is a peer."""

    table: str
    workload: str
    metric: str = "rate"
    unit: str = "samples/s"
    ours: str = "ladle"
    no_peers: tuple[str, ...] = ()


COMPARISONS = [
    Comparison("arrays", "Small images in memory"),
    Comparison("tabular", "A table in memory"),
    Comparison("windows", "Shuffled windows of a time series"),
    Comparison("runs", "Consecutive windows"),
    Comparison("ragged", "Lists from Parquet, padded"),
    Comparison("tfrecord", "TFRecords, parsed and verified"),
    Comparison("jpeg", "JPEG files, cropped"),
    Comparison("augment", "JPEG files, randomly cropped and normalised"),
    Comparison("audio", "Audio, resampled and padded"),
    Comparison("text", "Text to packed rows, first epoch", "first_run", "tokens/s"),
    Comparison("text", "Text to packed rows, later epochs", "later_epoch", "tokens/s"),
    Comparison("text", "Text to packed rows, later runs", "later_run", "tokens/s"),
    Comparison("tokens", "Token files to packed rows", unit="tokens/s"),
    Comparison("remote", "S3, as one rank of 8"),
    Comparison("transport", "Large samples from worker processes"),
    Comparison("python", "Samples that take much Python"),
    Comparison("latency", "Storage that answers slowly"),
    Comparison("drop-in: arrays", "The drop-in, on slices of arrays", ours="ladle in torch-slices"),
    Comparison("drop-in: transport", "The drop-in, on large samples", ours="ladle in torch"),
    Comparison("resize", "Time to a new batch size", "delay", "ms"),
    Comparison("start", "Time to the first batch", "time", "ms"),
    Comparison("start: resume", "Time to resume", "time", "ms"),
    Comparison("import", "Time to import", "time", "ms", no_peers=("numpy",)),
]


def publish(record):
    """Replace the page's generated parts with a run's, as build/benchmarks.json holds it."""
    tables, text = record["tables"], PAGE.read_text(encoding="utf-8")
    parts = {"machine": _machine(record), "results": _results(tables), "targets": _targets(tables)}
    for name, part in parts.items():
        before, _, after = re.split(rf"<!-- /?{name} -->", text)
        text = f"{before}<!-- {name} -->\n\n{part}\n\n<!-- /{name} -->{after}"
    PAGE.write_text(text, encoding="utf-8")
    for name, draw in charts.OF_TABLES.items():
        draw(tables[name]["runs"], CHARTS / f"{name}.png")


def _machine(record):
    machine = record["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"All figures come from one run of commit {machine['commit']}, on {machine['cores']} cores "
        f"of this processor: {machine['cpu']}.\nThe run used {versions}."
    )


def _results(tables):
    lines = []
    for one in COMPARISONS:
        medians = report.medians(tables[one.table]["runs"], [one.metric])
        figures = {name: own[one.metric] for name, own in medians.items()}
        others = {*LIMITS, *one.no_peers}
        peers = [name for name in figures if not name.startswith("ladle") and name not in others]
        is_time = one.unit == "ms"
        best = (min if is_time else max)(peers, key=figures.get)
        ours, theirs = figures[one.ours], figures[best]
        lines.append(
            [
                f"{one.workload} (`{one.table}`)",
                f"{report.number(ours)} {one.unit}",
                f"{best}: {report.number(theirs)}",
                report.number(theirs / ours if is_time else ours / theirs)
                + "\N{MULTIPLICATION SIGN}",
            ]
        )
    return report.grid(["Workload", "Ladle", "Best peer", "Ratio"], lines)


def _targets(tables):
    lines = []
    for name, table in tables.items():
        binding = [target for target in table["targets"] if target["binding"]]
        for target in binding or table["targets"]:
            goal = f"{SIGNS[target['relation']]} {target['goal']}" if binding else "none"
            missed = ": **missed**" if target["verdict"] == "MISSED" else ""
            lines.append([name, target["label"], report.number(target["value"]), goal + missed])
    return report.grid(["Row", "Figure", "Measured", "Target"], lines)
