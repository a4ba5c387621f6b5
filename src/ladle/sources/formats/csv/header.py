"""Finds a CSV file's delimiter and header, or says why they are in doubt."""

import re
from collections import Counter
from itertools import islice, pairwise
from typing import NamedTuple

from ladle.sources.formats.csv.text import QUOTE_ADVICE, Dialect, Text, is_blank, records
from ladle.sources.formats.csv.values import looks_like_a_value

_DELIMITERS = ",;\t|"
SAMPLE_BYTES, _SAMPLE_ROWS = 2**20, 200
_SAMPLE = f"{SAMPLE_BYTES >> 20} MiB"
_MOST_COLUMNS = 2**18
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")
# A first line such as `sep=;` tells Excel the delimiter.
_HINT = re.compile(rb'"?sep=([^\r\n])"?(?:\r\n?|\n)', re.IGNORECASE)
_NOT_CSV = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1": "Parquet. Use ladle.Parquet",
}
_WHERE = "Give skip_lines, the number of lines above the header, or `names` if there is none."


class Layout(NamedTuple):
    """The options that say where the header is and how rows are split. Cache keys use its repr."""

    delimiter: str | None
    skip_lines: int | None
    names: list[str] | None


class _Row(NamedTuple):
    start: int
    stop: int
    fields: list[bytes]


def sniff(text: Text, encoding: str, layout: Layout, quoting: bool) -> tuple[Dialect, int, bytes]:
    """Return the dialect, the offset of the first row of data, and the header with its titles."""
    start = text.start
    head = text.read(start, start + SAMPLE_BYTES)
    if cut := start + len(head) < text.size:
        head = head[: max(head.rfind(b"\n"), head.rfind(b"\r")) + 1]
    for magic, kind in _NOT_CSV.items():
        if head.startswith(magic):
            raise text.damage(0, f"this is not CSV, but {kind}.")
    if b"\0" in head:
        raise text.damage(
            start + head.index(b"\0"),
            "a zero byte shows that this is binary, or UTF-16 without a byte-order mark. For "
            "that, give encoding='utf-16-le'.",
        )
    hint = _HINT.match(head)
    skipped = hint.end() if hint else 0
    if layout.skip_lines:
        skipped = [line.end() for line in islice(_LINE.finditer(head), layout.skip_lines)][-1]
    known = layout.delimiter or (hint and hint[1].isascii() and hint[1].decode())
    sure = layout.skip_lines is not None or layout.names is not None
    if cut and layout.skip_lines and skipped == len(head):
        raise text.damage(start, f"skip_lines passes over more than {_SAMPLE}, which is the limit.")
    top, candidates = skipped, known or _DELIMITERS
    tries = {
        candidate: _rows(head[top:], start + top, candidate, quoting) for candidate in candidates
    }
    delimiter, width = _delimiter(text, tries, sure, layout.names)
    rows = tries[delimiter]
    if width == 1 and quoting and b'"' in head:
        # A stray quote ends the rows under the true delimiter, and any other gives one column.
        for candidate in (
            candidate for candidate in candidates if len(tries[candidate]) < len(rows)
        ):
            unquoted = {candidate: _rows(head[top:], start + top, candidate, False)}
            if len(tries[candidate]) < len(unquoted[candidate]) and (
                _delimiter(text, unquoted, sure, layout.names)[1] > 1
            ):
                raise text.damage(
                    tries[candidate][-1].stop if tries[candidate] else start + top,
                    f"with {candidate!r} as the delimiter, there is a quote that is not closed. "
                    f"{QUOTE_ADVICE} If the file has one column, give another `delimiter`.",
                )
    if (fields := max(width, len(layout.names or ()))) > _MOST_COLUMNS:
        raise text.damage(
            start,
            f"there are {fields:,} columns, and the limit is {_MOST_COLUMNS:,}. Check "
            "`delimiter`, or keep so wide a table in a .npy file.",
        )
    if layout.names is not None:
        names, body = layout.names, rows
    elif not rows:
        problem = f"no header ends within the first {_SAMPLE}" if cut else "there is no header"
        if quoting and b'"' in head[top:]:
            raise text.damage(start, f"{problem}, as a quote is not closed. {QUOTE_ADVICE}")
        raise text.damage(start, f"{problem}{', which is the limit' * cut}. {_WHERE}")
    else:
        at = 0 if sure else _header(text, rows, width)
        names, body = [name.decode(encoding).strip() for name in rows[at].fields], rows[at + 1 :]
        names += [""] * (_ends_in_a_delimiter(body, len(names) + 1))
        skipped = rows[at].stop - start
    padded = by_values = _is_padded([row.fields for row in body])
    if quoting and b'"' in head:
        lines = [_outside_quotes(head[r.start - start : r.stop - start], delimiter) for r in body]
        spaced_header = layout.names is None and _is_padded([rows[at].fields])
        padded = (by_values or spaced_header) and _is_padded(lines)
    dialect = Dialect(encoding, delimiter, names, padded, quoting, padded != by_values)
    return dialect, min(start + skipped, text.size), head[top:skipped]


def _is_padded(rows: list[list[bytes]]) -> bool:
    """Say whether a space follows each delimiter."""
    later = [field for fields in rows for field in fields[1:] if field]
    return bool(later) and all(field.startswith(b" ") for field in later)


def _outside_quotes(line: bytes, delimiter: str) -> list[bytes]:
    """Split a record. A quoted field is left empty, unless trimming would take a space from it."""
    quoted = rf'(?<![^{re.escape(delimiter)}])"( ?)(?:[^"]++|"")*+"'.encode()
    emptied = re.sub(quoted, lambda found: found[1] and b'"', line)
    return emptied.rstrip(b"\r\n").split(delimiter.encode())


def _rows(data: bytes, offset: int, delimiter: str, quoting: bool) -> list[_Row]:
    rows = (
        _Row(offset + start, offset + start + len(line), fields)
        for start, line, fields in records(data, delimiter, quoting)
        if not is_blank(fields)
    )
    return list(islice(rows, _SAMPLE_ROWS))


def _delimiter(
    text: Text, tries: dict[str, list[_Row]], sure: bool, names: list[str] | None
) -> tuple[str, int]:
    """Return the delimiter that gives the most rows an equal number of fields, and that number."""
    scores, end = {}, max((rows[-1].stop for rows in tries.values() if rows), default=0)
    for delimiter, rows in tries.items():
        widths = [len(row.fields) for row in rows]
        for width, count in Counter(widths).most_common():
            first = widths.index(width)
            if names is not None or sure:
                fits = width == len(names) if names else first == 0
            else:
                fits = first == 0 or (count > 1 and 2 * count > len(rows) - first)
            if width > 1 and fits:
                # A wrong delimiter cuts a quoted text of several lines into more rows than the
                # true one has. So a delimiter that fits the whole sample comes first.
                whole_sample = count == len(rows) and rows[-1].stop == end
                scores[delimiter, width] = whole_sample, count, -first
                break
    if not scores:
        # One column. A delimiter that splits no value will do.
        whole = (
            candidate
            for candidate, rows in tries.items()
            if all(len(row.fields) == 1 for row in rows)
        )
        return max(whole, key=lambda candidate: len(tries[candidate]), default=next(iter(tries))), 1
    best = [choice for choice, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise text.damage(
            text.start,
            f"both {best[0][0]!r} and {best[1][0]!r} divide the rows evenly. Give `delimiter`.",
        )
    return best[0]


def _header(text: Text, rows: list[_Row], width: int) -> int:
    """Return the number of the row that holds the names."""
    full = [at for at, row in enumerate(rows) if len(row.fields) == width]
    if not full:
        return 0
    used = sorted({column for at in full for column in _filled(rows[at])})
    at = full[0]
    if at and len(rows[at - 1].fields) == width - 1 and _ends_in_a_delimiter(rows[at:], width):
        at -= 1
    else:
        # A spreadsheet pads its title with delimiters.
        at = next(at for at in full if not _is_title(_filled(rows[at]), used))
    header, body = rows[at], [rows[later] for later in full if later > at]
    shown = text.read(header.start, header.stop).strip()[:60].decode("utf-8", "replace")
    if set(used[1:]).difference(_filled(header)):
        raise text.damage(header.start, f"{shown!r} leaves a column without a name. {_WHERE}")
    names = [field.decode("latin-1").strip() for field in header.fields]
    values = [name for name in names if looks_like_a_value(name)]
    if values and not (len(values) < len(used) and _are_years(values)):
        raise text.damage(
            header.start,
            f"the first row of the table, {shown!r}, looks like data rather than a header. "
            f"{_WHERE} If a column holds decimal commas, give delimiter=';'.",
        )
    above = rows[at - 1] if at and rows[at - 1].stop == header.start else None
    if above and len(_filled(above)) >= max(2, width - 1):
        fields = (field.decode("latin-1").strip() for row in body for field in row.fields)
        if not any(map(looks_like_a_value, fields)):
            raise text.damage(
                above.start,
                f"the line above {shown!r} has {len(above.fields)} fields instead of {width}, and "
                f"may be a title or the header. {_WHERE}",
            )
    return at


def _filled(row: _Row) -> list[int]:
    return [column for column, field in enumerate(row.fields) if field.strip()]


def _is_title(filled: list[int], used: list[int]) -> bool:
    return 2 * len(filled) <= len(used) and used[-1] not in filled


def _ends_in_a_delimiter(rows: list[_Row], width: int) -> bool:
    own = [row for row in rows if len(row.fields) == width]
    return 2 * len(own) > len(rows) and not any(row.fields[-1].strip() for row in own)


def _are_years(names: list[str]) -> bool:
    if len(names) < 2 or not all(re.fullmatch(r"(18|19|20)\d\d", name) for name in names):
        return False
    return all(int(later) - int(earlier) == 1 for earlier, later in pairwise(names))
