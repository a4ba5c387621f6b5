"""A training-data loader that can be steered while it runs.

The names below, and the modules named after frameworks, are the whole public interface.
The modules that define them are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ladle._errors import FormatError, LadleError, SampleError, StateError, WorkerError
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

if TYPE_CHECKING:
    from ladle.fetch.pad import Pad
    from ladle.sources.formats.csv import Csv
    from ladle.sources.formats.image_folder import ImageFolder
    from ladle.sources.formats.npy import Npy
    from ladle.sources.formats.opening import open as open
    from ladle.sources.formats.parquet import Parquet
    from ladle.sources.formats.tar import Tar
    from ladle.sources.formats.tfrecord import TFRecords
    from ladle.sources.windows import Windows
    from ladle.steering.ledger import Ledger
    from ladle.steering.noise_scale import NoiseScale

# Imported at first use, to keep `import ladle` quick.
_LATE = {
    "Csv": "sources.formats.csv",
    "ImageFolder": "sources.formats.image_folder",
    "Ledger": "steering.ledger",
    "NoiseScale": "steering.noise_scale",
    "Npy": "sources.formats.npy",
    "Pad": "fetch.pad",
    "Parquet": "sources.formats.parquet",
    "TFRecords": "sources.formats.tfrecord",
    "Tar": "sources.formats.tar",
    "Windows": "sources.windows",
    "open": "sources.formats.opening",
}

# Without `open`, which would hide the built-in one after `from ladle import *`.
__all__ = [
    "Batch",
    "Cache",
    "Concat",
    "Csv",
    "Echo",
    "FormatError",
    "ImageFolder",
    "LadleError",
    "Ledger",
    "Loader",
    "Milestones",
    "NoiseScale",
    "Npy",
    "Pad",
    "Parquet",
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
    "TFRecords",
    "Tar",
    "Threads",
    "Windows",
    "WorkerError",
    "split",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LATE:
            raise AttributeError(f"module 'ladle' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"ladle.{_LATE[name]}"), name)
        return value
