"""Finds ranks that disagree, from what rides along with a collective that runs anyway."""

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
# For each fact: its name, whether its value means anything to a reader, and the remedy.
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
# Those that hold for a whole run.
LASTING = RankSignature._fields.index("order")
_UNSHARDED = (1,) + (0,) * (len(RankSignature._fields) - 1)


def exchange(
    signature: Sequence[int] | None, values: Sequence[float], gather: Any = None
) -> NDArray[np.float64]:
    """Return each of `values` as an array over the ranks, if all have the same signature."""
    signature = signature or _UNSHARDED
    columns = _gathered([*values, zlib.crc32(repr([*signature]).encode())], gather).T.copy()
    if (columns[-1] != columns[-1, 0]).any():
        # All ranks have seen this, so all come to the second call.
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
    """Take the start of each rank's signature, and raise if they differ."""
    differ = signatures != signatures[0]
    if differ.any():
        fact = int(differ.any(0).argmax())
        rank = int(differ[:, fact].argmax())
        first, other = signatures[0, fact], signatures[rank, fact]
        raise _error(fact, f"rank 0 has {first:.0f} and rank {rank} has {other:.0f}", rank)


def ballot(signature: Sequence[int] | None) -> NDArray[np.float32]:
    """Return 16 bits for each fact. Summed over ranks, even in float32, they show any dissent."""
    facts = np.array(signature or _UNSHARDED, np.uint64).view(np.int64)
    hashes = (derive_many(0, facts) >> np.uint64(48)).astype("<u2")
    return np.unpackbits(hashes.view(np.uint8)).astype(np.float32)


def count(votes: NDArray[Any], signature: Sequence[int] | None) -> None:
    """Take the sum of all ballots. If there is dissent, every rank sees it and raises."""
    split = (votes != 0) & (votes != votes.max())
    if split.any():
        fact = int(split.argmax()) // 16
        raise _error(fact, f"this rank has {(signature or _UNSHARDED)[fact]}", None)


def _error(fact: int, values: str, rank: int | None) -> StateError:
    name, readable, remedy = _FACTS[RankSignature._fields[fact]]
    detail = f": {values}" if readable else "" if rank is None else f": see ranks 0 and {rank}"
    return StateError(f"The ranks disagree on {name}{detail}. {remedy}")
