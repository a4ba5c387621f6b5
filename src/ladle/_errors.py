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


class StateError(LadleError):
    """A saved state does not fit this loader, or an iterator is out of date."""
