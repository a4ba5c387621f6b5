"""Finds files of tokens, and pairs each Megatron .bin file with its .idx file."""

import os
import re
from collections.abc import Iterator

from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File
from ladle.sources.io.paths import Paths

_ENDING = re.compile(r"\.(bin|idx|npy)(\?.*)?$")


def is_token_file(name: str) -> bool:
    return _ENDING.search(name) is not None


def find_pairs(storage: Storage, paths: Paths) -> list[tuple[File, File | None]]:
    """Return each file of tokens with its .idx, if it has one. Either name stands for both."""
    paths = list(paths) if isinstance(paths, Iterator) else paths
    try:
        named = storage.find(paths, wanted=is_token_file, what="token files")
    except FileNotFoundError:
        # Megatron names a pair by what comes before the endings.
        prefixes = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
        named = list(storage.present([f"{prefix}.bin" for prefix in prefixes]).values())
        if len(named) < len(prefixes):
            raise
    by_name = {_name(file): file for file in named}
    partners = [other for name in by_name if (other := _partner(name)) and other not in by_name]
    known = by_name | storage.present(partners)
    pairs: list[tuple[File, File | None]] = []
    for file in named:
        name = _name(file)
        partner = known.get(_partner(name))
        if not name.endswith(".idx"):
            pairs.append((file, partner))
        elif partner is None:
            raise FileNotFoundError(f"{name} is an index, and {_partner(name)} is not beside it.")
        elif _partner(name) not in by_name:
            pairs.append((partner, file))
    return pairs


def _name(file: File) -> str:
    # Drop the query string of a signed URL.
    return _ENDING.sub(r".\1", file.path)


def _partner(name: str) -> str:
    stem, _, ending = name.rpartition(".")
    return {"bin": f"{stem}.idx", "idx": f"{stem}.bin"}.get(ending, "")
