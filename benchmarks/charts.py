"""The manual's charts."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from . import balance, echo

MET, MISSED, PLAIN = "#2a7ab0", "#c8452c", "#8a8a8a"
_WIDEST = 16


def margins(rows, path):
    """Show by how much each row meets or misses the hardest of its targets."""

    def margin(target):
        _, value, more_is_better, goal, met = target
        over, under = (value, goal) if more_is_better else (goal, value)
        return min(over / under, _WIDEST) if over and under else 1 if met else 1 / 2

    hardest = {name: min(targets, key=margin) for name, targets in rows.items() if targets}
    figure = Figure(figsize=(8, 1 + 0.27 * len(hardest)), layout="constrained")
    axes = figure.subplots()
    for place, target in enumerate(hardest.values()):
        label, value, more_is_better, goal, met = target
        colour = MET if met else MISSED
        axes.plot([1, margin(target)], [place] * 2, color=colour, marker="o", markevery=[1])
        text = f"  {label}: {value:g}, {'at least' if more_is_better else 'at most'} {goal:g}"
        axes.text(max(1, margin(target)) * 1.02, place, text, va="center", fontsize=8)
    axes.axvline(1, color=PLAIN, linewidth=1)
    axes.set(xscale="log", xlim=(0.6, 12), ylim=(len(hardest) - 0.4, -0.6))
    axes.set(xlabel="times better than the goal", title="Each row against its hardest target")
    axes.set_xticks([0.7, 1, 1.5, 2, 4, 8], ["0.7", "1", "1.5", "2", "4", "8"])
    axes.set_yticks(range(len(hardest)), hardest)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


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
    for name, label, colour in (("equal", "equal shares", PLAIN), ("ladle", "RankBalancer", MET)):
        rows, times = np.transpose(_median_run(runs[name], "uneven")["curve"])
        above.plot(rows, color=colour, label=label, drawstyle="steps-post")
        below.plot(range(1, len(times)), times[1:], color=colour, linewidth=1.2)
    for number, slow in enumerate(balance.PHASES):
        start = number * balance.PHASE_STEPS
        text = "equal ranks" if slow is None else f"rank {slow} is {balance.SLOWDOWN} times slower"
        above.text(start + 1, balance.GLOBAL_BATCH * 0.92, text, fontsize=9)
        for axes in (above, below):
            axes.axvline(start, color=PLAIN, linestyle=":", linewidth=1)
    above.set(ylabel=f"rank 0's rows, of {balance.GLOBAL_BATCH}", ylim=(0, balance.GLOBAL_BATCH))
    above.legend(loc="lower left")
    below.set(xlabel="step", ylabel="ms a step", xlim=(0, len(times)), ylim=(0, None))
    figure.savefig(path, dpi=110)


OF_TABLES = {"echo": accuracy, "balance": shares}
