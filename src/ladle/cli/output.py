"""Prints tables and progress bars. Piped output has no colour, wrapping or bars."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from ladle import _native
from ladle.report.formatting import printable


class Output:
    """A command's result in two forms: lines for a table, and facts for `--json`."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        """The facts named by `keys` stay null unless they are given."""
        self.facts: dict[str, Any] = dict.fromkeys(keys)
        self.lines: list[tuple[str, str, str]] = []

    def add(self, label: str, value: str, working: str = "", **facts: Any) -> None:
        self.lines.append((label, value, working))
        self.facts |= facts

    def print_lines(self) -> None:
        print_table(self.lines, ("", "bold cyan", "dim"))


def print_json(facts: Any) -> None:
    click.echo(json.dumps(facts, indent=2, allow_nan=False))


def print_table(
    rows: Iterable[Sequence[str]], styles: Sequence[str], header: Sequence[str] = ()
) -> None:
    """Print text in columns, one for each style. Nothing in it is taken for markup."""
    cells = [list(map(printable, row)) for row in rows]
    if not sys.stdout.isatty():
        # Avoid importing rich, which would be a sixth of the time that `ladle plan` takes.
        cells[:0] = [list(header)] * bool(header)
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in cells:
        table.add_row(*map(Text, row, styles))
    for column in table.columns:
        column.overflow = "fold"
    Console().print(table)


def note_missing_kernel() -> None:
    """Warn if the C kernel is missing. pip hides build output, so users would not know."""
    if _native.kernel is None:
        click.echo(
            "Ladle is installed without its C kernel, so shuffling, TFRecords, tables, large "
            "arrays and the ledger are slower. For full speed, install a C compiler and then "
            "Ladle again, with pip's --no-cache-dir --force-reinstall.",
            err=True,
        )


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Show a bar on stderr, if that is a terminal. Yield the function that advances it."""
    if not sys.stderr.isatty():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)
