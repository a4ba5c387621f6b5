"""Detects ranks whose loaders disagree, by adding a check to collectives that run anyway."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle._errors import StateError
from ladle._keys import derive_many
from ladle.plan.rank_signature import RankSignature

_BUILD = "Build the loader in the same way on every rank."
_STEER = "Make each steering call on every rank, at the same step."
_RESUME = "Load the same state on every rank, and take the same batches from the loader."
# For each field of a signature: its name, whether its value is worth printing, and the remedy.
_FACTS = {
    "ranks": ("the number of ranks", True, _BUILD),
    "seed": ("the seed", True, "Give every rank the same seed: the loader shards by itself."),
    "samples": ("the dataset's length", True, "Give every rank the whole dataset."),
    "contents": ("the dataset's contents", False, "Give all the same samples, in the same order."),
    "order": ("the order, or the weights of a mix", False, _BUILD),
    "epoch_rules": ("epoch_length or last", False, _BUILD),
    "step": ("the step", True, _RESUME),
    "epoch": ("the epoch", True, _RESUME),
    "size": ("the global batch size", True, _STEER),
    "echo": ("the echo factor", False, _STEER),
    "position": ("the number of samples delivered", True, _RESUME),
    "shares": ("the shares", False, _STEER),
}
# The number of leading fields that never change during a run.
LASTING = RankSignature._fields.index("order")
_UNSHARDED = (1,) + (0,) * (len(RankSignature._fields) - 1)


def exchange(
    signature: Sequence[int] | None, values: Sequence[float], gather: Any = None
) -> NDArray[np.float64]:
    """Gather each of `values` from all ranks. Raise `StateError` if their signatures differ."""
    signature = signature or _UNSHARDED
    columns = _gathered([*values, zlib.crc32(repr([*signature]).encode())], gather).T.copy()
    if (columns[-1] != columns[-1, 0]).any():
        # Every rank sees the same mismatch, so every rank joins this second collective.
        compare(_gathered(signature, gather))
    return columns[:-1]


def _gathered(values: Sequence[float], gather: Any) -> NDArray[np.float64]:
    own = np.array(values, np.float64)
    rows = np.asarray((gather or backends.all_gather_numbers)(own), np.float64)
    if rows.shape[1:] != own.shape:
        raise ValueError(
            f"all_gather returned the shape {rows.shape}. Return a row of {len(own)} for each rank."
        )
    return rows


def compare(signatures: NDArray[np.float64]) -> None:
    """Raise `StateError` if the ranks differ. Each row is the start of a rank's signature."""
    differ = signatures != signatures[0]
    if differ.any():
        fact = int(differ.any(0).argmax())
        rank = int(differ[:, fact].argmax())
        first, other = signatures[0, fact], signatures[rank, fact]
        raise _error(fact, f"rank 0 has {first:.0f} and rank {rank} has {other:.0f}", rank)


def ballot(signature: Sequence[int] | None) -> NDArray[np.float32]:
    """Encode a signature for an all-reduce, as 16 hash bits for each field.

    If the ranks agree, each bit sums to 0 or to the number of ranks, which is exact in float32.
    """
    facts = np.array(signature or _UNSHARDED, np.uint64).view(np.int64)
    hashes = (derive_many(0, facts) >> np.uint64(48)).astype("<u2")
    return np.unpackbits(hashes.view(np.uint8)).astype(np.float32)


def count(votes: NDArray[Any], signature: Sequence[int] | None) -> None:
    """Check the sum of all ranks' ballots. If any differed, every rank raises `StateError`."""
    split = (votes != 0) & (votes != votes.max())
    if split.any():
        fact = int(split.argmax()) // 16
        raise _error(fact, f"this rank has {(signature or _UNSHARDED)[fact]}", None)


def _error(fact: int, values: str, rank: int | None) -> StateError:
    name, readable, remedy = _FACTS[RankSignature._fields[fact]]
    detail = f": {values}" if readable else "" if rank is None else f": see ranks 0 and {rank}"
    return StateError(f"The ranks disagree on {name}{detail}. {remedy}")
