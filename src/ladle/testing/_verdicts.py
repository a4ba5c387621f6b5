"""How a check fails, and what it takes for its subject."""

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
    """Turn an error in the user's code into a verdict, which keeps it as the cause."""
    try:
        yield
    except Exception as error:
        raise broken(law, f"{action} raised {describe(error)}", cause) from error


def is_maker(subject: Any) -> bool:
    """Tell a function or a class that makes the subject from a subject that can be called."""
    return isinstance(subject, (type, partial)) or inspect.isroutine(subject)
