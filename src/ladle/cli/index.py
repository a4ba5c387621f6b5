"""The `ladle index` command, which builds indexes ahead of training."""

import os
from typing import Any

import click

from ladle.cli import options
from ladle.cli.contents import Contents
from ladle.cli.output import Output, print_json
from ladle.report.formatting import size
from ladle.sources.formats.storage import Command, under
from ladle.sources.io.indexes import cache_folder
from ladle.sources.remote.urls import shown

_EXAMPLES = """\b
Examples:
  ladle index 'train-{000..999}.tar'
  ladle index s3://bucket/train --index-dir s3://bucket/train/indexes
  ladle index prices.csv -o delimiter=';' --index-dir /shared/indexes
"""


@click.command("index", epilog=_EXAMPLES)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@options.index_dir
@options.reader_settings
@options.as_json
def command(
    paths: tuple[str, ...],
    index_dir: str | None,
    settings: tuple[tuple[str, Any], ...],
    as_json: bool,
) -> None:
    """Build the indexes of some files ahead of training.

    PATH is a file, folder, glob or URL. Give the reader the options that it will have in training.
    Copies of this command that share an --index-dir divide the files between them.
    """
    given = dict(settings)
    index_dir = given.setdefault("index_dir", index_dir)
    with under(Command(None, strict=True)) as run:
        contents = Contents(paths, given)
    sizes, output = [file.size for file in contents.files()], Output()
    output.add("Format", contents.format, format=contents.format)
    output.add("Files", f"{len(sizes):,}", size(sum(sizes)), files=len(sizes))
    output.add("Samples", f"{len(contents.source):,}", samples=len(contents.source))
    if run.outcomes:
        built, place = (
            contents.reader.files_indexed(run.outcomes[0].built),
            shown(index_dir or os.path.join(cache_folder(), "indexes")),
        )
        others = f"{len(sizes) - built:,} had an index, or got one from another process"
        output.add("Indexed", f"{built:,}", others * (built < len(sizes)), indexed=built)
        output.add("Kept in", place, kept_in=place)
    else:
        reason = "these files need no index that is kept"
        output.add("Indexed", "0", reason, indexed=0, kept_in=None)
    if as_json:
        print_json(output.facts)
    else:
        output.print_lines()
