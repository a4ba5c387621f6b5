"""Runs the `ladle` command in this process."""

import io
import json
import shlex
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from ladle.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


def ladle_command(line):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(shlex.split(line))
    return Done(status, out.getvalue(), err.getvalue())


def facts(line, status=0):
    done = ladle_command(f"{line} --json")
    assert done.status == status, done.err
    return json.loads(done.out)


def refusal(line, status):
    """Return the one line of a command's error."""
    done = ladle_command(line)
    assert (done.status, done.out) == (status, "")
    assert done.err.startswith("Error: ") and done.err.count("\n") == 1
    return done.err
