"""What a benchmark declares: its contenders, how to check and measure one, and its targets."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

RELATIONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class Contender:
    """One way to do the work. `library` is imported before any clock starts."""

    library: str
    setup: str
    run: Callable | None = None


@dataclass(frozen=True)
class Table:
    """One workload.

    `prepare(folder)` runs once and gives the settings that all contenders share. `check` and
    `measure` take a contender and those settings, each time in a fresh process: the first raises
    if the data is wrong, the second gives a value for each of the `metrics`. `targets` takes
    `{contender: {metric: median}}`.
    """

    name: str
    workload: str
    contenders: dict[str, Contender]
    metrics: dict[str, str]
    check: Callable
    measure: Callable
    targets: Callable
    prepare: Callable = lambda folder: {}
    vary: Callable = lambda turn: {}  # settings that differ from round to round, such as a seed
    exact: bool = False  # its figures are counts that do not vary, so it is measured once


@dataclass(frozen=True)
class Target:
    """A figure and its goal. The value is None if a contender that it needs did not run."""

    label: str
    value: float | None
    relation: str
    goal: float
    binding: bool = True

    @property
    def verdict(self):
        if self.value is None:
            return "not run"
        if not self.binding:
            return "information"
        return "met" if RELATIONS[self.relation](self.value, self.goal) else "MISSED"


def figure(medians, metric, name="ladle"):
    return medians.get(name, {}).get(metric)


def ratio(medians, metric, over, under):
    top, bottom = figure(medians, metric, over), figure(medians, metric, under)
    return None if top is None or bottom is None else top / bottom


def versus(medians, metric, peer, relation, goal, *, binding=True):
    """A target on Ladle's median divided by a peer's."""
    value = ratio(medians, metric, "ladle", peer)
    return Target(f"{metric.replace('_', ' ')}, ladle / {peer}", value, relation, goal, binding)
