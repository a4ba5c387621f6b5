"""The index of a CSV file: its dialect, its blocks, its bad rows and what each column can be."""

import zlib
from collections.abc import Callable

import numpy as np

from ladle.sources.formats.csv import values
from ladle.sources.formats.csv.header import SAMPLE_BYTES, Layout, sniff
from ladle.sources.formats.csv.text import Dialect, Guess, Text, cells
from ladle.sources.formats.csv.values import Evidence
from ladle.sources.formats.files import File
from ladle.sources.formats.indexes import Index

KIND = "csv-1"


def named_columns(dialect: Dialect, index: Index) -> list[tuple[str, int, Evidence]]:
    """Return the name, field and evidence of each column, but for empty ones without a name."""
    columns = zip(dialect.names, (Evidence(*own) for own in index.facts["columns"]), strict=True)
    return [
        (name or f"column_{field}", field, evidence)
        for field, (name, evidence) in enumerate(columns)
        if name or evidence.present
    ]


def build(
    told: Layout,
    encoding: str | None,
    missing: list[str],
    file: File,
    advance: Callable[[int], None],
) -> Index:
    text = Text(file, encoding)
    try:
        return _scan(text, text.encoding or "utf-8", None, told, missing, advance)
    except UnicodeDecodeError:
        if text.encoding:
            # Finds the place, and raises.
            text.decoded(text.read(text.start, text.size), text.start, text.encoding)
    return _scan(text, "cp1252", Guess(), told, missing, lambda count: None)


def _scan(
    text: Text,
    encoding: str,
    guess: Guess | None,
    told: Layout,
    missing: list[str],
    advance: Callable[[int], None],
) -> Index:
    """Read a whole file, to count its rows and to see what each column can be."""
    if guess:
        guess.add(text, 0, text.read(0, SAMPLE_BYTES))
    dialect, first = sniff(text, encoding, told)
    columns, rows = [Evidence()] * len(dialect.names), 0
    blocks, bad = [], []
    for start, data in text.blocks(first, dialect.delimiter):
        if guess:
            guess.add(text, start, data)
        elif not data.isascii():
            data.decode(encoding)
        table, faults = cells(data, dialect)
        for row, offset, fields in faults:
            bad.append((rows + row, -1 if text.whole else start + offset, fields))
        pairs = zip(table.columns, columns, strict=True)
        columns = [values.examine(column, missing, before) for column, before in pairs]
        rows += len(table) + len(faults)
        blocks.append((start, start + len(data), len(table) + len(faults), zlib.crc32(data)))
        advance(len(data) * text.file.size // text.size)
    if 2 * len(bad) > rows:
        _, offset, fields = bad[0]
        raise text.damage(
            offset,
            f"most rows do not have the {len(dialect.names)} field(s) of the header "
            f"{dialect.names[:8]}: this one has {fields}. Check `delimiter`, `skip_lines` and "
            "`names`, and that values which hold the delimiter are in quotes.",
        )
    if text.whole and blocks:
        blocks = [(first, text.size, rows, blocks[0][3])]
    facts = {"dialect": dialect, "columns": columns, "doubt": guess.doubt() if guess else ""}
    arrays = {
        "blocks": np.array(blocks, "<i8").reshape(-1, 4),
        "bad": np.array(bad, "<i8").reshape(-1, 3),
    }
    return Index(facts, arrays)
