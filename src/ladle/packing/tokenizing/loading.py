"""Gets the tokens of a source: in place, from stored token files, or by tokenising it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ladle._keys import Ids
from ladle.fetch.workers.kinds import Workers
from ladle.packing.shards import TOKENS, TokenShard
from ladle.packing.tokenizing import token_file
from ladle.packing.tokenizing.converting import Converter
from ladle.packing.tokenizing.pieces import Piece, content_digest, leaves_of, pieces_of
from ladle.packing.tokenizing.sharing import Tokenizing
from ladle.packing.tokenizing.store import TokenStore
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.formats.tokens.source import TokenFilesReader
from ladle.sources.io.indexes.container import digest
from ladle.sources.io.indexes.names import names, version
from ladle.sources.reader import Reader

# In-memory documents that are already tokens stay in memory up to this size. The rest go to files.
_KEPT_BYTES = 2**26


class Loaded(NamedTuple):
    """The tokens of a source, in the form that `Corpus` takes, and counts of its token files."""

    shards: list[TokenShard]
    ids: Ids | None
    folder: str  # of the token files
    stored: int  # how many of them it uses
    made: int  # and how many of those were missing, and made by this process and its workers


def load(
    documents: Reader,
    converter: Converter,
    token_dir: str | None,
    eos: int | None = None,
    workers: Workers | None = None,
) -> Loaded:
    leaves, ids = leaves_of(documents)
    parts = [part for leaf in leaves for part in _parts_of(leaf, converter, eos)]
    if leaves[0] is not documents:
        parts = [own._replace(is_wrapped=True) if isinstance(own, Piece) else own for own in parts]
    if ids is not None:
        counts = [len(part.ids if isinstance(part, Piece) else part.lengths) for part in parts]
        is_used = np.bincount(np.cumsum(counts).searchsorted(ids, "right"), minlength=len(parts))
        parts = [
            part if used else TokenShard.empty(count)
            for part, used, count in zip(parts, is_used, counts, strict=True)
        ]
    pieces = {at: part for at, part in enumerate(parts) if isinstance(part, Piece)}
    store = TokenStore(token_dir, [piece.file for piece in pieces.values() if piece.file])
    key = [token_file.VERSION, converter.tokenizer and converter.tokenizer.key()]
    named, room = dict[int, str](), _KEPT_BYTES
    for at, piece in pieces.items():
        if piece.file is not None:
            file = names(piece.file, None if store.is_default else store.folder.identity)[0]
            rows = piece.first_row, len(piece.ids)
            named[at] = digest([*key, file, version(piece.file), piece.settings, rows])
        elif converter.tokenizer is not None:
            named[at] = digest([*key, content_digest(converter.texts(piece))])
        else:
            parts[at] = shard = converter.piece(piece)
            if (
                room := room - sum(own.size * own.dtype.itemsize for own in shard.fields.values())
            ) < 0:
                parts[at] = store.keep(shard)
    work = Tokenizing(converter, store, workers)
    # Documents are read once, in order, so their readers need keep no window of blocks.
    for blocks in {own for piece in pieces.values() for own in piece.reader.block_stores()}:
        blocks.make_room(work, 1)
    found = work.shards({name: pieces[at] for at, name in named.items()})
    shards = [
        part if isinstance(part, TokenShard) else found[named[at]] for at, part in enumerate(parts)
    ]
    return Loaded(shards, ids, store.folder.shown, len(found), work.made)


def _parts_of(leaf: Reader, converter: Converter, eos: int | None) -> Iterator[Piece | TokenShard]:
    if not isinstance(leaf, TokenFilesReader):
        field = converter.field
        if not isinstance(leaf, FileReader):
            field = converter.usual_field(leaf) if len(leaf) else None
        elif columns := leaf.shown_columns():
            field = converter.field_among(list(columns))
            # Other columns would cost time, and change the names of the token files.
            leaf = (converter.tokenizer and leaf.with_columns([field])) or leaf
        yield from pieces_of(leaf, field)
        return
    if converter != (None, None):
        raise ValueError("TokenFiles holds nothing but tokens. Leave out `tokenize` and `field`.")
    ending = None if eos is None else leaf.ending_in(eos)
    for number, array in enumerate(leaf.arrays):
        lengths = leaf.lengths_in(number)
        # `lasts` is only ever compared with `eos`, so it need not hold the real tokens.
        lasts = lengths if ending is None else np.where(ending[number], eos or 0, -1)
        yield TokenShard(lengths, lasts, {TOKENS: array}, {}, [])
