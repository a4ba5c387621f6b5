"""Records a loader's workers: those that the user gave, or those that "auto" chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ladle.fetch.samples.spec import PipelineSpec
from ladle.fetch.workers.kinds import Workers

if TYPE_CHECKING:
    from ladle.fetch.auto.cost_meter import Cost

# Takes the spec, the cost of a row, the rows per step, and whether the user's code drew from the
# global random generators. Returns the workers to try, best first. If none can start, reading stays
# inline.
Choose = Callable[[PipelineSpec, "Cost", int, bool], list[Workers]]


class WorkerChoice:
    """A loader's current workers. `Fetcher` owns it, and `AutoPool` writes its decision to it.

    It outlives the loader's pools, which are started anew after each `close`.

    Attributes:
        workers: None while reading is inline. Under "auto", that lasts until samples are timed.
        choose: the function that picks workers under "auto", and otherwise None.
        times_samples: whether the next pool begins by timing samples.
    """

    def __init__(self, workers: Workers | None, choose: Choose | None) -> None:
        self.workers, self.choose, self.times_samples = workers, choose, choose is not None
