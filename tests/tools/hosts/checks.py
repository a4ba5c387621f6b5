"""Compares the runs. Each check yields findings: whether one holds, and a line with its figures.

What a host read is taken from the server's record, and not from Ladle's own counts.
"""

from collections import Counter

import numpy as np
from dataset import ROWS, SAMPLES
from schedule import CHECKPOINT_EVERY, EPOCHS, GLOBAL_BATCH_SIZE

STEPS_AN_EPOCH = SAMPLES // GLOBAL_BATCH_SIZE
TOLERANCE = 1e-10
# A rank also fetches the blocks that its stripes share with others, and reads ahead of its last
# step. Fetching every block once would make 1.8 or 2 shares.
MOST_SHARES = 1.2


def _ranks(run):
    return range(len(run.hosts))


def _global_ids(run):
    """Return the ids of each step that all ranks finished. Ranks take positions in turn."""
    logs = [{one["step"]: one["ids"] for one in run.records(rank, "step")} for rank in _ranks(run)]
    steps = sorted(set.intersection(*map(set, logs)))
    return {step: np.ravel([log[step] for log in logs], "F").tolist() for step in steps}


def _reads(run, rank, *, opening):
    """Return what a rank read while it opened the sources, or else after that."""
    [opened] = run.records(rank, "opened")
    return [tuple(span) for at, *span in run.reads[rank] if (at < opened["time"]) == opening]


def ids(unbroken, killed, resumed):
    whole, before, after = map(_global_ids, (unbroken, killed, resumed))
    epochs = np.sort(np.reshape(list(whole.values()), (-1, SAMPLES)))
    yield (
        np.array_equal(epochs, [range(SAMPLES)] * EPOCHS),
        f"unbroken: {len(whole)} steps, with each of {SAMPLES:,} samples once an epoch",
    )
    first, last = min(after), max(before)
    yield (
        0 < first <= last < STEPS_AN_EPOCH - 1 and first % CHECKPOINT_EVERY == 0,
        f"killed in mid-epoch after step {last}, and resumed at step {first}",
    )
    for run, found, wanted in (
        (killed, before, range(last + 1)),
        (resumed, after, range(first, len(whole))),
    ):
        same = sum(found.get(step) == whole[step] for step in wanted)
        yield (
            same == len(wanted) == len(found),
            f"{run.name}: {same} of {len(wanted)} steps have the unbroken run's ids, in order",
        )
    runs = unbroken, killed, resumed
    batches = [one for run in runs for rank in _ranks(run) for one in run.records(rank, "step")]
    right = sum(one["keys"] == one["ids"] for one in batches)
    yield right == len(batches), f"{right} of {len(batches)} batches hold the rows of their ids"


def weights(unbroken, resumed):
    runs = unbroken, resumed
    found = [run.records(rank, "done")[0]["weights"] for run in runs for rank in _ranks(run)]
    gap = np.ptp(found, axis=0).max()
    yield gap <= TOLERANCE, f"the final weights of all ranks of both jobs differ by {gap:.1e}"


def indexes(first, later, sizes):
    """The first run builds the indexes between its ranks, and later runs only load them."""
    reads = [_reads(first, rank, opening=True) for rank in _ranks(first)]
    files = [{name for name, _, _ in own} for own in reads]
    readers = Counter(name for own in files for name in own)
    again = {span[0] for own in reads for span, count in Counter(own).items() if count > 1}
    once = sum(readers[name] == 1 and name not in again for name in sizes)
    yield (
        once == len(sizes),
        f"{first.name}: {once} of {len(sizes)} files were indexed once, "
        f"by rank: {', '.join(str(len(own)) for own in files)}",
    )
    for run in later:
        read = {span[0] for rank in _ranks(run) for span in _reads(run, rank, opening=True)}
        yield not read, f"{run.name}: {len(read)} files were indexed again"


def traffic(run, sizes):
    """A rank's share is the stored size of the rows that it trained on."""
    totals = [
        sum(size for name, size in sizes.items() if name.startswith(folder))
        for folder in ("parquet", "tar", "jsonl")
    ]
    for rank, host in enumerate(run.hosts):
        own = np.concatenate([one["ids"] for one in run.records(rank, "step")])
        share = round(np.bincount(own // ROWS) @ totals / ROWS)
        reads = _reads(run, rank, opening=False)
        sent = sum(stop - start for _, start, stop in reads)
        counted, twice = run.records(rank, "done")[0]["bytes_fetched"], len(reads) - len(set(reads))
        yield (
            sent <= MOST_SHARES * share and counted <= sent and not twice,
            f"{run.name}: rank {rank} on {host.name} fetched {sent:,} bytes, {sent / share:.2f} of "
            f"its share of {share:,}, and {twice} blocks twice. Its stats say {counted:,}",
        )
