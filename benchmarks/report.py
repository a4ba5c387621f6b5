"""Turns measurements into Markdown."""

import os
import platform
import statistics
import subprocess
from importlib import metadata
from pathlib import Path

PACKAGES = [
    *("numpy", "torch", "torchdata", "grain", "spdl", "tensorflow", "keras", "jax", "pyarrow"),
    *("pillow", "datasets", "tokenizers", "zephon", "megatron-core", "lhotse", "litdata"),
    *("webdataset", "mosaicml-streaming"),
]


def version(package):
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    git = subprocess.run(["git", "describe", "--always", "--dirty"], capture_output=True, text=True)
    return {
        "commit": git.stdout.strip() or "(unknown)",
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "system": f"{platform.system()} {platform.release()}",
        "versions": {"Python": platform.python_version()} | {p: version(p) for p in PACKAGES},
    }


def medians(runs, metrics):
    return {
        name: {metric: statistics.median(run[metric] for run in own) for metric in metrics}
        for name, own in runs.items()
    }


def number(value):
    """Three significant figures."""
    value = float(f"{value:.3g}")
    if value >= 1e6:
        return f"{value / 1e6:g}M"
    return f"{value / 1e3:g}k" if value >= 1e4 else f"{value:,g}"


def spread(values):
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def grid(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def heading(machine, repeats):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"# Benchmarks\n\n{machine['cpu']}, {machine['cores']} cores, {machine['system']}.\n"
        f"{versions}.\nEach figure is the median of {repeats} (least to greatest).\n"
    )


def section(table, result, targets):
    figures = [
        [name, table.contenders[name].setup]
        + [spread([run[metric] for run in runs]) for metric in table.metrics]
        for name, runs in result["runs"].items()
    ]
    verdicts = [
        [t.label, "-" if t.value is None else number(t.value), f"{t.relation} {t.goal}", t.verdict]
        for t in targets
    ]
    parts = [
        f"## {table.name}",
        table.workload,
        grid(["contender", "setup", *table.metrics.values()], figures),
        grid(["target", "measured", "goal", "verdict"], verdicts),
        *(f"{name} FAILED.\n\n```\n{error}\n```" for name, error in result["failures"].items()),
    ]
    return "\n\n".join(parts) + "\n"
