"""The errors that Ladle raises while it runs. A wrong argument is a ValueError or a TypeError."""


class LadleError(Exception):
    """The base of Ladle's own errors."""


class SampleError(LadleError):
    """A sample could not be read, transformed or batched.

    `id` is the sample at fault, or None when a whole batch failed. The original error is
    the `__cause__`.
    """

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


class WorkerError(LadleError):
    """A worker could not start, kept dying or timed out.

    `id` is the sample that it was reading, or None.
    """

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


class FormatError(LadleError):
    """A file is damaged, or is not what its reader expects.

    `path` is the file. `offset` is the byte at which the damage was found, or None where the
    format cannot tell. `id` is the sample that a loader was reading, or None.
    """

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path, self.offset = path, offset
        self.id: int | None = None


class RemovedError(FormatError, SampleError, FileNotFoundError):
    """A file has been removed since its source was made. Programs catch it as any of the three."""


class StateError(LadleError):
    """A saved state does not fit this loader, or an iterator is out of date."""
