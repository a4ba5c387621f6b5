"""Finds and runs the user's code that a command names as MODULE:FUNCTION."""

import os
import sys
import traceback
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from ladle._errors import LadleError

# Path prefixes of Ladle's own files and of Python's import machinery.
_OURS = (
    f"{Path(__file__).parent.parent}{os.sep}",
    f"{Path(os.__file__).with_name('importlib')}{os.sep}",
    "<frozen",
)


def find(target: str) -> Any:
    """Return the object that `target` names. Its module may be the path of a file."""
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise click.UsageError(f"{target!r} is not MODULE:FUNCTION, such as train:make_loader.")
    folder, file = os.getcwd(), None
    if module.endswith(".py"):
        file = Path(os.path.abspath(module))
        if not file.is_file():
            raise click.ClickException(f"There is no file {module}. Check the path.")
        folder, module = str(file.parent), file.stem
    # Worker processes are given the same path.
    sys.path[:0] = dict.fromkeys([folder, os.getcwd()])
    imported = run(f"Importing {module}", import_module, module)
    if file is not None and getattr(imported, "__file__", None) != str(file):
        raise click.ClickException(f"The module {module} is not {file}. Rename the file.")
    try:
        found: Any = reduce(getattr, name.split("."), imported)
    except AttributeError:
        raise click.ClickException(
            f"The module {module} has no {name!r}. Check the name."
        ) from None
    return found


def run(doing: str, function: Any, *arguments: Any) -> Any:
    """Run the user's code. If it fails, say in which of its lines."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
        where = f", at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        problem = error if isinstance(error, LadleError) else f"{type(error).__name__}: {error}"
        raise click.ClickException(f"{doing} failed{where}: {problem}") from error
