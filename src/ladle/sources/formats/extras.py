"""Optional libraries, imported at first need."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which of Ladle's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed. "
            f"In Ladle's folder, run: pip install '.[{extra}]'",
            name=package,
        ) from None
