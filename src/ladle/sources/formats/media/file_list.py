"""Holds a long list of files in little memory."""

import os
import zlib
from collections.abc import Sequence

import numpy as np

from ladle.sources.io.files import File
from ladle.sources.io.indexes.names import outer_url


class FileList:
    """Packs millions of files into a few arrays, which worker processes share without copying.

    Attributes:
        checksum: covers the files' sizes, and their paths below their common folder. Saved states
            include it.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.remotes = list(dict.fromkeys(file.remote for file in files))
        numbers = {remote: number for number, remote in enumerate(self.remotes)}
        self._cache = next((file.cache for file in files if file.cache), None)
        texts = [
            os.fsencode(f"{file.path}\0{file.stamp}\0{file.key}\0{file.key_digest}")
            if file.remote
            else os.fsencode(f"{file.path}\0{file.stamp}\0\0")
            for file in files
        ]
        self._text = np.frombuffer(b"".join(texts), np.uint8)
        self._starts = np.cumsum([0, *map(len, texts)])
        self._numbers = np.array([(file.size, numbers[file.remote]) for file in files], np.int64)
        names = [file.identity.replace(os.sep, "/") for file in files]
        self._shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (URLs too)
        joined = os.fsencode("\0".join(name[self._shared :] for name in names))
        self.checksum = zlib.crc32(self._numbers[:, 0].astype("<i8").tobytes(), zlib.crc32(joined))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> File:
        start, stop = self._starts[index : index + 2].tolist()
        path, stamp, key, key_digest = os.fsdecode(self._text[start:stop].tobytes()).split("\0")
        size, number = self._numbers[index].tolist()
        if (remote := self.remotes[number]) is None:
            return File(path, size, stamp)
        return File(path, size, stamp, remote, key, key_digest=key_digest, cache=self._cache)

    def name(self, index: int) -> str:
        """Return a file's path below the common folder of all the files."""
        return self[index].identity.replace(os.sep, "/")[self._shared :]

    def versions(self) -> bytes:
        """Return the files' names, sizes and stamps, which go into the key of a disk cache."""
        files = map(self.__getitem__, range(len(self)))
        texts = (f"{file.identity}\0{outer_url(file)}\0{file.size}\0{file.stamp}" for file in files)
        return os.fsencode("\0".join(texts))
