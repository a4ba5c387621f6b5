"""A training-data loader that can be steered while it runs.

The names below are the whole public interface. The modules that define them are private.
"""

from ladle._errors import LadleError, SampleError, StateError, WorkerError
from ladle.batch import Batch
from ladle.fetch.workers import Processes, Threads
from ladle.loader import Loader
from ladle.orders.basic import Sequential, Shuffle
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Milestones, Ramp
from ladle.plan.shard import Shard
from ladle.sources.concat import Concat
from ladle.sources.split import split

__all__ = [
    "Batch",
    "Concat",
    "LadleError",
    "Loader",
    "Milestones",
    "Passes",
    "Processes",
    "Ramp",
    "SampleError",
    "Sequential",
    "Shard",
    "Shuffle",
    "StateError",
    "Steps",
    "Threads",
    "WorkerError",
    "split",
]
