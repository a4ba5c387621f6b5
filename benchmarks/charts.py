"""The manual's charts."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from . import balance, echo

BLUE, GREY = "#2a7ab0", "#8a8a8a"


def _median_run(runs, metric):
    return sorted(runs, key=lambda run: run[metric])[len(runs) // 2]


def accuracy(runs, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, own in runs.items():
        cost, reached, *_ = zip(*_median_run(own, "cost")["curve"], strict=True)
        label = echo.TRAINING.contenders[name].setup.split(",")[0].removeprefix("Echo(")
        label = label if name == "no-echo" else f"echo {label}"
        axes.plot(cost, reached, label=label, marker="o", markevery=[-1], linewidth=1.2)
    axes.axhline(echo.GOAL, color="grey", linestyle=":")
    axes.set(xlabel="time, in bare training steps", ylabel="test accuracy", ylim=(0.76, 0.875))
    axes.set(xlim=(0, None), title="Fashion-MNIST, with reads 6 times slower than the step")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def shares(runs, path):
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    for name, label, colour in (("equal", "equal shares", GREY), ("ladle", "RankBalancer", BLUE)):
        rows, times = np.transpose(_median_run(runs[name], "uneven")["curve"])
        above.plot(rows, color=colour, label=label, drawstyle="steps-post")
        below.plot(range(1, len(times)), times[1:], color=colour, linewidth=1.2)
    for number, slow in enumerate(balance.PHASES):
        start = number * balance.PHASE_STEPS
        text = "equal ranks" if slow is None else f"rank {slow} is {balance.SLOWDOWN} times slower"
        above.text(start + 1, balance.GLOBAL_BATCH * 0.92, text, fontsize=9)
        for axes in (above, below):
            axes.axvline(start, color=GREY, linestyle=":", linewidth=1)
    above.set(ylabel=f"rank 0's rows, of {balance.GLOBAL_BATCH}", ylim=(0, balance.GLOBAL_BATCH))
    above.legend(loc="lower left")
    below.set(xlabel="step", ylabel="ms a step", xlim=(0, len(times)), ylim=(0, None))
    figure.savefig(path, dpi=110)


OF_TABLES = {"echo": accuracy, "balance": shares}
