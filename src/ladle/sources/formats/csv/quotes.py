"""Finds out whether a file's quotation marks enclose fields or are part of its text.

Many files, TSV above all, are written without quoting. Two stray marks in one can still make a
valid quoted field, which swallows the rows between them.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ladle._warnings import warn
from ladle.sources.formats.csv.text import Dialect, is_blank, multiline_records
from ladle.sources.formats.csv.values import MISSING, ColumnStats, looks_like_a_value
from ladle.sources.io.files import File

# Text seldom holds these delimiters, so files that use them often have no quoting.
_OFTEN_UNQUOTED = "\t|"
_REMEDY = (
    "If quotation marks are part of the text, give quoting=False. If they enclose fields, give "
    "quoting=True."
)


class QuoteStats(NamedTuple):
    """Evidence of whether a file's quotation marks enclose fields. The index stores it."""

    proven: bool = False  # Some field makes sense only as a quoted one.
    bare: bool = False  # An unquoted field holds a mark, which a writer that quotes would not do.
    # The start of the first record whose lines could each be a row, and of the first for which
    # that is too unlikely to be chance.
    merged: str = ""
    surely_merged: str = ""
    # The first field in quotes that it does not need, its column, and whether other values of
    # that column have none.
    needless: str = ""
    column: int = 0
    uneven: bool = False


def examine_header(data: bytes, dialect: Dialect) -> QuoteStats:
    """Return the evidence from the header and the titles above it."""
    if not dialect.quoting or b'"' not in data:
        return QuoteStats()
    fields = data.strip().splitlines()[-1].split(dialect.delimiter.encode())
    proven = all(re.fullmatch(b' *"[^"]*"', field) for field in fields)
    return _examine_multiline(data, dialect, [], QuoteStats(proven))


def examine(
    data: bytes, rows: int, dialect: Dialect, columns: Sequence[ColumnStats], stats: QuoteStats
) -> QuoteStats:
    """Return `stats`, updated with a block of `rows` records."""
    if not dialect.quoting:
        return stats
    delimiter = re.escape(dialect.delimiter)
    inside = rf"[^{delimiter}\r\n]"

    def search(pattern: str) -> re.Match[bytes] | None:
        return re.search(pattern.encode(), data)

    if b'"' in data:
        if not stats.surely_merged and len(data.splitlines()) > rows:
            stats = _examine_multiline(data, dialect, columns, stats)
        # These patterns begin with the mark itself, which lets `re` skip to it.
        opens, plain = rf'"(?<!{inside}")', rf'[^"{delimiter}\r\n]'
        needed = rf'{opens}{plain}*+(?:{delimiter}|"")(?:[^"\r\n]++|"")*+"(?!{inside})'
        if stats.proven or search(needed):
            return stats._replace(proven=True)
        if not stats.bare and search(rf'"(?<={plain}")(?={plain})'):
            stats = stats._replace(bare=True)
        if not stats.needless and (found := search(rf'{opens}({plain}++)"(?!{inside})')):
            line = max(data.rfind(end, 0, found.start()) for end in (b"\n", b"\r")) + 1
            column = data.count(dialect.delimiter.encode(), line, found.start())
            if not looks_like_a_value(found[1].decode("latin-1")):
                stats = stats._replace(needless=_shown(found[0], dialect), column=column)
    if stats.needless and not stats.uneven and dialect.delimiter in _OFTEN_UNQUOTED:
        before = rf"(?<![^\r\n])(?:{inside}*+{delimiter}){{{stats.column}}}"
        absent = rf"(?:{'|'.join(map(re.escape, MISSING))})(?!{inside})"
        stats = stats._replace(uneven=bool(search(rf'{before}(?!"|{absent})')))
    return stats


def check(files: Sequence[File], dialects: Sequence[Dialect], found: Sequence[QuoteStats]) -> None:
    """Refuse files whose quotation marks merge rows, and warn once of any that may."""
    proven = any(stats.proven for stats in found)
    doubts = []
    for file, dialect, stats in zip(files, dialects, found, strict=True):
        # In a single column any line could be a row, so a merge there says little.
        likely = stats.surely_merged or (len(dialect.names) > 1 and stats.merged)
        merged = stats.surely_merged or ("" if proven else stats.merged)
        problem = (
            f"quotation marks join the lines that begin {merged!r} into one row, and each of "
            f"those lines could be a row of its own. {_REMEDY}"
        )
        if likely and not proven:
            raise file.damage(None, problem)
        if merged:
            doubts.append(f"In {file.path}, {problem}")
        elif stats.needless and (stats.bare or stats.uneven) and not stats.proven:
            doubts.append(
                f"In {file.path}, {stats.needless!r} is read without its quotation marks, though "
                f"nothing else shows that the file uses quoting. {_REMEDY}"
            )
    if doubts:
        warn(doubts[0])


def _examine_multiline(
    data: bytes, dialect: Dialect, columns: Sequence[ColumnStats], stats: QuoteStats
) -> QuoteStats:
    delimiter, width = dialect.delimiter.encode(), len(dialect.names)
    typed = [(at, own.gaps) for at, own in enumerate(columns) if own.present and own.is_numeric]
    proven = stats.proven
    for record in multiline_records(data, dialect.delimiter):
        lines = record.splitlines()
        if lines[-1].count(delimiter) != width - 1:
            proven = True
            continue
        rows = [fields for line in lines if not is_blank(fields := line.split(delimiter))]
        fit = list(_could_be_rows(rows, dialect, typed))
        if not (fit[0] and fit[-1] and 2 * sum(fit) > len(fit)):
            proven = True
            continue
        proven = proven or any(b'""' in one and one != b'""' for row in rows for one in row)
        stats = stats._replace(merged=stats.merged or _shown(record, dialect))
        alone = b'"' in rows[0] and b'"' in rows[-1]
        often = width > 1 and dialect.delimiter in _OFTEN_UNQUOTED
        if (alone and (width > 1 or not proven)) or often or (typed and len(rows) * width > 4):
            stats = stats._replace(surely_merged=_shown(record, dialect))
            break
    return stats._replace(proven=proven)


def _could_be_rows(
    rows: list[list[bytes]], dialect: Dialect, typed: list[tuple[int, bool]]
) -> Iterator[bool]:
    """Say of each line whether it has the table's width, and numbers where the table has them."""
    punctuation = dialect.delimiter in ",;" and not dialect.padded
    for fields in rows:
        # A comma that a space follows belongs to a sentence.
        prose = punctuation and len(fields) > 1 and all(f.startswith(b" ") for f in fields[1:])
        if len(fields) != len(dialect.names) or prose:
            yield False
            continue
        texts = ((fields[at].decode("latin-1").strip(), gaps) for at, gaps in typed)
        yield all(looks_like_a_value(text) or (gaps and text in MISSING) for text, gaps in texts)


def _shown(data: bytes, dialect: Dialect) -> str:
    return data[:60].decode(dialect.encoding, "replace")
