"""Writes and opens the file of a `TokenShard`. `docs/reference/formats.md` has the format."""

import struct
from typing import Any

import numpy as np

from ladle.packing.shards import Damage, Fit, TokenShard, Values
from ladle.sources.formats.tokens.stored import StoredArray
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index, encode
from ladle.sources.io.indexes.container import if_whole

VERSION = 1

_MAGIC = b"LADLET%02d" % VERSION
_HEADER = struct.Struct("<8sQ")  # the magic, and the length of the index that follows
_ALIGNMENT = 64
# An index is about this long, apart from the 8 bytes for each document.
_LIKELY_BYTES = 1024


def encoded(shard: TokenShard) -> bytes:
    """Return the bytes of a shard that is in memory."""
    arrays = {name: np.asarray(values) for name, values in shard.fields.items()}
    arrays = {
        name: own.astype(own.dtype.newbyteorder("<"), copy=False) for name, own in arrays.items()
    }
    facts = {
        "tokens": shard.size,
        "fields": [[name, own.dtype.str] for name, own in arrays.items()],
        "fits": shard.fits,
        "damage": shard.damage,
    }
    index = encode(Index(facts, {"lengths": shard.lengths, "lasts": shard.lasts}))
    parts: list[Any] = [_HEADER.pack(_MAGIC, len(index)) + index]
    parts += [own.view(np.uint8).data for own in arrays.values()]
    return b"".join(piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT)))


def opened(file: File, documents: int) -> TokenShard | None:
    """Return the shard in a file without reading its tokens, or None if the file is damaged."""
    head = file.read(0, _LIKELY_BYTES + 8 * documents)
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        return None
    end = _HEADER.size + _HEADER.unpack_from(head)[1]
    index = if_whole(head[_HEADER.size : end] + file.read(len(head), end - len(head)))
    if index is None or len(index.arrays["lengths"]) != documents:
        return None
    facts, fields = index.facts, dict[str, Values]()
    for name, dtype in facts["fields"]:
        end += -end % _ALIGNMENT
        fields[name] = StoredArray(file, end, np.dtype(dtype), facts["tokens"])
        end += np.dtype(dtype).itemsize * facts["tokens"]
    if file.size != end + -end % _ALIGNMENT:
        return None
    fits = {name: Fit(*fit) for name, fit in facts["fits"].items()}
    damage = [Damage(*run) for run in facts["damage"]]
    return TokenShard(index.arrays["lengths"], index.arrays["lasts"], fields, fits, damage)
