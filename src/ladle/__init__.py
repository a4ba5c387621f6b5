"""A training-data loader whose batch size, weights and other settings can change while it runs.

The public interface is the names below, `ladle.testing`, and the modules named after frameworks.
All other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ladle._errors import FormatError, LadleError, SampleError, StateError, WorkerError
from ladle.batch import Batch
from ladle.fetch.cache.options import Cache
from ladle.fetch.workers.kinds import Processes, Threads
from ladle.loader import Loader
from ladle.orders.basic import Sequential, Shuffle
from ladle.plan.echo import Echo
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Milestones, Ramp, Tokens
from ladle.plan.shard import Shard
from ladle.sources.combine.mix import Mix
from ladle.sources.stream import Stream

if TYPE_CHECKING:
    from ladle.fetch.draws.draws import Draws
    from ladle.fetch.pipeline.images.normalize import Normalize
    from ladle.fetch.pipeline.images.random_crop import RandomCrop
    from ladle.fetch.samples.pad import Pad
    from ladle.orders.buckets import Buckets
    from ladle.orders.class_balanced import ClassBalanced
    from ladle.orders.curriculum import Curriculum
    from ladle.orders.feedback import Hardest, Prune
    from ladle.orders.lanes import Lanes
    from ladle.orders.runs import Runs, ShuffleBatches
    from ladle.orders.stripes import Stripes
    from ladle.orders.weighted import Weighted
    from ladle.packing.boundaries import varlen
    from ladle.packing.pack import Pack
    from ladle.plan.merging import merge_states
    from ladle.profiling import profile
    from ladle.report import Report
    from ladle.sources.combine.concat import Concat
    from ladle.sources.combine.split import split
    from ladle.sources.combine.subset import subset
    from ladle.sources.formats.arrow.source import Arrow
    from ladle.sources.formats.audio.encoded import EncodedAudio
    from ladle.sources.formats.audio.source import Audio
    from ladle.sources.formats.csv import Csv
    from ladle.sources.formats.images.crops import EncodedImage
    from ladle.sources.formats.images.listed import Images
    from ladle.sources.formats.images.source import ImageFolder
    from ladle.sources.formats.jsonl.source import Jsonl
    from ladle.sources.formats.npy import Npy
    from ladle.sources.formats.opening import open as open
    from ladle.sources.formats.parquet.source import Parquet
    from ladle.sources.formats.tar.source import Tar
    from ladle.sources.formats.tfrecord import TFRecords
    from ladle.sources.formats.tokens.source import TokenFiles
    from ladle.sources.windows import Windows
    from ladle.steering.balancer import RankBalancer
    from ladle.steering.ledger.ledger import Ledger
    from ladle.steering.noise_scale import NoiseScale, scale_learning_rate
    from ladle.training.evaluation import Evaluation

# Imported at first use, to keep `import ladle` quick.
_LATE = {
    "Audio": "sources.formats.audio.source",
    "Arrow": "sources.formats.arrow.source",
    "Buckets": "orders.buckets",
    "ClassBalanced": "orders.class_balanced",
    "Concat": "sources.combine.concat",
    "Csv": "sources.formats.csv",
    "Curriculum": "orders.curriculum",
    "Draws": "fetch.draws.draws",
    "EncodedAudio": "sources.formats.audio.encoded",
    "EncodedImage": "sources.formats.images.crops",
    "Evaluation": "training.evaluation",
    "Hardest": "orders.feedback",
    "ImageFolder": "sources.formats.images.source",
    "Images": "sources.formats.images.listed",
    "Jsonl": "sources.formats.jsonl.source",
    "Lanes": "orders.lanes",
    "Ledger": "steering.ledger.ledger",
    "NoiseScale": "steering.noise_scale",
    "Normalize": "fetch.pipeline.images.normalize",
    "Npy": "sources.formats.npy",
    "Pack": "packing.pack",
    "Pad": "fetch.samples.pad",
    "Parquet": "sources.formats.parquet.source",
    "Prune": "orders.feedback",
    "RandomCrop": "fetch.pipeline.images.random_crop",
    "RankBalancer": "steering.balancer",
    "Report": "report",
    "Runs": "orders.runs",
    "ShuffleBatches": "orders.runs",
    "Stripes": "orders.stripes",
    "TFRecords": "sources.formats.tfrecord",
    "Tar": "sources.formats.tar.source",
    "TokenFiles": "sources.formats.tokens.source",
    "Weighted": "orders.weighted",
    "Windows": "sources.windows",
    "merge_states": "plan.merging",
    "open": "sources.formats.opening",
    "profile": "profiling",
    "scale_learning_rate": "steering.noise_scale",
    "split": "sources.combine.split",
    "varlen": "packing.boundaries",
    "subset": "sources.combine.subset",
}
_MODULES = ("jax", "keras", "lightning", "ray", "tensorflow", "testing", "torch", "transformers")

# Without `open`, which would hide the built-in one after `from ladle import *`.
__all__ = [
    "Arrow",
    "Audio",
    "Batch",
    "Buckets",
    "Cache",
    "ClassBalanced",
    "Concat",
    "Csv",
    "Curriculum",
    "Draws",
    "Echo",
    "EncodedAudio",
    "EncodedImage",
    "Evaluation",
    "FormatError",
    "Hardest",
    "ImageFolder",
    "Images",
    "Jsonl",
    "LadleError",
    "Lanes",
    "Ledger",
    "Loader",
    "Milestones",
    "Mix",
    "NoiseScale",
    "Normalize",
    "Npy",
    "Pack",
    "Pad",
    "Parquet",
    "Passes",
    "Processes",
    "Prune",
    "Ramp",
    "RandomCrop",
    "RankBalancer",
    "Report",
    "Runs",
    "SampleError",
    "Sequential",
    "Shard",
    "Shuffle",
    "ShuffleBatches",
    "StateError",
    "Steps",
    "Stream",
    "Stripes",
    "TFRecords",
    "Tar",
    "Threads",
    "TokenFiles",
    "Tokens",
    "Weighted",
    "Windows",
    "WorkerError",
    "merge_states",
    "profile",
    "scale_learning_rate",
    "split",
    "subset",
    "varlen",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return import_module(f"ladle.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'ladle' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"ladle.{_LATE[name]}"), name)
        return value
