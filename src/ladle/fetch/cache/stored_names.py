"""Maps the names that disk caches store to Ladle's own classes and functions.

The strings here are on users' disks, so they must never change. The objects that they map to may
be moved and renamed freely.
"""

from ladle.fetch.cache.classes import named_class
from ladle.sources.adapt import _Polars
from ladle.sources.combine.subset import PermutedRange
from ladle.sources.formats.audio.encoded import EncodedAudio
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.source import _Listing
from ladle.sources.memory.frame_columns import NumpyColumn

# The paths in the pickles of samples. An object that moves is pickled by its new path from then
# on, so add a row for that path, and keep the old one.
PICKLED: dict[tuple[str, str], object] = {
    ("ladle.fetch.cache_codec", "named_class"): named_class,
    ("ladle.fetch.cache.classes", "named_class"): named_class,
    ("ladle.sources.formats.audio.encoded", "EncodedAudio"): EncodedAudio,
    ("ladle.sources.formats.crops", "EncodedImage"): EncodedImage,
    ("ladle.sources.formats.images.crops", "EncodedImage"): EncodedImage,
}

# The names that enter the digest after which a cache's file is named. Any other class of Ladle's,
# such as a source, enters by its present name. No module's path does.
DIGESTED: dict[type, str] = {
    _Listing: "_Listing",
    _Polars: "_Polars",
    EncodedAudio: "EncodedAudio",
    EncodedImage: "EncodedImage",
    NumpyColumn: "Array",
    PermutedRange: "PermutedRange",
}
