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

    def shard(self, columns: Columns, ids: Sequence[int]) -> TokenShard:
        """Convert a batch in which no document is missing. `ids` are for messages."""
        field = self.field_among(list(columns))
        if self.tokenizer is None:
            return shard_of(columns, field)
        texts = columns[field]
        texts = texts.tolist() if isinstance(texts, np.ndarray) else list(texts)
        try:
            return self.tokenizer(texts)
        except Exception as error:
            culprit = _culprit(self.tokenizer, texts)
            if culprit is None:
                raise
            raise SampleError(
                f"Document {ids[culprit]} could not be tokenised: {describe(error)}", ids[culprit]
            ) from error

    def missing(self, columns: Columns) -> list[int]:
        """Return the documents of a batch that have no value."""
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
        if piece.file is not None:
            piece.file.check()
        with ExitStack() as closing:
            reader = piece.reader.open(0, closing)
            while ids := range(start, min(start + count, piece.ids.stop)):
                done = self._isolating_damage(piece, reader, ids)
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
                columns = _read(reader, piece.ids[start : start + _FIRST_DOCUMENTS])
                field = self.field_among(list(columns))
                yield {field: columns[field]}

    def _isolating_damage(self, piece: Piece, reader: Reader, ids: range) -> list[TokenShard]:
        """Convert some documents. One that is damaged or has no value gives no tokens."""
        try:
            columns = _read(reader, ids)
        except RemovedError:
            raise
        except FormatError as error:
            if len(ids) == 1:
                return [_damaged(Damage(0, 1, str(error), error.path, error.offset))]
            halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
            return [part for half in halves for part in self._isolating_damage(piece, reader, half)]
        if not (missing := self.missing(columns)):
            return [self.shard(columns, ids)]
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
        return [
            shards.spread(self.shard(rest, (kept + ids.start).tolist()), kept, len(ids), damage)
        ]


def _read(reader: Reader, ids: range) -> Columns:
    if reader.traits.layout is not None:
        columnar = reader.keeping_offsets() if reader.pads_by_column() else reader
        batch = columnar.gatherer()(np.arange(ids.start, ids.stop))
        if not isinstance(batch, tuple):
            return batch if isinstance(batch, Mapping) else {None: batch}
    return columns_of(reader.read_many(list(ids)))


def _taken(column: Any, rows: Any) -> Any:
    if isinstance(column, Mapping):
        return column
    return (
        column[rows] if isinstance(column, (np.ndarray, Ragged)) else [column[row] for row in rows]
    )


def _damaged(damage: Damage) -> TokenShard:
    return TokenShard.empty(1)._replace(damage=[damage])


def _culprit(tokenizer: Tokenizer, texts: list[Any]) -> int | None:
    """Find a text that fails while another does not. None if the fault is not one text's."""

    def fails(low: int, high: int) -> bool:
        try:
            tokenizer(texts[low:high])
        except Exception:
            return True
        return False

    low, high, others_pass = 0, len(texts), False
    while high - low > 1:
        middle = (low + high) // 2
        if fails(low, middle):
            others_pass |= not fails(middle, high)
            high = middle
        else:
            others_pass, low = True, middle
    return low if others_pass and fails(low, high) else None
