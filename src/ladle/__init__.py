"""A training-data loader that can be steered while it runs.

The names below are the whole public interface. The modules that define them are private.
"""

from ladle._errors import LadleError, SampleError, StateError, WorkerError
from ladle.batch import Batch
from ladle.fetch.cache import Cache
from ladle.fetch.workers import Processes, Threads
from ladle.loader import Loader
from ladle.orders.basic import Sequential, Shuffle
from ladle.plan.echo import Echo
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Milestones, Ramp
from ladle.plan.shard import Shard
from ladle.sources.concat import Concat
from ladle.sources.split import split
from ladle.sources.stream import Stream

__all__ = [
    "Batch",
    "Cache",
    "Concat",
    "Echo",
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
    "Stream",
    "Threads",
    "WorkerError",
    "split",
]
