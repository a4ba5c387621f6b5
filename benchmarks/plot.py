"""Draws the manual's chart from the last run of the row `echo`: python -m benchmarks.plot"""

import json

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .echo import GOAL, TRAINING
from .runner import ROOT


def main():
    runs = json.loads((ROOT / "build" / "benchmarks.json").read_text())["tables"]["echo"]["runs"]
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, own in runs.items():
        median = sorted(own, key=lambda run: run["cost"])[len(own) // 2]
        cost, accuracy, *_ = zip(*median["curve"], strict=True)
        label = TRAINING.contenders[name].setup.split(",")[0].removeprefix("Echo(")
        label = label if name == "no-echo" else f"echo {label}"
        axes.plot(cost, accuracy, label=label, marker="o", markevery=[-1], linewidth=1.2)
    axes.axhline(GOAL, color="grey", linestyle=":")
    axes.set(xlabel="time, in bare training steps", ylabel="test accuracy", ylim=(0.76, 0.875))
    axes.set(xlim=(0, None), title="Fashion-MNIST, with reads 6 times slower than the step")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs" / "echo.png", dpi=110)


if __name__ == "__main__":
    main()
