"""The `ladle profile` command, which profiles the loader that a user's function returns."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from fractions import Fraction
from time import perf_counter, sleep

import click

from ladle.cli import options, users_code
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
    found, name = users_code.find(target), target.rpartition(":")[2]
    loader = users_code.run(f"{name}()", found) if callable(found) else found
    if not isinstance(loader, Loader):
        raise click.ClickException(
            f"{target} gives a {type(loader).__name__}. Make it return a ladle.Loader, as in "
            "ladle.Loader(dataset, batch_size=64)."
        )
    return loader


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
