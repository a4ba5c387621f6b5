"""The `ladle inspect` command, which describes files and checks them for damage."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import click
import numpy as np

from ladle.cli import options
from ladle.cli.audio import describe_audio
from ladle.cli.contents import Contents
from ladle.cli.damage import Damage, all_damage, noticed_damage
from ladle.cli.images import describe_images
from ladle.cli.output import Output, print_json, print_table, progress
from ladle.report.formatting import count, printable, size
from ladle.sources.formats.audio.source import AudioReader
from ladle.sources.formats.file_reader import Field
from ladle.sources.formats.storage import Command, under

_EXAMPLES = """\b
Examples:
  ladle inspect train.parquet
  ladle inspect 'train-{000..099}.tar' --verify
  ladle inspect prices.csv -o delimiter=';' -o skip_lines=2 --json
"""
_KEYS = ("format", "files", "file_bytes", "samples", "sample_bytes", "classes", "schema")
_LISTED = 10


@click.command("inspect", epilog=_EXAMPLES)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--verify", is_flag=True, help="Read and check every sample.")
@options.reader_options
@options.as_json
def command(
    paths: tuple[str, ...], verify: bool, settings: tuple[tuple[str, Any], ...], as_json: bool
) -> None:
    """Show the format, count, schema and sizes of some files.

    PATH is a file, folder, glob or URL. The exit status is 1 if any damage is found.
    """
    with _new_indexes() if verify else nullcontext():
        contents = Contents(paths, dict(settings) | ({"index_dir": None} if verify else {}))
    samples = len(contents.source)
    if verify:
        with progress("Verifying", samples) as advance:
            damage = all_damage(contents, advance)
    else:
        damage = noticed_damage(contents)
    output, fields = _overview(contents), contents.fields()
    lost = sum(fault.samples for fault in damage)
    if verify:
        output.add("Damaged", f"{lost:,}", "every sample was read")
    else:
        seen = f"at least {lost:,}" if damage else "none seen"
        output.add("Damaged", seen, "--verify reads every sample")
    if as_json:
        schema, faults = ([one._asdict() for one in some] for some in (fields, damage))
        print_json(output.facts | {"schema": schema, "verified": verify, "damage": faults})
    else:
        output.print_lines()
        _print_details(fields, damage)
    if damage:
        raise click.ClickException(
            f"{'' if verify else 'At least '}{lost:,} of {count(samples, 'sample')} "
            f"{'is' if lost == 1 else 'are'} damaged, the first in {damage[0].path}."
        )


@contextmanager
def _new_indexes() -> Iterator[None]:
    """Ignore stored indexes, because a file can be corrupted and keep its size and date."""
    before = os.environ.get("LADLE_CACHE_DIR")
    with tempfile.TemporaryDirectory() as folder, under(Command(None)):
        os.environ["LADLE_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["LADLE_CACHE_DIR"]
            if before is not None:
                os.environ["LADLE_CACHE_DIR"] = before


def _overview(contents: Contents) -> Output:
    output, source = Output(_KEYS), contents.source
    output.add("Format", contents.format, format=contents.format)
    sizes = [file.size for file in contents.files()]
    output.add("Files", f"{len(sizes):,}", files=len(sizes))
    working = ""
    if len(sizes) > 1:
        working = f"files of {size(min(sizes))}" + f" to {size(max(sizes))}" * (len(set(sizes)) > 1)
    output.add("Stored", size(sum(sizes)), working, file_bytes=sum(sizes))
    output.add("Samples", f"{len(source):,}", samples=len(source))
    if contents.sound:
        each, working = contents.weight()
        output.add("Sample memory", size(each), working, sample_bytes=each)
        output.add("All in memory", size(each * len(source)), f"{len(source):,} x {size(each)}")
    if isinstance(contents.reader, AudioReader):
        describe_audio(contents.reader, output)
    describe_images(contents, output)
    if getattr(source, "classes", None) not in (None, [""]):
        counts = np.bincount(source.labels, minlength=len(source.classes)).tolist()
        classes = dict(zip(source.classes, counts, strict=True))
        listed = [f"{name} ({images:,})" for name, images in classes.items()][:_LISTED]
        listed += [f"and {len(classes) - _LISTED:,} more"] * (len(classes) > _LISTED)
        output.add("Classes", f"{len(classes):,}", ", ".join(listed), classes=classes)
    return output


def _print_details(fields: list[Field], damage: list[Damage]) -> None:
    if fields:
        click.echo()
        rows = [(name, dtype, _spelt(shape)) for name, dtype, shape in fields]
        print_table(rows, ("", "cyan", "cyan"), header=("Field", "Type", "Shape"))
    if damage:
        click.echo()
    for fault in damage[:_LISTED]:
        more = f" and {fault.samples - 1:,} more" * (fault.samples > 1)
        click.echo(f"Sample {fault.id}{more}: {printable(fault.message)}")
    if len(damage) > _LISTED:
        click.echo(f"And {count(len(damage) - _LISTED, 'more fault')}. --json lists them all.")


def _spelt(shape: tuple[int | None, ...] | None) -> str:
    return "varies" if shape is None else str(shape).replace("None", "?")
