"""`ladle demo`."""

import click

from ladle.cli import options, tour

_EXAMPLES = """\b
Examples:
  ladle demo
  ladle demo --report demo.html
"""


@click.command("demo", epilog=_EXAMPLES)
@options.report_file
def command(report: str | None) -> None:
    """Train a small network, steering its loader as it runs.

    It echoes slow samples, grows the batch, finds wrong labels, and then stops and resumes in a
    new process. It takes some seconds, and downloads nothing.
    """
    tour.main(report)
