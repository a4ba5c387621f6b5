"""Reads the rows of a `Pack` over an indexable source. `stream.py` handles streams."""

import copy
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.packing.corpus import Begun, Corpus
from ladle.packing.layout import Layout, Settings
from ladle.packing.segments import SEGMENT, Segments, segments_of
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.blocks.window_cache import WindowCache
from ladle.sources.io.batch_prefetcher import BatchPrefetcher
from ladle.sources.parts import Part, combined
from ladle.sources.reader import Gather, Reader, as_parts, cores
from ladle.sources.schema.column_type import ColumnType
from ladle.sources.traits import Traits
from ladle.sources.upcoming import Reply, Upcoming

# The bytes that a token counts for in a shuffle window, whatever its dtype. Ids depend on it.
_TOKEN_BYTES = 4
_REQUESTS = 8
# The kernel's thread prefetches batches with this many tokens. A smaller batch is not worth waking
# the thread for, and several larger batches would take too much memory.
_TOKENS_AHEAD = range(2**13, 2**20 + 1)


class PackReader(Reader):
    """The reader behind `Pack`. Once built, it needs neither the documents nor the tokenizer.

    Local tokens are copied straight from their memory maps, a few batches ahead. Remote tokens
    are fetched a block at a time, and kept as rows in a `WindowCache`.

    Each damaged document gets one extra sample after the last row. Reading that sample raises,
    so the loader's `on_error` decides what happens.
    """

    _prefetcher: BatchPrefetcher | None = None  # once it is opened

    def __init__(self, documents: Reader, corpus: Corpus, settings: Settings) -> None:
        self._corpus, self._settings = corpus, settings
        self._layout = Layout(corpus, settings)
        self._rows = int(self._layout.starts[-1])
        located = documents.locate(corpus.damaged[:, 0]) if len(corpus.damaged) else None
        self._damaged_rows = located.rows if located else None
        sizes = zlib.crc32(corpus.sizes().astype("<i8", copy=False).data)
        packing = combined([sizes, zlib.crc32(repr(tuple(settings)).encode()), len(corpus.fields)])
        self._parts = [*as_parts(documents), Part("the tokens or their packing", packing, False)]
        rows, own = np.diff(self._layout.starts), documents.stored_blocks()
        nbytes = np.append(rows * settings.length * _TOKEN_BYTES, 0)
        window = f"{own.window}B" if own else WINDOW
        self._blocks = blocks_of(np.append(rows, len(corpus.damaged)), nbytes, window)
        empty = corpus.rows(np.empty(0, SEGMENT), (0, settings.length))
        types = tuple(ColumnType(column.dtype, column.shape[1:]) for column in empty.values())
        self.traits = Traits((dict, tuple(empty), types), bulk=True)
        self._cache: WindowCache | None = None
        if corpus.is_remote:
            stored = [
                ColumnType(corpus.compact_type(name), (settings.length,)) for name in corpus.fields
            ]
            self._cache = WindowCache(self._blocks, stored, _REQUESTS, remote=True)
            self.traits = self.traits._replace(blocks=self._blocks, lookahead=self._cache.lookahead)
        elif corpus.can_begin and cores() > 1:
            self.traits = self.traits._replace(lookahead=1)

    def __len__(self) -> int:
        return self._rows + len(self._corpus.damaged)

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        batch = self._gather(np.array(ids, np.int64))
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def gatherer(self) -> Gather:
        return self._gather

    def open(self, worker: int, closing: ExitStack) -> Reader:
        if not (self.traits.lookahead and self._corpus.can_begin):
            return self
        opened: PackReader = copy.copy(self)
        opened._prefetcher = BatchPrefetcher(self._begin)
        return opened

    def _begin(self, ids: Ids) -> Begun | None:
        shape = len(ids), self._settings.length
        if shape[0] * shape[1] not in _TOKENS_AHEAD or self._has_damage(ids):
            return None
        return self._corpus.begin(self._segments(ids), shape)

    def _has_damage(self, ids: Ids) -> bool:
        return len(self._corpus.damaged) > 0 and ids.max() >= self._rows

    def _gather(self, ids: Ids) -> dict[str, Any]:
        if (ahead := self._prefetcher) is not None and (begun := ahead.ticket_for(ids)):
            return self._corpus.collect(begun, ahead.last_ticket())
        if self._has_damage(ids):
            raise self.damage(int(ids[ids >= self._rows][0]) - self._rows)
        given = () if self._cache is None else self._cache.gather(ids, self._decode)
        return self._corpus.rows(self._segments(ids), (len(ids), self._settings.length), given)

    def _segments(self, rows: Ids) -> Segments:
        return segments_of(rows, self._layout.starts, self._layout)

    def _decode(self, block: int) -> list[NDArray[Any]]:
        corpus, shape = self._corpus, (-1, self._settings.length)
        if block == len(self._layout.starts) - 1:
            # The block of damaged documents. Prefetch may ask for it, but its rows are never used.
            shape = len(corpus.damaged), shape[1]
            return [np.zeros(shape, corpus.compact_type(name)) for name in corpus.fields]
        segments = self._layout[block][1]
        return [
            corpus.values(name, segments, corpus.compact_type(name)).reshape(shape)
            for name in corpus.fields
        ]

    def documents_in(self, ids: Ids) -> Ids:
        found = self._segments(ids[ids < self._rows])["document"]
        damaged = self._corpus.damaged[ids[ids >= self._rows] - self._rows, 0]
        return np.union1d(found[found >= 0], damaged)

    def damage(self, number: int) -> FormatError:
        """Return the error of one of the damaged documents."""
        document, run = self._corpus.damaged[number].tolist()
        *_, message, path, offset = self._corpus.damage[run]
        if offset is None and self._damaged_rows is not None:
            message += f" The document is row {self._damaged_rows[number]} of that file."
        return FormatError(f"Document {document} is in no row of the Pack. {message}", path, offset)

    def expect(self, upcoming: Upcoming) -> Reply:
        listener = self._cache or self._prefetcher
        return Reply.ENOUGH if listener is None else listener.expect(upcoming)

    def stored_blocks(self) -> Blocks:
        return self._blocks

    def block_stores(self) -> Iterable[BlockStore]:
        return [] if self._cache is None else [self._cache]

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        if self._cache is None:
            return []
        return [BlockRead(self._cache, ids, partial(self._cache.gather, decode=self._decode))]

    def cache_identity(self) -> list[Any]:
        return [tuple(self._settings), *self._corpus.identity()]

    def probe(self, index: int) -> bytes:
        return b"%d:%d" % (index, self.checksum())

    def checksum(self) -> int:
        return combined(part.checksum for part in self._parts)

    def listed_parts(self) -> list[Part]:
        return self._parts

    def __repr__(self) -> str:
        damaged = len(self._corpus.damaged)
        return (
            f"Pack({self._rows:,} rows of {self._settings.length:,} from {len(self._corpus):,} "
            f"documents{f', {damaged:,} damaged' * bool(damaged)})"
        )
