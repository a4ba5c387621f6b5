"""Issues warnings at the user's own line, however deep in Ladle they arise."""

import sys
import warnings


def warn(message: str) -> None:
    level, frame = 2, sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ladle."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
