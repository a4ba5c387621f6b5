"""Builds the index of a JSON Lines file in one scan: its lines, bad lines and columns."""

import re
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ladle.sources.blocks.extents import EXTENT, REMEDY
from ladle.sources.blocks.scan import Scan
from ladle.sources.formats.jsonl import lines as json_lines
from ladle.sources.formats.jsonl.survey import MOST_COLUMNS, Tally, TooDeep
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_types import MOST_NESTING

KIND = "jsonl-1"
# Bad lines are limited, because the index holds a message for each.
MOST_BAD_LINES = 100_000

# The bytes that are parsed at one time, unless a line is longer.
_BATCH = 2**18
# The bytes by which a file is judged to be JSON Lines.
_HEAD = 2**18
_EXTENT = struct.Struct("<qII")
_LINE_END = re.compile(rb"[\r\n]")


def build(limit: int, file: File, advance: Callable[[int], None]) -> Index:
    """Index a file. A bad line is a damaged sample, and a blank line is no sample."""
    scan = Scan(file, json_lines.starts_like_jsonl, advance, takes_zstd=True, mid_byte=True)
    if problem := json_lines.refusal(bytes(scan.peek(_HEAD)[:_HEAD])):
        raise file.damage(None, f"this is not JSON Lines. {problem}")
    return _Indexer(file, scan, limit).run()


class _Indexer:
    """Goes through one file, a batch of lines at a time."""

    def __init__(self, file: File, scan: Scan, limit: int) -> None:
        self._file, self._scan, self._limit = file, scan, limit
        self._extents, self._survey = bytearray(), Tally()
        self._damage: list[tuple[int, str]] = []
        self._line = 1  # the number of the next

    def run(self) -> Index:
        scan = self._scan
        while lines := self._next_lines():
            self._add_batch(lines)
            if len(self._survey.fields) > MOST_COLUMNS:
                raise self._file.damage(None, too_many_columns())
        if scan.broken:
            doubt = "" if scan.broken.endswith("short") else ", and earlier lines may have changed"
            problem = f"cannot be read: {scan.broken}. Any later lines are lost{doubt}"
            self._add_bad(scan.place, problem)
        extents = np.frombuffer(self._extents, EXTENT)
        return scan.index(extents, self._damage, survey=self._survey.saved())

    def _next_lines(self) -> list[bytes]:
        """Return the next whole lines, with their endings. Pass over one that is too long."""
        scan, size = self._scan, _BATCH
        while ahead := scan.peek(size):
            lines, at_end = bytes(ahead[:size]).splitlines(keepends=True), len(ahead) < size
            # The last line may go on, if only with the second half of a CRLF.
            if not at_end or (scan.broken and not _LINE_END.match(lines[-1][-1:])):
                lines.pop()
            if lines or at_end:
                return lines
            if size > self._limit:
                self._add_bad(scan.place, self._too_long())
                self._pass_line()
                size = _BATCH
            else:
                size = min(2 * size, self._limit + 1)
        return []

    def _add_batch(self, lines: list[bytes]) -> None:
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        if (tally := _tally_if_sound(lines) if sizes.max() <= self._limit else None) is None:
            self._add_singly(lines)
        else:
            extents = np.empty(len(lines), EXTENT)
            extents["start"], extents["size"] = self._scan.place + sizes.cumsum() - sizes, sizes
            extents["mark"] = np.fromiter(map(zlib.crc32, lines), np.uint32, len(lines))
            self._extents += extents.tobytes()
            self._survey.add_lines(tally)
            self._line += len(lines)
        self._scan.skip(int(sizes.sum()))

    def _add_singly(self, lines: list[bytes]) -> None:
        """Add a batch in which some line is bad or blank, or has a byte order mark."""
        rows, end = [], self._scan.place
        for whole in lines:
            # Files that were joined end to end have a mark at the start of each.
            line, end = whole.removeprefix(json_lines.BOM), end + len(whole)
            try:
                if len(whole) > self._limit:
                    raise ValueError(self._too_long())
                if line and not line.isspace():
                    row = json_lines.parse_object(line)
                    if line.count(b"[") + line.count(b"{") > MOST_NESTING:
                        Tally.of([row])
                    rows.append(row)
                    self._add(end - len(line), len(line), zlib.crc32(line))
            except (ValueError, TooDeep) as error:
                self._add_bad(end - len(line), str(error) or json_lines.TOO_DEEP)
            self._line += 1
        self._survey.add_lines(Tally.of(rows))

    def _add(self, start: int, size: int, mark: int) -> None:
        self._extents += _EXTENT.pack(start, size, mark)

    def _add_bad(self, start: int, problem: str) -> None:
        problem = f"line {self._line:,} {problem}."
        if len(self._damage) == MOST_BAD_LINES:
            raise self._file.damage(
                None,
                f"over {MOST_BAD_LINES:,} lines are bad, which is Ladle's limit for a file. Of "
                f"them, {problem} Mend the file, or leave it out.",
            )
        self._damage.append((len(self._extents) // EXTENT.itemsize, f"{problem} {REMEDY}"))
        self._add(start, 0, 0)

    def _too_long(self) -> str:
        return f"is longer than max_line_size, {self._limit:,} bytes. If it is sound, raise that"

    def _pass_line(self) -> None:
        """Move past one line, without holding it."""
        scan = self._scan
        while ahead := scan.peek(1):
            end = _LINE_END.search(ahead)
            scan.skip(end.start() if end else len(ahead))
            if end:
                scan.skip(2 if bytes(scan.peek(2)[:2]) == b"\r\n" else 1)
                break
        self._line += 1


def _tally_if_sound(lines: list[bytes]) -> Tally | None:
    with suppress(ValueError, TooDeep):
        tally = Tally.of(list(map(json_lines.parser(), lines)))
        return tally if tally.kinds == {"object"} else None
    return None


def too_many_columns() -> str:
    return (
        f"the lines have over {MOST_COLUMNS:,} different keys, which is Ladle's limit for "
        'columns. Put keys that are data within one field, as in {"counts": {"cat": 2}}.'
    )
