"""Optional libraries, imported at first need."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str | None, purpose: str, *, pip: str | None = None) -> Any:
    """Import `module`, or raise a `ModuleNotFoundError` that says how to install it.

    The advice names Ladle's `extra`. Without one it names `pip`, or else the module's package.
    """
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        advice = f". Run: pip install {pip or package}"
        if extra is not None:
            advice = f", which is not installed. In Ladle's folder, run: pip install '.[{extra}]'"
        raise ModuleNotFoundError(f"{purpose} needs {package}{advice}", name=package) from None
