"""Keeps an error as a value, so that it is raised at its own batch and no earlier."""

import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

from ladle._errors import FormatError, LadleError, SampleError


class Failure:
    """The error of a sample, a batch or a pool, passed on in place of the result.

    Workers return it, and the training thread calls `throw` when it reaches that batch. When it is
    pickled, the worker's traceback is kept as a note on the cause.
    """

    # Set by `tolerated`: what to do with the row, and a good sample that could fill it.
    handling = "raise"
    substitute: Any = None
    substitute_id: int | None = None
    # How many substitutes to skip, since workers were lost on them too.
    fatal_substitutes = 0

    def __init__(self, error: LadleError, cause: BaseException | None = None) -> None:
        self.error = error
        self.cause = error.__cause__ if cause is None else cause

    @property
    def id(self) -> Any:
        """The sample at fault, or None for a whole batch."""
        return getattr(self.error, "id", None)

    def tolerated(self, handling: str, index: int | None = None, sample: Any = None) -> "Failure":
        """Return a copy with this `handling`, and with sample `index` as its substitute."""
        failure = Failure(self.error, self.cause)
        failure.handling, failure.substitute_id, failure.substitute = handling, index, sample
        return failure

    @classmethod
    def of_sample(cls, index: int, stage: str, cause: BaseException) -> "Failure":
        if isinstance(cause, FormatError) and stage == "the source":
            error = type(cause)(str(cause), cause.path, cause.offset)
            error.id = index
            return cls(error, cause.__cause__)
        message = (
            f"Sample {index} failed in {stage}: {describe(cause)}. "
            "Mend that sample or the code that failed on it, or leave the sample out."
        )
        return cls(SampleError(message, index), cause)

    @classmethod
    def of_batch(
        cls, ids: Sequence[int], stage: str, cause: BaseException, *, inline: bool = False
    ) -> "Failure":
        remedy = "Its traceback is above" if inline else "Pass workers=0 to debug it in this thread"
        message = f"{stage} failed on {name_samples(ids)}: {describe(cause)}. {remedy}."
        return cls(SampleError(message), cause)

    def throw(self) -> NoReturn:
        raise self.error from self.cause

    def __reduce__(self) -> tuple[Any, ...]:
        # A traceback cannot be pickled, and many an exception cannot be unpickled.
        rest = {name: value for name, value in vars(self).items() if name not in ("error", "cause")}
        if self.cause is None:
            return Failure, (self.error,), rest
        from ladle.fetch.transport.pickling import dumps

        try:
            pickled = dumps(self.cause)
        except Exception:
            pickled = b""
        import traceback

        trace = "".join(traceback.format_exception(self.cause))
        return _revive, (self.error, pickled, trace), rest


def _revive(error: LadleError, pickled: bytes, trace: str) -> Failure:
    try:
        cause = pickle.loads(pickled)
    except Exception:
        cause = RuntimeError("The original exception could not be carried out of the worker.")
    cause.add_note(f"\nIn the worker:\n{trace.rstrip()}")
    return Failure(error, cause)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".rstrip(".: ")


def name_samples(ids: Sequence[int]) -> str:
    if len(ids) == 1:
        return f"sample {ids[0]}"
    more = f" and {len(ids) - 8} more" if len(ids) > 8 else ""
    return f"samples {', '.join(map(str, ids[:8]))}{more}"
