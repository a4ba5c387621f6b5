"""Holds the tokens of all the documents of a `Pack`, and writes segments of them into rows."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle._native import kernel
from ladle.packing import segments as segmenting
from ladle.packing.fitting import Spans
from ladle.packing.segments import IGNORED, Segments, spanned
from ladle.packing.shards import LABELS, TOKENS, TokenShard, Values, joined_damage, joined_fits
from ladle.sources.formats.tokens.stored import StoredArray
from ladle.sources.io.files import MOST_MAPS, identities

FIELDS = (TOKENS, LABELS, "position_ids", "document_ids")
# The pause between checks for overwritten files, as a multiple of the last check's duration. A
# training loop thus checks before every batch, and a loop that only reads loses 5% of its time.
_BETWEEN_LOOKS = 20


class Begun(NamedTuple):
    """A batch that has been queued for the kernel's background thread to write."""

    ticket: Any
    segments: Segments
    out: Ids


class Corpus:
    """The tokens of all documents, in stored order. Several threads may use one corpus at once.

    Attributes:
        fields: for each packed field, its values in each shard that has tokens.
        damage: the runs of documents that could not be read.
        damaged: one row for each such document: its id, and the index of its run in `damage`.
    """

    def __init__(
        self, shards: Sequence[TokenShard], ids: Ids | None, eos: int | None, pad: int
    ) -> None:
        """`ids[i]` is where document `i` lies among the shards' documents. None packs them all."""
        self._eos, self._pad = eos or 0, pad
        filled = [shard for shard in shards if shard.size]
        self.fields = {name: [own.fields[name] for own in filled] for name in _packed(shards)}
        self._shard_starts = np.cumsum([0, *(shard.size for shard in filled)])
        self._views = {name: _Views(values) for name, values in self.fields.items()}
        self._dtypes = {name: _widest(values) for name, values in self.fields.items()}
        if LABELS in self._dtypes and self._dtypes[LABELS].kind == "b":
            self._dtypes[LABELS] = np.dtype(np.int64)  # for `IGNORED`
        bounds = np.concatenate([[0], *(shard.lengths for shard in shards)], dtype=np.int64)
        np.cumsum(bounds, out=bounds)
        self._begins, self._ends = bounds[:-1], bounds[1:]
        # Whether an end-of-document token is added to each.
        self._closes = np.zeros(len(self._ends), bool)
        if eos is not None:
            np.concatenate(
                [(own.lasts != eos) | (own.lengths == 0) for own in shards], out=self._closes
            )
        self.damage = joined_damage(shards)
        firsts, counts = np.array([run[:2] for run in self.damage], np.int64).reshape(-1, 2).T
        damaged, runs = spanned(firsts, counts), np.repeat(np.arange(len(counts)), counts)
        self._closes[damaged] = False
        self._ids: Ids | None = None
        if ids is not None:
            self._ids = ids.argsort(kind="stable")
            stored = ids[self._ids]
            self._begins, self._ends = self._begins[stored], self._ends[stored]
            self._closes = self._closes[stored]
            own = np.flatnonzero(np.isin(ids, damaged))
            damaged, runs = own, runs[damaged.searchsorted(ids[own])]
        self.damaged = np.stack([damaged, runs], axis=1)

    def __len__(self) -> int:
        return len(self._ends)

    @property
    def is_remote(self) -> bool:
        return any(isinstance(own, StoredArray) and own.file.remote for own in self.fields[TOKENS])

    def identity(self) -> list[Any]:
        """Return the values that decide the tokens, for the name of a disk cache."""
        fields = {
            name: [
                identities([own.file]) if isinstance(own, StoredArray) else own for own in values
            ]
            for name, values in self.fields.items()
        }
        return [fields, self._begins, self._ends, self._ids]

    def sizes(self) -> Ids:
        """Return each document's number of tokens, including an added `eos`, as a new array."""
        sizes = self._ends - self._begins
        sizes += self._closes
        return sizes

    def spans(self, first: int, stop: int) -> Spans:
        ids = np.arange(first, stop) if self._ids is None else self._ids[first:stop]
        begins = self._begins[first:stop]
        stored = self._ends[first:stop] - begins
        return Spans(ids, begins, stored, stored + self._closes[first:stop])

    def compact_type(self, name: str) -> np.dtype[Any]:
        """Return the narrowest dtype that holds a field's values, including `eos` and `pad`."""
        closing = max(self._eos, self._pad) if name == TOKENS else 0
        dtypes = {own.dtype for own in self.fields[name]}
        return np.result_type(*dtypes, *([np.min_scalar_type(closing)] if closing else []))

    def values(self, name: str, segments: Segments, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return one field's stored values for some segments. Remote ones are fetched."""
        out = np.empty(segments["size"].sum(), dtype)
        rest = (self._eos, self._pad) if name == TOKENS else (0, 0)
        if kernel is not None and dtype == np.int64 and self._views[name].suit_the_kernel:
            views = self._views[name].checked(segments, self._shard_starts)
            kernel.write_segments(segments, self._shard_starts, views, out, *rest, False)
        else:
            read = partial(_read, self.fields[name])
            segmenting.write_values(segments, self._shard_starts, read, out, *rest)
        return out

    def rows(
        self, segments: Segments, shape: tuple[int, int], given: Sequence[NDArray[Any]] = ()
    ) -> dict[str, NDArray[Any]]:
        """Return a batch in new memory. `given` has the `values` of all fields, if known."""
        # One allocation, since malloc would hand several back to the system after each batch.
        out = np.empty((len(FIELDS), *shape), np.int64)
        tokens = self._views[TOKENS]
        if kernel is not None and (given or tokens.suit_the_kernel):
            if given:
                source = _in_place(segments, given[0])
            else:
                source = segments, self._shard_starts, tokens.checked(segments, self._shard_starts)
            kernel.write_segments(*source, out, self._eos, self._pad, True)
        else:
            flat = out.reshape(len(FIELDS), -1)
            flat[0] = given[0].ravel() if given else self.values(TOKENS, segments, out.dtype)
            segmenting.write_marks(segments, flat)
        return self._batch(segments, out, given)

    @property
    def can_begin(self) -> bool:
        return kernel is not None and self._views[TOKENS].suit_the_kernel

    def begin(self, segments: Segments, shape: tuple[int, int]) -> Begun:
        """Queue a batch for the kernel's background thread to write."""
        out = np.empty((len(FIELDS), *shape), np.int64)
        views = self._views[TOKENS].checked(segments, self._shard_starts)
        source = segments, self._shard_starts, views
        return Begun(kernel.begin_segments(*source, out, self._eos, self._pad, True), segments, out)

    def collect(self, begun: Begun, later: Begun | None) -> dict[str, NDArray[Any]]:
        """Return a queued batch. If it is not ready, write the `later` batch instead of waiting."""
        if kernel.collect_segments(begun.ticket, later and later.ticket):
            return self._batch(begun.segments, begun.out)
        self._views[TOKENS].clear()  # A file has shrunk. Mapping it again raises the error.
        return self.rows(begun.segments, (begun.out.shape[1], begun.out.shape[2]))

    def _batch(
        self, segments: Segments, out: Ids, given: Sequence[NDArray[Any]] = ()
    ) -> dict[str, NDArray[Any]]:
        batch = {TOKENS: out[0], LABELS: out[1], FIELDS[2]: out[2], FIELDS[3]: out[3]}
        for number, (name, dtype) in enumerate(self._dtypes.items()):
            if name != TOKENS:
                own = given[number].astype(dtype) if given else self.values(name, segments, dtype)
                batch[name] = self._finished(name, own.reshape(-1), segments, out).reshape(
                    out.shape[1:]
                )
        return batch

    def _finished(
        self, name: str, values: NDArray[Any], segments: Segments, out: Ids
    ) -> NDArray[Any]:
        """Fill in an extra field at the added `eos` tokens. For labels, also apply the mask."""
        counts = segments["count"]
        added = (segmenting.places_of(segments) + counts)[
            (segments["size"] > counts) & (counts > 0)
        ]
        values[added] = values[added - 1]
        if name == LABELS:
            values[added] = np.where(values[added] == IGNORED, IGNORED, self._eos)
            values[out[1].ravel() == IGNORED] = IGNORED
        return values


class _Views(dict[int, memoryview]):
    """One field's values in each shard, for the kernel. Files are mapped on first use."""

    def __init__(self, values: list[Values]) -> None:
        self._values, self._next_look = values, 0.0
        self.suit_the_kernel = all(
            own.dtype.kind in "iu" and not (isinstance(own, StoredArray) and own.file.remote)
            for own in values
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _Views, (self._values,)

    def checked(self, segments: Segments, shard_starts: Ids) -> "_Views":
        """Unmap any overwritten file that the segments use, so that mapping it again raises.

        Reading a memory map past the end of a file that has shrunk would kill the process.
        """
        if (began := perf_counter()) >= self._next_look and self:
            for after in set(shard_starts.searchsorted(segments["source"], "right").tolist()):
                own = self._values[after - 1] if after - 1 in self else None
                if isinstance(own, StoredArray) and own.file.was_overwritten():
                    self.pop(after - 1, None)
            self._next_look = (now := perf_counter()) + _BETWEEN_LOOKS * (now - began)
        return self

    def __missing__(self, shard: int) -> memoryview:
        if len(self) >= MOST_MAPS:
            self.clear()
        view = self[shard] = _read(self._values, shard, 0, self._values[shard].size).data
        return view


def _read(values: list[Values], shard: int, start: int, stop: int) -> NDArray[Any]:
    own = values[shard]
    return own.read(start, stop) if isinstance(own, StoredArray) else own[start:stop]


def _in_place(segments: Segments, tokens: NDArray[Any]) -> tuple[Segments, Ids, Any]:
    """Return the kernel's arguments for tokens that are already arranged as rows."""
    moved = segments.copy()
    moved["source"] = segmenting.places_of(segments)
    return moved, np.array([0, tokens.size], np.int64), [np.ravel(tokens).data]


def _widest(values: list[Values]) -> np.dtype[Any]:
    dtype = np.result_type(np.bool_, *{own.dtype for own in values})
    return np.dtype(np.int64) if dtype.kind in "iu" else dtype


def _packed(shards: Sequence[TokenShard]) -> list[str]:
    """Return the fields that have a value for every token.

    Raise if some documents break that rule for `labels`, or for a field that most documents fit.
    """
    names = [TOKENS]
    documents = sum(np.count_nonzero(shard.lengths) for shard in shards)
    for name, (fitting, misfit) in joined_fits(shards).items():
        if misfit is None:
            names.append(name)
        elif name == LABELS or 2 * fitting > documents:
            raise ValueError(
                f"The field {name!r} has a value for each token in {fitting:,} of {documents:,} "
                f"documents, but not in document {misfit:,}. Mend that, or leave the field out."
            )
    return names
