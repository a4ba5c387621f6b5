"""Packs a stream of documents on the fly. Saved states rely on every constant here.

Each part of the stream is read in *groups* of documents, and each group is packed like one block
of an indexable source. The next group is tokenised while this group's rows are delivered. A part's
state records where its current group starts, so a resume need not tokenise earlier groups.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import numpy as np

from ladle._errors import SampleError, StateError
from ladle._keys import PACK, Ids, derive
from ladle.loader import Loader
from ladle.packing import fitting
from ladle.packing.corpus import Corpus
from ladle.packing.layout import Settings
from ladle.packing.segments import SEGMENT, Segments, places_of
from ladle.packing.shards import TOKENS, TokenShard
from ladle.packing.tokenizing.converting import Converter
from ladle.packing.tokenizing.documents import columns_of, shard_of
from ladle.sources.blocks.background import Background
from ladle.sources.stream import Stream, part_of, stream_spec
from ladle.sources.waiting import error_of

VERSION = 1

# A pass's first group fills about this many rows, so that it starts at once. Each later one is
# twice as large, up to a limit for each method.
FIRST_ROWS, MOST_ROWS = 16, {"join": 256, "fit": 1024}
_CHARACTERS_A_TOKEN = 4
_READ_AT_ONCE, _ROWS_AT_ONCE = 16, 16


class PackedStream(Stream):
    """The stream of rows that `Pack` returns for a `Stream`. It has the same number of parts."""

    def __init__(self, documents: Stream, converter: Converter, settings: Settings) -> None:
        self._documents, self._length = documents, settings.length
        super().__init__(
            _Packing(documents, converter, settings), parts=stream_spec(documents).parts
        )

    @property
    def documents(self) -> Stream:
        """The stream of the documents."""
        return self._documents

    def __repr__(self) -> str:
        return f"Pack({self._documents!r}, {self._length})"


class _Packing:
    """The `make_iterator` of a packed stream. All parts share its tokenising threads."""

    def __init__(self, documents: Stream, converter: Converter, settings: Settings) -> None:
        self.documents, self.converter, self.settings = documents, converter, settings
        tokenizer = converter.tokenizer
        self.threads = Background(
            2 if tokenizer and tokenizer.uses_all_cores else 1, "ladle-tokenize"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packing, (self.documents, self.converter, self.settings)

    def __call__(self, part: int = 0) -> "_Rows":
        return _Rows(self, part)


class _Group(NamedTuple):
    """Documents that are packed together. An empty group marks the end of the pass."""

    number: int
    place: Any  # the state of the loader of documents, just before them
    ids: Ids
    shard: Future[TokenShard]


class _Rows:
    """The rows of one pass of one part."""

    def __init__(self, packing: _Packing, part: int) -> None:
        self._packing, self._part, self._pass = packing, part, 0
        self._rows: Iterator[Any] | None = None
        self._settings = [VERSION, *packing.settings]
        # The current group: its number, its start, the previous group's leftover, rows delivered.
        self._state: dict[str, Any] = {"group": 0, "place": None, "carried": None, "rows": 0}

    def set_epoch(self, epoch: int) -> None:
        self._pass = epoch

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"settings": self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if list(state["settings"]) != self._settings:
            raise StateError(
                f"The state is of a Pack with the version, length, method, seed, eos and pad "
                f"{state['settings']}, and this one has {self._settings}. Build it as it was."
            )
        self._state, self._rows = {name: state[name] for name in self._state}, None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._rows = self._rows or self._all_rows()
        return next(self._rows)

    def _all_rows(self) -> Iterator[Any]:
        length, groups = self._packing.settings.length, self._groups()
        group, carried, done = next(groups), self._state["carried"], self._state["rows"]
        while True:
            following = next(groups, None)
            self._state = {
                "group": group.number,
                "place": group.place,
                "carried": carried,
                "rows": done,
            }
            corpus, firsts, segments, ids = self._packed(group, carried)
            rows = len(firsts) - 1
            keeps_rest = following is not None and self._packing.settings.method == "join"
            rows -= (is_short := bool(keeps_rest and rows and segments["document"][-1] < 0))
            for start in range(done, rows, _ROWS_AT_ONCE):
                stop = min(start + _ROWS_AT_ONCE, rows)
                batch = corpus.rows(segments[firsts[start] : firsts[stop]], (stop - start, length))
                batch["document_ids"][:] = ids[batch["document_ids"]]
                for row in range(stop - start):
                    self._state["rows"] += 1
                    yield {name: column[row] for name, column in batch.items()}
            if following is None:
                return
            carried = _rest(corpus, segments[firsts[rows] :], ids, length) if is_short else None
            group, done = following, 0

    def _packed(self, group: _Group, carried: Any) -> tuple[Corpus, Ids, Segments, Ids]:
        """Return a group's corpus, its layout, and its document ids followed by -1 for padding."""
        length, method, seed, eos, pad = self._packing.settings
        error_of(group.shard)
        shards, ids = [group.shard.result()], group.ids
        if carried is not None:
            shards, ids = [_shard_of_rest(carried), *shards], np.append(carried["ids"], ids)
        corpus = Corpus(shards, None, eos, pad)
        spans = corpus.spans(0, len(corpus))
        spans = spans.take(np.flatnonzero(spans.size))
        key = derive(seed, PACK, self._part, group.number)
        if not len(spans.size):
            layout = np.zeros(1, np.int64), np.empty(0, SEGMENT)
        elif method == "fit":
            layout = fitting.fitted(spans, length, key)
        else:
            layout = fitting.joined(spans, length, key, len(ids) - len(group.ids))
        return corpus, *layout, np.append(ids, -1)

    def _groups(self) -> Iterator[_Group]:
        """Read the groups from the present one on, and start tokenising each."""
        packing, number = self._packing, self._state["group"]
        (length, method, *_), parts = packing.settings, stream_spec(packing.documents).parts or 1
        loader = self._loader()
        batches = loader.batches() if loader.epoch == self._pass else iter(())
        while True:
            place, documents, ids = loader.state_dict(), [], [np.empty(0, np.int64)]
            room = length * min(FIRST_ROWS << min(number, 32), MOST_ROWS[method])
            for batch in batches:
                documents += batch.data
                ids.append(batch.ids * parts + self._part)
                if (room := room - self._likely_tokens(batch.data, ids[-1])) <= 0:
                    break
            yield self._started(number, place, documents, np.concatenate(ids))
            if not documents:
                return
            number += 1

    def _loader(self) -> Loader:
        """Return a loader of this part's documents, positioned at the start of the group."""
        documents, seed = self._packing.documents, self._packing.settings.seed
        spec = stream_spec(documents)
        if spec.parts is not None:
            own = stream_spec(part_of(documents, self._part))
            buffer = -(-spec.shuffle_buffer // spec.parts)
            documents = Stream(own.make, keep=own.keep, shuffle_buffer=buffer)
        seed = derive(seed, PACK, self._part)
        loader = Loader(documents, _READ_AT_ONCE, seed=seed, collate=list, workers=0, shard=None)
        if self._state["place"] is None:
            loader.set_epoch(self._pass)
        else:
            loader.load_state_dict(self._state["place"])
        return loader

    def _likely_tokens(self, documents: list[Any], ids: Ids) -> int:
        converter, columns = self._packing.converter, columns_of(documents)
        if missing := converter.missing(columns):
            raise SampleError(
                f"Document {ids[missing[0]]} of the stream has no value to pack. Leave such "
                "documents out with Stream(keep=)."
            )
        values = columns[converter.field_among(list(columns))]
        if converter.tokenizer is None:
            return sum(len(one) + 1 if hasattr(one, "__len__") else 1 for one in values)
        return sum(len(str(one)) // _CHARACTERS_A_TOKEN + 1 for one in values)

    def _started(self, number: int, place: Any, documents: list[Any], ids: Ids) -> _Group:
        converter = self._packing.converter

        def convert() -> TokenShard:
            return (
                converter.shard(columns_of(documents), ids.tolist())
                if documents
                else TokenShard.empty(0)
            )

        return _Group(number, place, ids, self._packing.threads.submit(convert))


def _rest(corpus: Corpus, segments: Segments, ids: Ids, length: int) -> dict[str, Any]:
    """Return the contents of an unfilled last row as plain values, to carry into the next group."""
    row, cuts = corpus.rows(segments, (1, length)), places_of(segments)[1:]
    fields = {
        name: [own.tolist() for own in np.split(row[name][0], cuts)[:-1]] for name in corpus.fields
    }
    types = {name: row[name].dtype.name for name in corpus.fields}
    return {"ids": ids[segments["document"][:-1]].tolist(), "fields": fields, "types": types}


def _shard_of_rest(rest: Mapping[str, Any]) -> TokenShard:
    types = rest.get("types", {})  # Some stored states have none.
    columns = {
        name: [np.array(own, types.get(name)) for own in values]
        for name, values in rest["fields"].items()
    }
    return shard_of(columns, TOKENS)
