"""The errors that Ladle raises while it runs. A wrong argument is a ValueError or a TypeError."""


class LadleError(Exception):
    """The base class of Ladle's own errors. A wrong argument raises `ValueError` or `TypeError`."""


class SampleError(LadleError):
    """A sample could not be read, transformed or batched. The original error is `__cause__`.

    Attributes:

    - `id`: the id of the sample at fault, or `None` if a whole batch failed.
    """

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


class WorkerError(LadleError):
    """A worker could not start, kept dying or timed out.

    Attributes:

    - `id`: the id of the sample that the worker was reading, or `None`.
    """

    def __init__(self, message: str, id: int | None = None) -> None:
        super().__init__(message)
        self.id = id


class FormatError(LadleError):
    """A file is damaged, or is not in the format that its reader expects.

    Attributes:

    - `path`: the file.
    - `offset`: the byte at which the damage was found, or `None` if the format cannot tell.
    - `id`: the id of the sample that a loader was reading, or `None`.
    """

    def __init__(self, message: str, path: str | None = None, offset: int | None = None) -> None:
        super().__init__(message)
        self.path, self.offset = path, offset
        self.id: int | None = None


class RemovedError(FormatError, SampleError, FileNotFoundError):
    """A file was removed after its source was built. Users may catch any of the three bases."""


class StateError(LadleError):
    """A saved state does not fit this loader, or an iterator is out of date."""
