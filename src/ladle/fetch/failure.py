"""An error kept as a value, so that it is raised at its own batch and no earlier."""

import pickle
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from ladle._errors import FormatError, LadleError, SampleError


class Failure:
    def __init__(self, error: LadleError, cause: BaseException | None = None) -> None:
        self.error = error
        self.cause = error.__cause__ if cause is None else cause

    @classmethod
    def of_sample(cls, index: int, stage: str, cause: BaseException) -> "Failure":
        if isinstance(cause, FormatError) and stage == "the source":
            error = FormatError(str(cause), cause.path, cause.offset)
            error.id = index
            return cls(error, cause.__cause__)
        message = (
            f"Sample {index} failed in {stage}: {describe(cause)}. "
            "Mend that sample, or leave it out of the source."
        )
        return cls(SampleError(message, index), cause)

    @classmethod
    def of_batch(cls, ids: Sequence[int], stage: str, cause: BaseException) -> "Failure":
        message = (
            f"{stage} failed on {name_samples(ids)}: {describe(cause)}. "
            "Pass workers=0 to debug it in this thread."
        )
        return cls(SampleError(message), cause)

    def throw(self) -> NoReturn:
        raise self.error from self.cause

    def __reduce__(self) -> tuple[Any, ...]:
        # A traceback cannot be pickled, and many an exception cannot be unpickled.
        if self.cause is None:
            return Failure, (self.error,)
        from ladle.fetch.pickling import dumps

        try:
            pickled = dumps(self.cause)
        except Exception:
            pickled = b""
        return _revive, (self.error, pickled, "".join(traceback.format_exception(self.cause)))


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
