"""Writes a table's results into the manual: its line of the one table, and the charts."""

import re

from . import charts, report
from .runner import ROOT

DOCS = ROOT / "docs"
_HEADER = "| Row | Medians | Targets |\n| --- | --- | --- |\n"
_TABLE = re.compile(rf"(?<={re.escape(_HEADER)})(\|.*\n)*")
_SIGNS = {">=": "≥", "<=": "≤", ">": ">", "<": "<"}
_TARGET = re.compile(r"(?:^|<br>)([^|<]+): ([\d.,]+) \(([≥≤<>]) ([\d.]+), (\S+)\)")


def publish(table, result, targets, order):
    page = DOCS / "reference/benchmarks.md"
    text = page.read_text()
    lines = {own.split(" | ")[0][2:]: own for own in _TABLE.search(text)[0].splitlines()}
    lines[table.name] = _line(table, result, targets)
    lines = {name: lines[name] for name in order if name in lines}
    page.write_text(_TABLE.sub(lambda _: "".join(f"{own}\n" for own in lines.values()), text, 1))
    charts.margins(
        {name: _targets(own) for name, own in lines.items()}, DOCS / "assets/benchmarks.png"
    )
    if draw := charts.OF_TABLES.get(table.name):
        draw(result["runs"], DOCS / f"assets/{table.name}.png")


def _line(table, result, targets):
    medians = report.medians(result["runs"], table.metrics)
    figures = [
        f"*{label}:* "
        + ", ".join(f"{name} {report.number(own[metric])}" for name, own in medians.items())
        for metric, label in table.metrics.items()
    ]
    verdicts = [
        f"{target.label}: {float(f'{target.value:.3g}'):,g} ({_SIGNS[target.relation]} "
        f"{target.goal}, {'met' if target.verdict == 'met' else '**missed**'})"
        for target in targets
        if target.binding
    ]
    return f"| {table.name} | {'<br>'.join(figures)} | {'<br>'.join(verdicts)} |"


def _targets(line):
    """Read a line's targets back, as (label, value, whether more is better, goal, met)."""
    return [
        (label, float(value.replace(",", "")), sign in "≥>", float(goal), verdict == "met")
        for label, value, sign, goal, verdict in _TARGET.findall(line.split(" | ")[2])
    ]
