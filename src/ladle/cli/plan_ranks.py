"""Formats what each rank fetches and holds for `ladle plan`, and advises on wasteful jobs."""

from collections.abc import Iterator

import numpy as np

from ladle.cli.output import Output
from ladle.cli.rank_costs import Costs, Data, costs
from ladle.fetch.engines.windows import is_costly, is_too_large, stripes_of_a_rank
from ladle.report.formatting import count, number, size

# Up to this many ranks are listed one by one.
_FEW_RANKS = 8
# There is advice once the ranks fetch this many times the data, or an index has this many bytes.
_WASTEFUL, _LARGE_INDEX = 1.1, 2**30
# A stripe shares about one block with its neighbours. With this many, that adds 5%.
_ENOUGH_BLOCKS = 20


def add_rank_costs(output: Output, data: Data, ranks: int, order: str, stripes: int | None) -> None:
    """Add the figures of one pass. `order` and `stripes` are the two parts of `--order`."""
    stripes = (stripes or ranks) if order == "stripes" else None
    found = costs(data, ranks, shuffle=order == "shuffle", stripes=stripes)
    _add_data(output, data)
    spelled = {"stored": "stored", "shuffle": "shuffle=True"}.get(order, f"Stripes({stripes})")
    working = f"on {count(ranks, 'rank')}"
    if stripes and data.blocks:
        working += f"; a rank reads {count(stripes_of_a_rank(stripes, ranks), 'stripe')}"
    output.add("Order", spelled, working, order=order, stripes=stripes, replicas=ranks)
    _add_fetched(output, data, found, ranks)
    _add_held(output, data, found, stripes)
    output.facts["advice"] = list(_advice(data, found, ranks, order, stripes))


def _block_count(data: Data) -> int:
    return int(np.count_nonzero(data.blocks.nbytes)) if data.blocks else 0


def _add_data(output: Output, data: Data) -> None:
    total, blocks = int(data.stored.sum()), _block_count(data)
    working = "each sample is read by itself"
    if data.blocks:
        largest = size(int(data.blocks.nbytes.max()))
        working = f"{count(blocks, 'block')} of up to {largest} once decoded"
    output.add("Stored", size(total), working, stored_bytes=total, blocks=blocks)


def _add_fetched(output: Output, data: Data, found: Costs, ranks: int) -> None:
    total, verb = int(data.stored.sum()), "fetches" if data.remote else "reads"
    share, fetched = round(total / ranks), [round(own) for own in found.fetched.tolist()]
    working = f"{size(total)} / {count(ranks, 'rank')}"
    output.add("Share of a rank", size(share), working, share_bytes=share)

    def span(low: str, high: str) -> str:
        return low if low == high else f"{low} to {high}"

    def times(nbytes: float) -> str:
        ratio = nbytes * ranks / max(1, total)
        return f"{ratio:,.2f}" if ratio < 100 else f"{ratio:,.0f}"

    least, most = min(fetched), max(fetched)
    each = fetched * (ranks // len(fetched)) if ranks <= _FEW_RANKS else None
    ratios = span(times(found.fetched.min()), times(found.fetched.max()))
    facts = {"fetch_bytes": each, "least_fetch_bytes": least, "most_fetch_bytes": most}
    working = f"{ratios} x its share, in a pass"
    output.add(f"A rank {verb}", span(size(least), size(most)), working, **facts)
    for rank, own in enumerate(each if each and size(least) != size(most) else ()):
        output.add(f"  rank {rank}", size(own), f"{times(own)} x")
    job = round(float(found.fetched.mean()) * ranks)
    working = f"{times(job / ranks)} x the data"
    output.add(f"The job {verb}", size(job), working, job_fetch_bytes=job)


def _add_held(output: Output, data: Data, found: Costs, stripes: int | None) -> None:
    value, working = "none", "no block is decoded"
    if data.blocks:
        value = f"up to {size(found.held)}"
        working = f"decoded; a window of {size(found.mixed)}, the next one, and some slack"
        if found.held == data.blocks.nbytes.sum():
            working = "decoded; there is room for all the data"
    output.add("Blocks held", value, working, window_bytes=found.held)
    if data.index_bytes is None:
        output.add("Index held", "not counted", "it depends on the format, so give the files")
    else:
        working = "of all the files, on every rank"
        output.add("Index held", size(data.index_bytes), working, index_bytes=data.index_bytes)
    output.facts["order_bytes"] = found.order_bytes
    if found.order_bytes:
        working = "the place of every block in " + ("two passes" if stripes else "a pass")
        output.add("Order held", size(found.order_bytes), working)


def _advice(data: Data, found: Costs, ranks: int, order: str, stripes: int | None) -> Iterator[str]:
    blocks = data.blocks
    if blocks and is_costly(blocks, data.remote):
        times = float(found.fetched.mean()) * ranks / max(1, int(data.stored.sum()))
        if times >= _WASTEFUL:
            yield from _against_waste(data, times, ranks, order, stripes)
    if stripes and blocks and is_too_large(found.mixed, [blocks]):
        own = stripes_of_a_rank(stripes, ranks)
        remedy = (
            "Use more ranks, begin the run with fewer stripes, or write" if own > 1 else "Write"
        )
        yield (
            f"A rank holds up to {size(found.held)} of blocks, since it reads "
            f"{count(own, 'stripe')} and mixes several blocks of each. {remedy} smaller blocks."
        )
    if (data.index_bytes or 0) > _LARGE_INDEX:
        yield (
            "Every rank holds the index of all the files, so more ranks do not make it smaller. "
            "Parquet in large row groups has the smallest index."
        )


def _against_waste(
    data: Data, times: float, ranks: int, order: str, stripes: int | None
) -> Iterator[str]:
    if not stripes:
        better = "Stripes()" if order == "shuffle" else "Stripes(shuffle=False)"
        yield (
            f"The ranks take rows in turn, so each block is read by {number(times)} of them. Use "
            f"order=ladle.{better}, which gives each rank blocks of its own. To plan a shuffled "
            "run with it, give --order stripes."
        )
        return
    sharing = stripes_of_a_rank(stripes, ranks) * ranks // stripes
    if sharing > 1:
        dividing = np.flatnonzero(stripes % np.arange(1, stripes + 1) == 0) + 1
        nearest = [*dividing[dividing < ranks][-1:], *dividing[dividing > ranks][:1]]
        yield (
            f"{ranks:,} ranks do not divide {count(stripes, 'stripe')}, so {sharing:,} ranks read "
            f"each stripe. Use {' or '.join(f'{own:,}' for own in nearest)} "
            f"{'rank' if nearest == [1] else 'ranks'}, or begin the run with Stripes({ranks})."
            + " A local_cache lets the ranks of one machine share what they fetch."
            * data.remote
        )
    if times / sharing >= _WASTEFUL:
        each = _block_count(data) / stripes
        yield (
            f"A stripe has too few blocks, {each:.2g} on average, and a block that is cut between "
            f"two ranks is read by both. Write smaller blocks: {_ENOUGH_BLOCKS * stripes:,} or "
            "more in all." + " Or use fewer stripes." * (stripes > ranks)
        )
