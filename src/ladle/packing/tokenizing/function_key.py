"""Hashes a user's `tokenize` function, with everything it uses, to name its token files."""

import os
import re
from contextlib import suppress
from typing import Any

from ladle._warnings import warn
from ladle.fetch.cache.parts import ObjectWalk
from ladle.fetch.cache.walk import Trust, UnknownContentError, WalkContext
from ladle.sources.io.indexes import cache_folder

# The name of a token file, of a claim on one, or of a draft of either.
_OURS = re.compile(r"\.?[0-9a-f]{32}\.(tokens|claim)(\..*)?")

# Maps a function's digest after Ladle has called it to its digest before those calls.
_earlier: dict[str, str] = {}


class FunctionKey:
    """A function's digest, which stays the same even if tokenising changes the function's state.

    A function may count its calls or keep a cache. That state then differs between ranks, yet all
    ranks must give the token files of the next `Pack` the same names.
    """

    def __init__(self, function: Any) -> None:
        try:
            digest, self._files = _walked(function)
        except UnknownContentError as error:
            raise TypeError(
                f"Token files are named after the tokenizer, and Ladle cannot look into {error}. "
                "Make `tokenize` an object with a method cache_key() that returns its version."
            ) from None
        self.digest = _earlier.get(digest, digest)

    def after_use(self, function: Any) -> None:
        """Map the function's new state to the old digest. Warn if a file that it names changed."""
        with suppress(UnknownContentError):
            digest, files = _walked(function)
            _earlier[digest] = self.digest
            if changed := sorted(files.items() ^ self._files.items()):
                warn(
                    f"`tokenize` names {changed[0][0]} or its folder, and that file changed "
                    "meanwhile. Token files are named after such files, so other ranks and later "
                    "runs will tokenise everything again. Make `tokenize` an object that holds "
                    "the path, with a method cache_key() that returns its version."
                )


class _Context(WalkContext):
    """The context of the walk. It also records the files that the function names."""

    def __init__(self) -> None:
        super().__init__(cache_folder(), enters_libraries=False)
        self.files: dict[str, tuple[int, int]] = {}  # the size and the time of each that is named


class _Walk(ObjectWalk):
    """Hashes a function but ignores token files, which may be in a folder that it names."""

    _context: _Context

    def _add_file(self, path: str) -> None:
        if not _OURS.fullmatch(os.path.basename(path)):
            super()._add_file(path)
            with suppress(OSError, ValueError):
                status = os.stat(path)
                self._context.files[path] = status.st_size, status.st_mtime_ns


def _walked(function: Any) -> tuple[str, dict[str, tuple[int, int]]]:
    context = _Context()
    return _Walk(context, ()).key(function, Trust.NONE).digest, context.files
