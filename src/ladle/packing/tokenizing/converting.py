"""Reads documents from a source a batch at a time, and turns each batch into tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ladle._errors import FormatError, RemovedError, SampleError
from ladle.fetch.samples.failure import describe
from ladle.packing import shards
from ladle.packing.shards import TOKENS, Damage, TokenShard
from ladle.packing.tokenizing.documents import Columns, chosen_field, columns_of, shard_of
from ladle.packing.tokenizing.pieces import Piece
from ladle.packing.tokenizing.tokenizer import Tokenizer
from ladle.sources.io.files import UnavailableError
from ladle.sources.reader import Reader
from ladle.sources.schema.ragged import MISSING, Ragged

# A batch grows until it has this many tokens, which keeps all of a tokenizer's threads busy.
_FIRST_DOCUMENTS, _MOST_DOCUMENTS, _TOKENS = 256, 2**14, 2**19


class Converter(NamedTuple):
    """Turns documents into tokens. Without a tokenizer, they must be tokens already."""

    tokenizer: Tokenizer | None
    field: str | None

    def field_among(self, names: Sequence[Any]) -> Any:
        return chosen_field(names, self.field, TOKENS if self.tokenizer is None else "text")

    def usual_field(self, reader: Reader) -> Any:
        """Return `field` if it was given, or else choose one from the source's first documents."""
        if self.field is not None:
            return self.field
        with ExitStack() as closing:
            first = _read(reader.open(0, closing), range(min(len(reader), _FIRST_DOCUMENTS)))
        return self.field_among(list(first))

    def shard(self, columns: Columns, ids: Sequence[int], piece: Piece | None = None) -> TokenShard:
        """Convert a batch in which no document is missing. `ids` and `piece` are for messages."""
        field, convert = self.field_among(list(columns)), self.tokenizer or _as_tokens
        values = columns[field]
        if self.tokenizer is not None:
            values = values.tolist() if isinstance(values, np.ndarray) else list(values)
        try:
            return shard_of(columns, field) if self.tokenizer is None else convert(values)
        except Exception as error:
            culprit = 0 if len(ids) == 1 else _culprit(convert, values)
            if culprit is None:
                raise
            index = ids[culprit]
            name = f"Document {index}" if piece is None else piece.name_of(index)
            if self.tokenizer is None or len(ids) == 1:
                error.add_note(f"{name} is at fault.")
                raise
            raise SampleError(
                f"{name} could not be tokenised: {describe(error).rstrip('.')}. Mend it, or pass a "
                "function as `tokenize` that gives it no tokens.",
                None if piece and piece.is_wrapped else index,
            ) from error

    def missing(self, columns: Columns) -> list[int]:
        """Return the indices, within a batch, of the documents that have no text or tokens."""
        column = columns[self.field_among(list(columns))]
        if isinstance(column, Ragged):
            found: list[int] = np.flatnonzero(column.starts == MISSING).tolist()
            return found
        return [number for number, value in enumerate(column) if value is None]

    def piece(
        self, piece: Piece, advance: Callable[[int], None] = lambda count: None
    ) -> TokenShard:
        """Convert a piece, and tell `advance` how many more documents are done."""
        parts, start, count = [], piece.ids.start, _FIRST_DOCUMENTS
        converter = self._replace(field=piece.field)
        if piece.file is not None:
            piece.file.check()
        with ExitStack() as closing:
            reader = piece.reader.open(0, closing)
            while ids := range(start, min(start + count, piece.ids.stop)):
                done = converter.isolating_damage(piece, reader, ids)
                tokens = sum(part.size for part in done)
                count = min(max(1, len(ids) * _TOKENS // (tokens + 1)), _MOST_DOCUMENTS)
                parts += done
                start = ids.stop
                advance(len(ids))
        return shards.joined(parts)

    def texts(self, piece: Piece) -> Iterator[Columns]:
        """Yield the values that a piece's tokens are made from."""
        with ExitStack() as closing:
            reader = piece.reader.open(0, closing)
            for start in range(0, len(piece.ids), _FIRST_DOCUMENTS):
                columns = _read(reader, piece.ids[start : start + _FIRST_DOCUMENTS], piece.field)
                field = self._replace(field=piece.field).field_among(list(columns))
                yield {field: columns[field]}

    def isolating_damage(self, piece: Piece, reader: Reader, ids: range) -> list[TokenShard]:
        """Convert some documents. One that is damaged or has no value gives no tokens."""
        try:
            columns = _read(reader, ids, piece.field)
        except (RemovedError, UnavailableError):
            raise
        except FormatError as error:
            if len(ids) == 1:
                return [_damaged(Damage(0, 1, str(error), error.path, error.offset))]
            halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            return [part for half in halves for part in self.isolating_damage(piece, reader, half)]
        if not (missing := self.missing(columns)):
            return [self.shard(columns, ids, piece)]
        field, path = self.field_among(list(columns)), piece.file.path if piece.file else None
        problem = "It is None" if field is None else f"It has no value for {field!r}"
        damage = [
            Damage(one, 1, f"{problem}{f', in {path}' if path else ''}.", path, None)
            for one in missing
        ]
        kept = np.delete(np.arange(len(ids)), missing)
        if not len(kept):
            return [TokenShard.empty(len(ids))._replace(damage=damage)]
        rest = {name: _taken(column, kept) for name, column in columns.items()}
        shard = self.shard(rest, (kept + ids.start).tolist(), piece)
        return [shards.spread(shard, kept, len(ids), damage)]


def _read(reader: Reader, ids: range, field: Any = None) -> Columns:
    """Return documents as columns. If a batch after the first lacks `field`, it is all None."""
    if reader.traits.layout is not None:
        columnar = reader.keeping_offsets() if reader.pads_by_column() else reader
        batch = columnar.gatherer()(np.arange(ids.start, ids.stop))
        columns: Columns = batch if isinstance(batch, Mapping) else {None: batch}
        if not any(isinstance(column, (tuple, Mapping)) for column in columns.values()):
            return columns
    columns = columns_of(reader.read_many(list(ids)))
    if field is not None and field not in columns and ids.start:
        return {field: [None] * len(ids)}
    return columns


def _taken(column: Any, rows: Any) -> Any:
    return (
        column[rows] if isinstance(column, (np.ndarray, Ragged)) else [column[row] for row in rows]
    )


def _damaged(damage: Damage) -> TokenShard:
    return TokenShard.empty(1)._replace(damage=[damage])


def _as_tokens(documents: Any) -> TokenShard:
    return shard_of({TOKENS: documents}, TOKENS)


def _culprit(convert: Callable[[Any], TokenShard], documents: Any) -> int | None:
    """Bisect for a document that fails to convert. Return None if no one document is to blame."""

    def fails(low: int, high: int) -> bool:
        try:
            convert(documents[low:high])
        except Exception:
            return True
        return False

    low, high, others_pass = 0, len(documents), False
    while high - low > 1:
        middle = (low + high) // 2
        if fails(low, middle):
            others_pass |= not fails(middle, high)
            high = middle
        else:
            others_pass, low = True, middle
    return low if others_pass and fails(low, high) else None
