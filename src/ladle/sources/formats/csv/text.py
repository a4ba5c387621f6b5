"""Splits the bytes of a CSV file into cells of text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ladle.sources.io.compression import compression_of
from ladle.sources.io.files import File
from ladle.sources.schema.column_type import arrow

# Blocks decide ids, in every release.
BLOCK_BYTES = 2**22
# Limits on text that is held whole. The ratio applies once a file has unpacked to `_ANY_RATIO`.
_MOST_HELD, _MOST_RATIO, _ANY_RATIO = 2**32, 200, 2**28

QUOTE_ADVICE = (
    'If quotation marks are part of the text, give quoting=False. Within quotes, write one as "".'
)

# Those of UTF-32 first, since one begins like that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OPENERS: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n)")


class Dialect(NamedTuple):
    """How one file is split into named fields. The index stores it."""

    encoding: str
    delimiter: str
    names: list[str]  # "" for a column that has none
    padded: bool  # a space follows each delimiter
    quoting: bool  # quotation marks enclose fields
    quotes_decide_padding: bool  # the values alone would have given the other `padded`


class Text:
    """Reads ranges of a file's text.

    A compressed, UTF-16 or UTF-32 file cannot be read by ranges, so its text is held in memory.
    """

    def __init__(self, file: File, encoding: str | None) -> None:
        self.file, self.encoding, self.start = file, encoding, 0
        self._held: bytes | None = None
        head = file.read(0, 16)
        if opener := _OPENERS.get(compression_of(head)):
            head = self._held = _unpacked(file, opener)
        for bom, name in _BYTE_ORDER_MARKS:
            if head.startswith(bom):
                self.encoding, self.start = name, len(bom)
                break
        if self.encoding and not ",\n".encode(self.encoding).endswith(b",\n"):
            _check_held(file, self.size)
            wide = self.decoded(self.read(self.start, self.size), self.start, self.encoding)
            self._held, self.encoding, self.start = wide.encode(), "utf-8", 0

    @property
    def whole(self) -> bool:
        return self._held is not None

    @property
    def size(self) -> int:
        return self.file.size if self._held is None else len(self._held)

    def read(self, start: int, stop: int) -> bytes:
        return self.file.read(start, stop - start) if self._held is None else self._held[start:stop]

    def damage(self, offset: int, problem: str) -> Exception:
        return self.file.damage(None if self.whole else offset, problem)

    def decoded(self, data: bytes, offset: int, encoding: str) -> str:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError as error:
            raise self.damage(
                offset + error.start, f"the text is not {encoding}. Give the right `encoding`."
            ) from None

    def blocks(self, start: int, dialect: Dialect) -> Iterator[tuple[int, bytes]]:
        """Yield the text from `start` on, with its offsets, cut between records."""
        while start < self.size:
            data = self.read(start, start + BLOCK_BYTES)
            last = start + len(data) == self.size
            quoted = dialect.quoting and b'"' in data
            if quoted:
                records = _patterns(dialect.delimiter)[0].match(data + b"\n" * last)
                length = records.end() if records else 0
            else:
                length = len(data) if last else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if not length:
                long = f"is over {BLOCK_BYTES >> 20} MiB long, which is the limit"
                unclosed = "has a quote that is not closed just before a delimiter"
                if quoted:
                    problem = f"{unclosed}{'' if last else f', or {long}'}. {QUOTE_ADVICE}"
                else:
                    problem = f"{long}. Keep values of that size in Parquet or in a tar."
                raise self.damage(start, f"the row that begins {data[:40]!r} {problem}")
            yield start, data[:length]
            start += length


def _unpacked(file: File, opener: Callable[[io.BytesIO], Any]) -> bytes:
    _check_held(file, file.size)
    packed, text = io.BytesIO(file.read()), io.BytesIO()
    with opener(packed) as stream:
        while True:
            try:
                piece = stream.read(2**22)
            except (OSError, zlib.error, lzma.LZMAError, EOFError) as error:
                problem = f"it cannot be unpacked ({error}). Copy it again."
                raise file.damage(None, problem) from None
            if not text.write(piece):
                return text.getvalue()
            _check_held(file, text.tell())
            if text.tell() > max(_ANY_RATIO, _MOST_RATIO * packed.tell()):
                raise file.damage(
                    None,
                    f"it unpacks to over {_ANY_RATIO >> 20} MiB and over {_MOST_RATIO} times its "
                    "size, which is the limit. If you trust it, unpack it first.",
                )


def _check_held(file: File, size: int) -> None:
    if size > _MOST_HELD:
        raise file.damage(
            None,
            f"compressed, UTF-16 or UTF-32 text is held whole, and this is over the limit of "
            f"{_MOST_HELD >> 30} GiB. Save it as plain UTF-8, or cut it into shards.",
        )


class Cells(NamedTuple):
    """The parsed rows of a block, without the blank ones."""

    table: Any  # of strings, with a column for each field
    # The rows that are not in the table for having too many or too few fields: the number of
    # each among all the rows, its offset in the block, and its fields.
    bad: list[tuple[int, int, int]]


def parse_cells(data: bytes, dialect: Dialect) -> Cells:
    """Split whole records into fields."""
    pa = arrow()
    bad: list[tuple[int, int, int]] = []
    try:
        table = _parsed(data, dialect)
    except pa.ArrowInvalid:
        good: list[bytes] = []
        for offset, record, fields in records(data, dialect.delimiter, dialect.quoting):
            if is_blank(fields) and not (len(dialect.names) == 1 and record.strip() == b'""'):
                continue
            if len(fields) == len(dialect.names):
                good.append(record)
            else:
                bad.append((len(good) + len(bad), offset, len(fields)))
        table = _parsed(b"".join(good), dialect)
    # In a file of one column, a lone "" is how a missing value is written.
    blank = np.arange(len(table) if table.num_columns > 1 else 0)
    for column in table.columns:
        if blank.size:
            own = column if len(blank) == len(column) else column.take(blank)
            blank = blank[_are_blank(own)]
    if blank.size:
        table = table.take(np.delete(np.arange(len(table)), blank))
    return Cells(table, bad)


def records(data: bytes, delimiter: str, quoting: bool) -> Iterator[tuple[int, bytes, list[bytes]]]:
    """Yield the offset, bytes and fields of each record, until one is malformed."""
    _, record, field, _ = _patterns(delimiter)
    record = record if quoting else _LINE
    offset, size, data = 0, len(data), data + b"\n"
    while offset < size and (found := record.match(data, offset)):
        line = found[0]
        if quoting and b'"' in line:
            fields = field.findall(
                line.removesuffix(b"\n").removesuffix(b"\r") + delimiter.encode()
            )
            fields = [f[1:-1].replace(b'""', b'"') if f.startswith(b'"') else f for f in fields]
        else:
            fields = line.rstrip(b"\r\n").split(delimiter.encode())
        yield offset, line, fields
        offset = found.end()


def multiline_records(data: bytes, delimiter: str) -> Iterator[bytes]:
    """Yield the records that have a line end within quotes."""
    pattern, offset, data = _patterns(delimiter)[3], 0, data + b"\n"
    while found := pattern.match(data, offset):
        yield found[1]
        offset = found.end()


def is_blank(fields: list[bytes]) -> bool:
    return not b"".join(fields).strip()


@cache
def _patterns(delimiter: str) -> list[re.Pattern[bytes]]:
    """Match any number of records, one record, a field, and the next record of several lines."""
    delimiter = re.escape(delimiter)
    quoted, inside = '"(?:[^"]++|"")*+"', rf"[^{delimiter}\r\n]"
    field = rf'(?:{quoted}|(?!"){inside}*+)'
    # A quote opens a field and must close it, or else is a character like any other.
    quotes = rf'(?<!{inside}){quoted}(?!{inside})|(?<={inside})"'
    record = rf'[^"\r\n]*+(?:(?:{quotes})[^"\r\n]*+)*+(?:\r\n?|\n)'
    one_line = record.replace(quoted, r'"(?:[^"\r\n]++|"")*+"')
    patterns = f"(?:{record})*+", record, f"({field}){delimiter}", f"(?:{one_line})*+({record})"
    return [re.compile(pattern.encode()) for pattern in patterns]


def _parsed(data: bytes, dialect: Dialect) -> Any:
    pa, csv = arrow(), arrow("csv")
    names = list(map(str, range(len(dialect.names))))
    if dialect.encoding != "utf-8":
        data = data.decode(dialect.encoding).encode()
    return csv.read_csv(
        # Arrow would take a first row's U+FEFF for a byte-order mark, so a blank line leads.
        pa.py_buffer(b"".join([b"\n", data, b"\n"])),
        csv.ReadOptions(
            column_names=names, use_threads=False, block_size=min(len(data) + 3, 2**30)
        ),
        csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quoting and '"', newlines_in_values=True
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )


def _are_blank(column: Any) -> Any:
    compute = arrow("compute")
    return compute.binary_length(compute.ascii_trim_whitespace(column)).to_numpy() == 0
