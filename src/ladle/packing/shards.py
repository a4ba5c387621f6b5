"""Defines `TokenShard`: the tokens of consecutive documents, and their other per-token fields."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.sources.formats.tokens.stored import StoredArray

TOKENS, LABELS = "input_ids", "labels"

Values = NDArray[Any] | StoredArray


class Damage(NamedTuple):
    """A run of documents that could not be read, and why."""

    first: int
    documents: int
    message: str
    path: str | None
    offset: int | None


class Fit(NamedTuple):
    """Whether a field has one value for each token. Documents without tokens are not counted."""

    fitting: int  # documents in which it has one value for each token
    misfit: int | None  # the first document in which it does not


class TokenShard(NamedTuple):
    """The tokens of consecutive documents, end to end, in memory or in a file.

    Attributes:
        lengths: the number of tokens in each document. It is 0 for a damaged document.
        lasts: the last token of each document that has any.
        fields: the tokens under `TOKENS`, and each field that has a value for every token.
        fits: a `Fit` for each other field that holds sequences of numbers.
        damage: the runs of documents that could not be read.
    """

    lengths: NDArray[Any]
    lasts: NDArray[Any]
    fields: dict[str, Values]
    fits: dict[str, Fit]
    damage: list[Damage]

    @classmethod
    def empty(cls, documents: int) -> "TokenShard":
        nothing = np.broadcast_to(np.uint32(0), documents)
        return cls(nothing, nothing, {TOKENS: np.empty(0, np.uint8)}, {}, [])

    @property
    def size(self) -> int:
        return self.fields[TOKENS].size


def joined_fits(shards: Sequence[TokenShard]) -> dict[str, Fit]:
    """Return the `Fit` of each field over several consecutive shards."""
    fits = {name: Fit(0, None) for shard in shards for name in shard.fits}
    for shard, first in zip(shards, _firsts(shards), strict=False):
        for name, (fitting, misfit) in fits.items() if shard.size else ():
            own = shard.fits.get(name) or Fit(0, int(shard.lengths.astype(bool).argmax()))
            if misfit is None and own.misfit is not None:
                misfit = first + own.misfit
            fits[name] = Fit(fitting + own.fitting, misfit)
    return fits


def joined_damage(shards: Sequence[TokenShard]) -> list[Damage]:
    """Return the damage in consecutive shards. Adjacent runs with the same cause are merged."""
    runs: list[Damage] = []
    for shard, first in zip(shards, _firsts(shards), strict=False):
        for own in shard.damage:
            own, last = own._replace(first=first + own.first), runs[-1] if runs else None
            if last and last.first + last.documents == own.first and last[2:] == own[2:]:
                runs[-1] = last._replace(documents=last.documents + own.documents)
            else:
                runs.append(own)
    return runs


def joined(shards: Sequence[TokenShard]) -> TokenShard:
    """Concatenate in-memory shards into one."""
    fits, filled = joined_fits(shards), [shard for shard in shards if shard.size] or shards[:1]
    names = [TOKENS, *(name for name, fit in fits.items() if fit.misfit is None)]
    names = [name for name in names if name in filled[0].fields]  # if there is no token at all
    fields: dict[str, Values] = {
        name: np.concatenate([np.asarray(shard.fields[name]) for shard in filled]) for name in names
    }
    lengths = np.concatenate([shard.lengths for shard in shards])
    lasts = np.concatenate([shard.lasts for shard in shards])
    return TokenShard(lengths, lasts, fields, fits, joined_damage(shards))


def spread(shard: TokenShard, places: Ids, documents: int, damage: list[Damage]) -> TokenShard:
    """Return a shard of `documents` documents, with the given ones at the ascending `places`.

    The documents at all other places are damaged, and have no tokens.
    """
    lengths, lasts = np.zeros((2, documents), "<u4")
    lengths[places], lasts[places] = shard.lengths, shard.lasts
    fits = {
        name: fit if fit.misfit is None else fit._replace(misfit=int(places[fit.misfit]))
        for name, fit in shard.fits.items()
    }
    return TokenShard(lengths, lasts, shard.fields, fits, damage)


def _firsts(shards: Sequence[TokenShard]) -> Iterable[int]:
    firsts: list[int] = np.cumsum([0, *(len(shard.lengths) for shard in shards)]).tolist()
    return firsts
