"""The `ladle` command. Each subcommand is the function `command` of its module."""

import gc
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import click

from ladle._errors import LadleError
from ladle.cli.output import note_missing_kernel
from ladle.fetch.samples.failure import describe
from ladle.report.formatting import printable

_EXAMPLES = """\b
Examples:
  ladle plan --samples 560000 --batch-size 32 --replicas 8
  ladle inspect 'train-*.tfrecord' --verify
  ladle index s3://bucket/train --index-dir s3://bucket/train/indexes
  ladle tokenize 'corpus/*.parquet' --tokenizer openai-community/gpt2
  ladle profile train:make_loader
  ladle demo --report demo.html
"""


class _Commands(click.Group):
    """Imports only the command that is asked for, so that `ladle plan` answers at once."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return ["plan", "inspect", "index", "tokenize", "profile", "demo"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> Any:
        known = cmd_name in self.list_commands(ctx)
        return import_module(f"ladle.cli.{cmd_name}").command if known else None


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    epilog=_EXAMPLES,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.option("--version", is_flag=True, help="Show the version and exit.")
@click.pass_context
def _ladle(context: click.Context, version: bool) -> None:
    """How many steps, how much memory, what is in these files, and why is it slow?"""
    if version:
        click.echo(f"ladle {import_module('importlib.metadata').version('ladle')}")
        note_missing_kernel()
        context.exit()
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if arguments is None:
        # We own the process, so skip garbage collection at exit. It takes longer than a plan.
        gc.freeze()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _ladle.main(arguments, "ladle", standalone_mode=False) or 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ladle"
        _say("Error", f"{error.format_message()} See '{command} --help'.")
        return 2
    except (click.ClickException, LadleError, ValueError, TypeError, OSError, ImportError) as error:
        _say("Error", error)
        return 1
    except click.Abort:
        return 130
    except Exception as error:
        # A storage library has errors of its own, whose text alone may say little.
        _say("Error", describe(error))
        return 1


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _say("Warning", message)


def _say(kind: str, message: object) -> None:
    line = " ".join(part.strip() for part in str(message).splitlines())
    click.echo(f"{kind}: {printable(line)}", err=True)
