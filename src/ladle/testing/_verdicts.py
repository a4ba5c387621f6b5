"""Helpers for the checks: they build the `AssertionError`s, and recognise factories."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ladle.fetch.samples.failure import describe


def broken(law: str, case: str, cause: str) -> AssertionError:
    return AssertionError(f"{law} is broken: {case}. Likely cause: {cause}.")


@contextmanager
def blaming(law: str, action: str, cause: str) -> Iterator[None]:
    """Turn an error in the user's code into an `AssertionError`, chained to that error."""
    try:
        yield
    except Exception as error:
        raise broken(law, f"{action} raised {describe(error)}", cause) from error


def is_maker(subject: Any) -> bool:
    """Tell whether `subject` is a factory (a function or class), not just a callable instance."""
    return isinstance(subject, (type, partial)) or inspect.isroutine(subject)
