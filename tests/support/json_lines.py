"""Writes JSON Lines, plain or compressed."""

import gzip
import json

from ladle.sources.io.zstd import library


def lines(rows):
    return b"".join(json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows)


def zstd(data):
    """One frame, with a checksum."""
    return library().compress(data, options={library().CompressionParameter.checksum_flag: 1})


PACKERS = {"plain": bytes, "gzip": lambda data: gzip.compress(data, 1), "zstd": zstd}


def in_pieces(pack, data, size):
    """Members or frames end to end, which are cut with no regard for lines."""
    return b"".join(pack(data[at : at + size]) for at in range(0, len(data), size))
