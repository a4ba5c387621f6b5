"""Which workers a loader has: those that it was given, or those that "auto" has chosen."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.workers.kinds import Workers

if TYPE_CHECKING:
    from ladle.fetch.auto.cost_meter import Cost

# From the recipe, the cost of a row, the rows of a step, and whether the global generators were
# drawn from, to the workers to try, the best first. If none can start, reading stays inline.
Choose = Callable[[PipelineSpec, "Cost", int, bool], list[Workers]]


class WorkerChoice:
    """Outlasts the pools of a loader, which are started anew after each `close`.

    Attributes:
        workers: None while reading is inline. Under "auto" it is so until samples have been timed.
        choose: set under "auto".
        times_samples: whether the next pool begins by timing samples.
    """

    def __init__(self, workers: Workers | None, choose: Choose | None) -> None:
        self.workers, self.choose, self.times_samples = workers, choose, choose is not None
