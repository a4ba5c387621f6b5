"""Builds the index of a CSV file: its dialect, blocks, bad rows and each column's formats."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ladle.sources.formats.csv import losses, quotes, values
from ladle.sources.formats.csv.encoding import EncodingGuess
from ladle.sources.formats.csv.header import SAMPLE_BYTES, Layout, sniff
from ladle.sources.formats.csv.losses import LossStats
from ladle.sources.formats.csv.text import Dialect, Text, parse_cells
from ladle.sources.formats.csv.values import ColumnStats
from ladle.sources.io.files import File
from ladle.sources.io.held import holding
from ladle.sources.io.indexes import Index

# Indexes of version 1 do not record that a file is ambiguous, so they are never used.
KIND = "csv-2"


class Column(NamedTuple):
    """What indexing found in one column of one file."""

    name: str
    field: int  # its place in a row
    stats: ColumnStats
    losses: LossStats


def named_columns(dialects: Sequence[Dialect], found: Sequence[Index]) -> list[list[Column]]:
    """Return the columns of each file. Drop nameless columns that are empty in all the files."""
    files = []
    used = set()
    for dialect, index in zip(dialects, found, strict=True):
        facts = zip(dialect.names, index.facts["columns"], index.facts["losses"], strict=True)
        own = [
            Column(name, field, ColumnStats(*stats), LossStats(*lost))
            for field, (name, stats, lost) in enumerate(facts)
        ]
        used |= {column.field for column in own if not column.name and column.stats.present}
        files.append(own)
    return [
        [
            column if column.name else column._replace(name=f"column_{column.field}")
            for column in own
            if column.name or column.field in used
        ]
        for own in files
    ]


def build(
    layout: Layout,
    encoding: str | None,
    missing: list[str],
    quoting: bool,
    file: File,
    advance: Callable[[int], None],
) -> Index:
    # The first bytes are read three times: for the encoding, the header and the first block.
    text = Text(holding(file, [(0, SAMPLE_BYTES)]), encoding)
    try:
        return _scan(text, text.encoding or "utf-8", None, layout, missing, quoting, advance)
    except UnicodeDecodeError:
        if text.encoding:
            # The fault is in the header. This finds the place, and raises.
            text.decoded(
                text.read(text.start, text.start + SAMPLE_BYTES), text.start, text.encoding
            )
    return _scan(text, "cp1252", EncodingGuess(), layout, missing, quoting, lambda count: None)


def _scan(
    text: Text,
    encoding: str,
    guess: EncodingGuess | None,
    layout: Layout,
    missing: list[str],
    quoting: bool,
    advance: Callable[[int], None],
) -> Index:
    """Read a whole file, to count its rows and to find the formats that fit each column."""
    if guess:
        guess.add(text, 0, text.read(0, SAMPLE_BYTES))
    dialect, first, header = sniff(text, encoding, layout, quoting)
    quote_stats = quotes.examine_header(header, dialect)
    loss_stats = [LossStats()] * len(dialect.names)
    columns, rows = [ColumnStats()] * len(dialect.names), 0
    blocks, bad = [], []
    for start, data in text.blocks(first, dialect):
        if guess:
            guess.add(text, start, data)
        elif text.encoding:
            text.decoded(data, start, encoding)
        elif not data.isascii():
            data.decode(encoding)
        table, faults = parse_cells(data, dialect)
        for row, offset, fields in faults:
            bad.append((rows + row, -1 if text.whole else start + offset, fields))
        for field, column in enumerate(table.columns):
            if not columns[field].is_surely_text:
                texts = values.present(column, missing).drop_null()
                columns[field] = values.examine(texts, len(texts) < len(column), columns[field])
                loss_stats[field] = losses.examine(texts, columns[field], loss_stats[field])
        quote_stats = quotes.examine(data, len(table) + len(faults), dialect, columns, quote_stats)
        rows += len(table) + len(faults)
        blocks.append((start, start + len(data), len(table) + len(faults), zlib.crc32(data)))
        advance(len(data) * text.file.size // text.size)
    if 2 * len(bad) > rows:
        _, offset, fields = bad[0]
        raise text.damage(
            offset,
            f"most rows do not have the {len(dialect.names)} field(s) of the header "
            f"{dialect.names[:8]}: this one has {fields}. Check `delimiter`, `skip_lines`, "
            "`names`, `quoting`, and that values which hold the delimiter are in quotes.",
        )
    if text.whole and blocks:
        blocks = [(first, text.size, rows, blocks[0][3])]
    facts = {
        "dialect": dialect,
        "columns": columns,
        "doubt": guess.doubt() if guess else "",
        "quotes": quote_stats,
        "losses": loss_stats,
    }
    arrays = {
        "blocks": np.array(blocks, "<i8").reshape(-1, 4),
        "bad": np.array(bad, "<i8").reshape(-1, 3),
    }
    return Index(facts, arrays)
