"""Decides which documents share a row. Saved states rely on every constant here.

A *block* is a run of rows made from documents that are adjacent in storage. A block's layout is
computed when one of its rows is first read, so a rank pays only for the blocks that it reads.
"""

from typing import Any, NamedTuple

import numpy as np

from ladle._keys import PACK, Ids, derive
from ladle.packing import fitting
from ladle.packing.corpus import Corpus
from ladle.packing.fitting import Spans
from ladle.packing.segments import BlockLayout

# The tokens in a block, for each method. Best fit leaves less padding in a larger block.
JOINED_TOKENS, FITTED_TOKENS = 2**21, 2**24
FITTED_ROWS = range(2**10, 2**16 + 1)


class Settings(NamedTuple):
    """The checked arguments of a `Pack` that decide its rows."""

    length: int
    method: str
    seed: int
    eos: int | None
    pad: int


class Layout(dict[int, BlockLayout]):
    """The layout of each block of a corpus, computed on first use and left out of pickles.

    Attributes:
        starts: the first row of each block, followed by the total number of rows.
    """

    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self._corpus, self._settings = corpus, settings
        length, ends = settings.length, corpus.sizes()
        np.cumsum(ends, out=ends)
        total = int(ends[-1:].sum())
        if settings.method == "join":
            places = np.arange(0, total, max(1, JOINED_TOKENS // length) * length)
        else:
            rows = min(max(FITTED_TOKENS // length, FITTED_ROWS[0]), FITTED_ROWS[-1])
            # Equal blocks, so that the last is not a remnant that fits badly.
            count = max(1, total // (rows * length))
            places = np.arange(count if total else 0) * (total // count)
        # Each block starts `_skips` places into one of the documents. The last entry is the end.
        firsts = ends.searchsorted(places, "right")
        skips = places - np.where(firsts, ends[firsts - 1], 0)
        if settings.method == "fit":
            skips -= skips % length
        self._firsts, self._skips = np.append(firsts, len(ends)), np.append(skips, 0)
        if settings.method == "join":
            self.starts: Ids = np.append(places // length, -(-total // length))
        else:
            counts = [fitting.count_fitted(self._spans(one), length) for one in range(len(places))]
            self.starts = np.cumsum([0, *counts])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict.__new__, (Layout,), vars(self)

    def __missing__(self, block: int) -> BlockLayout:
        length, method, seed, *_ = self._settings
        spans, key = self._spans(block), derive(seed, PACK, block)
        if method == "fit":
            layout = fitting.fitted(spans, length, key)
        else:
            # A document shared with an adjacent block stays at that end, so it remains contiguous.
            first, last = (self._skips[block : block + 2] > 0).tolist()
            layout = fitting.joined(spans, length, key, first, last)
        self[block] = layout
        return layout

    def _spans(self, block: int) -> Spans:
        (first, last), (skip, cut) = self._firsts[block : block + 2], self._skips[block : block + 2]
        whole = self._corpus.spans(first, last + (cut > 0))
        starts, stops = np.zeros_like(whole.size), whole.size.copy()
        starts[0], stops[-1] = skip, cut or stops[-1]
        kept = np.flatnonzero(stops > starts)
        return whole.parts(kept, starts[kept], (stops - starts)[kept])
