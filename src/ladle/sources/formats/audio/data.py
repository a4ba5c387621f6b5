"""Provides the bytes of one audio file, either from memory or by reading only the needed pages."""

import os
from typing import Any

from ladle.sources.io.files import File


class Data:
    """The bytes of a file that is in memory."""

    def __init__(self, content: bytes) -> None:
        self._content, self.size = content, len(content)

    def read(self, offset: int, length: int) -> bytes:
        """Return a range of bytes. It is short only where the file ends."""
        return self._content[offset : offset + length]

    def view(self, offset: int, length: int) -> bytes | memoryview:
        """Like `read`, but avoid a copy where possible."""
        return memoryview(self._content)[offset : offset + length]

    def whole(self) -> bytes:
        return self._content


class PagedData(Data):
    """A file that is fetched on demand, each page at most once. It is not thread-safe."""

    def __init__(self, file: File, page: int) -> None:
        self._file, self._page, self.size = file, page, file.size
        self._pages: dict[int, bytes] = {}

    def read(self, offset: int, length: int) -> bytes:
        page, stop = self._page, min(offset + length, self.size)
        if stop <= offset:
            return b""
        numbers = range(offset // page, (stop - 1) // page + 1)
        if missing := [number for number in numbers if number not in self._pages]:
            self._fetch(range(missing[0], missing[-1] + 1))
        return b"".join(
            self._pages[number][max(0, offset - number * page) : stop - number * page]
            for number in numbers
        )

    def view(self, offset: int, length: int) -> bytes:
        return self.read(offset, length)

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def _fetch(self, numbers: range) -> None:
        page = self._page
        # A local cache hits only on the exact same range, so with one, fetch page by page.
        step = len(numbers) if self._file.cache is None else 1
        for first in numbers[::step]:
            run = self._file.read(first * page, step * page)
            self._pages |= {first + at: run[at * page : (at + 1) * page] for at in range(step)}


class Stream:
    """Wraps a `Data` as a file object for soundfile.

    libsndfile calls these methods from C, which cannot propagate an exception. So a failed read
    looks like the end of the file, and its exception is saved in `error`, to be raised later.
    """

    def __init__(self, data: Data) -> None:
        self._data, self._place = data, 0
        self.error: BaseException | None = None

    def tell(self) -> int:
        return self._place

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = min(max(0, offset + (0, self._place, self._data.size)[whence]), 2**62)
        return self._place

    def readinto(self, buffer: Any) -> int:
        try:
            piece = b"" if self.error else self._data.read(self._place, len(buffer))
        except BaseException as error:
            piece, self.error = b"", error
        buffer[: len(piece)] = piece
        self._place += len(piece)
        return len(piece)
