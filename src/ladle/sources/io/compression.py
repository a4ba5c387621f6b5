"""Detects a file's compression from its first bytes, for all readers."""

import re

_SIGNATURES = {
    "gzip": re.compile(b"\x1f\x8b"),
    # Also match the magic of a block or of the stream's end, since a text may begin with "BZh".
    "bzip2": re.compile(rb"BZh\d(1AY&SY|\x17rE8P)"),
    "xz": re.compile(b"\xfd7zXZ"),
    # The second alternative is a skippable frame, with which pzstd starts its files.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "zip": re.compile(b"PK\3\4"),
}


def compression_of(head: bytes) -> str | None:
    """Name the compression whose signature a file begins with, given ten bytes or more.

    The signature of "zlib" is so weak that one plain file in 500 has it.
    """
    for name, signature in _SIGNATURES.items():
        if signature.match(head):
            return name
    is_zlib = len(head) >= 2 and head[0] & 0x0F == 8 and int.from_bytes(head[:2]) % 31 == 0
    return "zlib" if is_zlib else None
