"""Sizes a reader's block stores for this rank's shuffle windows, and warns of wasted reads."""

from collections import Counter
from math import gcd

from ladle.orders.blocks import Blocks
from ladle.plan.plan import Plan
from ladle.sources.block_store import BlockStore
from ladle.sources.reader import Reader

# Warn about `shuffle=True` when each rank reads at least this many times its share.
_WASTEFUL = 4
# Warn when a rank's windows exceed this many bytes, and `shuffle_window` is far smaller.
_LARGE_BYTES = 2**30


def make_room(source: Reader, plan: Plan, loader: object) -> dict[str, str]:
    """Tell each store how many bytes of blocks this rank shuffles. Return warnings by topic."""
    timeline, asked = plan.timeline, Counter[BlockStore]()
    parts = source.mixed_parts()
    stripes = stripes_read(plan)
    windows = [stripes * window for window in timeline.stripe_windows()] or [0] * len(parts)
    for part, window in zip(parts, windows, strict=True):
        # The parts of a mix may be splits of one reader, and each has a window of its own.
        for store in dict.fromkeys(part.block_stores()):
            asked[store] += window or store.blocks.window
    for store, window in asked.items():
        store.make_room(loader, window)
    blocks = [own for part in parts if (own := part.traits.blocks)]
    if not timeline.stripes:
        return _of_shuffling(plan, blocks, any(store.remote for store in asked))
    return _of_ranks(plan) | _of_memory(plan, max(windows), blocks)


def stripes_read(plan: Plan) -> int:
    """Count the stripes that each rank reads from."""
    count = plan.timeline.stripes
    return count if plan.shares is not None else stripes_of_a_rank(count, plan.shard.world_size)


def stripes_of_a_rank(count: int, ranks: int) -> int:
    """Count the stripes that each rank reads from, when the ranks have equal shares."""
    return count // gcd(count, ranks)


def is_too_large(window: int, blocks: list[Blocks]) -> bool:
    """Tell whether a rank's window is both large and far above the `shuffle_window` asked for."""
    return window > max([_LARGE_BYTES, *(4 * own.window for own in blocks)])


def is_costly(blocks: Blocks, remote: bool) -> bool:
    """Tell whether extra block reads matter. Local blocks that fit one window are decoded once."""
    return remote or blocks.windows > 1


def _of_shuffling(plan: Plan, blocks: list[Blocks], remote: bool) -> dict[str, str]:
    costly = [own for own in blocks if is_costly(own, remote)]
    if not costly or not plan.timeline.shuffles_source:
        return {}
    rows = max(int(own.starts[-1]) // len(own.nbytes) for own in costly)
    if (times := min(rows, plan.shard.world_size)) < _WASTEFUL:
        return {}
    message = (
        f"Under shuffle=True, each of {plan.shard.world_size} ranks reads about {times} times its "
        "share, since these files are stored in blocks and every rank takes rows from every block. "
        "Use order=ladle.Stripes() instead, which gives each rank blocks of its own, and other ids."
    )
    return {"share": message}


def _of_ranks(plan: Plan) -> dict[str, str]:
    count, ranks = plan.timeline.stripes, plan.shard.world_size
    if (times := stripes_read(plan) * ranks // count) == 1:
        return {}
    cause = f"{ranks} ranks do not divide {count} stripes"
    remedy = f"Use a number of ranks that divides {count}"
    if plan.shares is not None:
        cause, remedy = "ranks with unequal shares take rows from all stripes", "Use equal shares"
    message = (
        f"Each rank reads {times} times its share of the blocks, since {cause}. The ids are still "
        f"exact. {remedy}, or give the ranks of each machine a local_cache."
    )
    return {"share": message}


def _of_memory(plan: Plan, window: int, blocks: list[Blocks]) -> dict[str, str]:
    if not is_too_large(window, blocks):
        return {}
    message = (
        f"This rank will hold about {2 * window / 2**30:,.1f} GiB of blocks, since it reads "
        f"{stripes_read(plan):,} stripes and mixes several blocks of each. Use more ranks, or "
        "begin the run with fewer stripes."
    )
    return {"windows": message}
