"""Defines `check_order`, which tests an order against the guarantees."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ladle._checks import flag, whole
from ladle._keys import Ids
from ladle.loader import Loader
from ladle.orders.permutation import shuffled
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import order_spec
from ladle.plan.schedules import Tokens
from ladle.plan.shard import Shard
from ladle.plan.timelines.base import Timeline
from ladle.testing._verdicts import blaming, broken, is_maker

_PASSES, _RANKS = 3, 3
_IMPURE = (
    "it keeps a cursor, or draws from a generator that outlives the call. Make the ids follow from "
    "the positions and this_pass alone, as with np.random.default_rng(this_pass.key)"
)


def check_order(
    order: Any, samples: int, *, coverage: bool = True, batch_size: int | Tokens = 8
) -> None:
    """Check that an order keeps Ladle's guarantees, and raise `AssertionError` if it does not.

    The message names the guarantee, the failing case and the likely cause.

    - `order`: an order, or a function or class that makes one. With a function or class, two
      separately built orders are also compared, as after a resume or on a second rank.
    - `samples`: the length of the source. The check runs whole passes, so keep it modest.
    - `coverage`: whether each pass is meant to hold every sample exactly once.
    - `batch_size`: the batch size on each rank, for the loaders that the check runs.
    """
    samples, coverage = whole("samples", samples), flag("coverage", coverage)
    make = order if is_maker(order) else partial(_unused, order)

    def loader(**options: Any) -> Loader:
        options = {"order": make(), "shard": None} | options
        return Loader(range(samples), batch_size, **options)

    if (order := make()) is None:
        raise TypeError("order is None. Pass an order, or a function that returns one.")
    plain, spec = loader(), order_spec(order)
    if spec.plain and spec.striping is None:
        for seed in (0, 2**64 - 1):
            _check_pure(make, samples, seed)
    passes = [_steps(plain) for _ in range(_PASSES)]
    for pass_index, steps in enumerate(passes if coverage else []):
        _check_coverage(np.concatenate(steps), samples, pass_index)
    _check_resume(loader, order, passes[1])
    _check_ranks(loader, passes[0])
    if spec.grouping is None:
        _check_resize(loader(), passes[0])


def _unused(order: Any) -> Any:
    """Return a fresh copy of the order, so that checks leave it untouched, if it can be copied."""
    try:
        return copy.deepcopy(order)
    except Exception:
        return order


def _check_pure(make: Callable[[], Any], samples: int, seed: int) -> None:
    order = make()
    passes = [PassInfo(samples, seed, index) for index in range(_PASSES)]
    wholes = [_ids(order, one, np.arange(_length(order, one))).copy() for one in passes]
    # Backwards, as a resume starts in any pass, and read-ahead is in two at once.
    for law, asked, how in (
        ("Invariance", order, "when asked again"),
        ("Resume", make(), "in a new order, as after a restart"),
    ):
        for this_pass, ids in zip(passes[::-1], wholes[::-1], strict=True):
            if (length := _length(asked, this_pass)) != len(ids):
                case = f"{this_pass} has {len(ids)} positions, and {length} {how}"
                raise broken(law, case, "length is random, or keeps a count")
            _require_ids(law, how, _IMPURE, asked, this_pass, np.arange(length), ids)
    for this_pass, ids in zip(passes, wholes, strict=True):
        _check_parts(order, this_pass, ids)


def _check_parts(order: Any, this_pass: PassInfo, ids: Ids) -> None:
    every = np.arange(len(ids))
    parts = {
        "in the second half alone": every[len(ids) // 2 :],
        f"among the positions of one of {_RANKS} ranks": every[::_RANKS],
        "alone": every[-1:],
        "among positions in any order": shuffled(len(ids), 0),
    }
    cause = "ids supposes that it gets a whole pass, in order. It may get any of its positions"
    for how, positions in parts.items():
        _require_ids("Invariance", how, cause, order, this_pass, positions, ids)
    kept = _ids(order, this_pass, every)
    _ids(order, this_pass, every[::-1])
    if not np.array_equal(kept, ids):
        case = f"the ids of {this_pass} changed at the next call"
        raise broken("Ownership", case, "ids fills one array again and again. Return a new one")


def _length(order: Any, this_pass: PassInfo) -> int:
    cause = "length must return a whole number above 0 for every pass"
    with blaming("Coverage", f"asking for the length of {this_pass}", cause):
        return Timeline(order, this_pass.samples, this_pass.seed).length(this_pass.index)


def _ids(order: Any, this_pass: PassInfo, positions: Ids) -> Ids:
    given = positions.astype(np.int64)
    cause = "ids must give each position an id from 0 to this_pass.samples - 1, under any seed"
    with blaming("Coverage", f"asking for {len(given)} ids of {this_pass}", cause):
        ids = Timeline(order, this_pass.samples, this_pass.seed).at(this_pass.index, given)
    if not np.array_equal(given, positions):
        cause = "it works in place, as with `positions //= 2`. Make a new array"
        raise broken("Ownership", "ids wrote to the positions that it was given", cause)
    return ids


def _require_ids(
    law: str, how: str, cause: str, order: Any, this_pass: PassInfo, positions: Ids, ids: Ids
) -> None:
    found = _ids(order, this_pass, positions)
    for row in np.flatnonzero(found != ids[positions])[:1]:
        position = positions[row]
        case = f"position {position} of {this_pass} has the id {ids[position]}"
        raise broken(law, f"{case}, and {found[row]} {how}", cause)


def _steps(loader: Loader, most: int | None = None) -> list[Ids]:
    """Return the real ids of each step in one loop."""
    return [batch.ids[batch.mask] for batch in islice(loader.batches(), most)]


def _check_coverage(ids: Ids, samples: int, pass_index: int) -> None:
    counts = np.bincount(ids, minlength=samples)
    for index in np.flatnonzero(counts != 1)[:1]:
        case = f"pass {pass_index} holds sample {index} {counts[index]} times"
        cause = (
            "it samples with replacement, or is no permutation. If so meant, pass coverage=False"
        )
        raise broken("Coverage", case, cause)


def _check_resume(loader: Callable[..., Loader], order: Any, steps: list[Ids]) -> None:
    stopped, cut = loader(order=order), len(steps) // 2
    # The same ledger stands for its checkpoint.
    resumed = loader(order=order) if order_spec(order).feedback else loader()
    stopped.set_epoch(1)
    taken = _steps(stopped, cut)
    with blaming("Resume", "loading a state", "two builds of the order differ. Seed them"):
        resumed.load_state_dict(stopped.state_dict())
    if not np.array_equal(np.concatenate(taken + _steps(resumed)), np.concatenate(steps)):
        raise broken("Resume", f"pass 1 differs when it is resumed after {cut} steps", _IMPURE)


def _check_ranks(loader: Callable[..., Loader], steps: list[Ids]) -> None:
    ranks = [_steps(loader(shard=Shard(rank, _RANKS))) for rank in range(_RANKS)]
    if len(set(counts := list(map(len, ranks)))) > 1:
        raise broken("Lockstep", f"{_RANKS} ranks take {counts} steps in pass 0", _IMPURE)
    together = np.concatenate([ids for rank in ranks for ids in rank])
    if not np.array_equal(np.sort(together), np.sort(np.concatenate(steps))):
        raise broken("Invariance", f"{_RANKS} ranks get other ids in pass 0 than one", _IMPURE)


def _check_resize(loader: Loader, steps: list[Ids]) -> None:
    taken = []
    for batch in loader.batches():
        taken.append(batch.ids)
        loader.batch_size = 1 + batch.step * 7 % 23
    if not np.array_equal(np.concatenate(taken), np.concatenate(steps)):
        raise broken("Next batch", "pass 0 has other ids when the size keeps changing", _IMPURE)
