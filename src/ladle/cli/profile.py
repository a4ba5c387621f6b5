"""`ladle profile`."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from fractions import Fraction
from functools import reduce
from importlib import import_module
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import click

from ladle._errors import LadleError
from ladle.cli import options
from ladle.cli.output import print_json, progress
from ladle.loader import Loader
from ladle.profiling import profile
from ladle.report import Report

_EXAMPLES = """\b
Examples:
  ladle profile train:make_loader
  ladle profile scripts/train.py:make_loader --seconds-per-step 80ms
  ladle profile train:make_loader --seconds 30 --report loading.html
"""
# How the names of files begin that are Ladle's, or Python's machinery for imports.
_OURS = (
    f"{Path(__file__).parent.parent}{os.sep}",
    f"{Path(os.__file__).with_name('importlib')}{os.sep}",
    "<frozen",
)


@click.command("profile", epilog=_EXAMPLES)
@click.argument("target", metavar="MODULE:FUNCTION")
@click.option(
    "--seconds", type=options.TIME, default=10, help="About how long to measure. Default: 10."
)
@click.option("--seconds-per-step", type=options.TIME, help="How long a training step takes.")
@options.default_index_dir
@options.report_file
@options.as_json
def command(
    target: str,
    seconds: Fraction,
    seconds_per_step: Fraction | None,
    report_path: str | None,
    as_json: bool,
) -> None:
    """Find where a loader's time goes, and which workers to use.

    FUNCTION takes no arguments and returns a ladle.Loader. MODULE is a file, or a module that
    can be imported from the working folder.
    """
    step = None if seconds_per_step is None else float(seconds_per_step)
    with _prints_on_stderr(), _made(target) as loader, progress("Profiling", None):
        result = profile(loader, step, seconds=float(seconds))
    if as_json:
        print_json(result.to_dict())
    else:
        click.echo(str(result))
    if report_path is not None:
        with _prints_on_stderr(), loader, progress("Recording", None):
            _record(loader, step, float(seconds) / 2, target, report_path)
        click.echo(f"The report is in {report_path}.", err=True)


@contextmanager
def _prints_on_stderr() -> Iterator[None]:
    """Keep what the user's code prints out of the JSON, in worker processes too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _made(target: str) -> Loader:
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
    imported = _users(f"Importing {module}", import_module, module)
    if file is not None and getattr(imported, "__file__", None) != str(file):
        raise click.ClickException(f"The module {module} is not {file}. Rename the file.")
    try:
        found: Any = reduce(getattr, name.split("."), imported)
    except AttributeError:
        raise click.ClickException(
            f"The module {module} has no {name!r}. Check the name."
        ) from None
    loader = _users(f"{name}()", found) if callable(found) else found
    if not isinstance(loader, Loader):
        raise click.ClickException(
            f"{target} gives a {type(loader).__name__}. Make it return a ladle.Loader, as in "
            "ladle.Loader(dataset, batch_size=64)."
        )
    return loader


def _users(doing: str, function: Any, *arguments: Any) -> Any:
    """Run the user's code. If it fails, say in which of its lines."""
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_OURS)]
        where = f", at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else ""
        problem = error if isinstance(error, LadleError) else f"{type(error).__name__}: {error}"
        raise click.ClickException(f"{doing} failed{where}: {problem}") from error


def _record(loader: Loader, step: float | None, seconds: float, title: str, path: str) -> None:
    """Run the loader as it is set up, with a pause for each training step."""
    report, end = Report(loader, title=title), perf_counter() + seconds
    while True:
        for _ in loader.batches():
            if step:
                sleep(step)
            report.record()
            if perf_counter() >= end:
                return report.save(path)
