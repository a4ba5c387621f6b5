"""Predicts what each rank fetches and holds in a pass, from the loader's orders and its caches."""

import gc
import sys
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.fetch.engines.windows import stripes_of_a_rank
from ladle.orders.blocks import Blocks, BlockShuffle, Stretches
from ladle.orders.protocol import Order, PassInfo
from ladle.orders.spec import order_spec
from ladle.orders.stripes import StripedOrder, Stripes
from ladle.sources.block_layout import WINDOW, blocks_of
from ladle.sources.blocks.forecast import Forecast

if TYPE_CHECKING:
    from ladle.sources.formats.file_reader import FileReader

# Ordering more blocks than this would take over 4 GB of memory.
_MOST_BLOCKS = 2**25
_SEED = 0  # the loader's default
_PLAIN = (dict, list, tuple, set, str, bytes, int, np.ndarray)


class Data(NamedTuple):
    """How some data is stored."""

    samples: int | None  # None if only its size is known
    blocks: Blocks | None  # those that are decoded whole. None if each sample is read by itself
    dealt: Blocks | None  # those that `Stripes` deals
    stored: Ids  # the bytes that are read for each of `blocks`, or else one number for all
    remote: bool
    index_bytes: int | None  # None without files


class Costs(NamedTuple):
    """What one rank fetches in the first pass, and what it holds."""

    fetched: NDArray[np.float64]  # rank `r` fetches `fetched[r % len(fetched)]` bytes
    mixed: int  # the decoded bytes of the blocks that it mixes at a time
    held: int  # the most decoded bytes that it keeps
    order_bytes: int


def of_files(reader: "FileReader") -> Data:
    """Describe a reader's files. Call it before any read, or decoded blocks count as index."""
    index_bytes, remote = _memory(reader), any(file.remote for file in reader.all_files())
    blocks, dealt = reader.traits.blocks, reader.stored_blocks()
    return Data(len(reader), blocks, dealt, reader.stored_bytes(), remote, index_bytes)


def of_size(size: int, block: int, samples: int | None, shuffle_window: object = WINDOW) -> Data:
    """Describe remote data in equal blocks, which are as large decoded as they are stored."""
    count = -(-size // block)
    if count > _MOST_BLOCKS:
        raise ValueError(
            f"That is {count:,} blocks, and a plan takes at most {_MOST_BLOCKS:,}. Every rank "
            "keeps tables of all the blocks, so store the data in larger ones."
        )
    if samples is not None and samples < count:
        raise ValueError(
            f"{samples:,} samples cannot fill {count:,} blocks. Give a --block-size of at least "
            "one sample."
        )
    nbytes = np.full(count, block)
    nbytes[-1] = size - (count - 1) * block
    # Without a number of samples each byte counts as one, so a block has rows for every rank.
    lengths = nbytes
    if samples is not None:
        spread = np.cumsum(nbytes) * ((samples - count) / size)
        ends = np.append(spread[:-1].astype(np.int64), samples - count)
        lengths = 1 + np.diff(ends, prepend=0)
    blocks = blocks_of(lengths, nbytes, shuffle_window)
    return Data(samples, blocks, blocks, nbytes, True, None)


def costs(data: Data, ranks: int, *, shuffle: bool, stripes: int | None) -> Costs:
    """Predict the first pass of a loader with equal shares and the default seed."""
    blocks, dealt, mixed = data.blocks, data.dealt, 0
    samples = data.samples or int(data.stored.sum())
    first_pass, order_bytes = PassInfo(samples, _SEED, 0), 0
    striping, striped = order_spec(Stripes(stripes)).striping, None
    if stripes and striping and dealt:
        striped = StripedOrder(striping, samples, dealt)
        order_bytes = _tables(striped, first_pass, dealt, passes=2)
        mixed = stripes_of_a_rank(stripes, ranks) * striped.window(_SEED)
    elif shuffle and blocks and blocks.windows > 1:
        order_bytes = _tables(BlockShuffle(blocks), first_pass, blocks, passes=1)
    if blocks is None:
        return Costs(data.stored / ranks, 0, 0, order_bytes)

    runs, mixed = Stretches(np.diff(blocks.starts)), mixed or blocks.window
    held = min(Forecast(blocks, runs, mixed).room, int(blocks.nbytes.sum()))
    lengths = runs.ends - runs.starts
    # The ranks fall into groups, and those of one group take turns through the same stripes.
    groups, numbers, rows = 1, np.arange(len(lengths)), lengths
    owners = np.zeros(len(lengths), np.int64)
    if stripes and striped:
        groups, pieces = stripes // stripes_of_a_rank(stripes, ranks), striped.pieces(first_pass)
        # Plain local files are dealt in blocks too, and to the reader each is one loose block.
        numbers = pieces.blocks if dealt is blocks else runs.find(pieces.firsts)
        owners = pieces.stripes % groups
        rows = _joined(pieces.lengths, numbers, owners, lengths)
    turns = ranks // groups
    # The chance that a rank has a row in each piece, and so fetches its block.
    at_random = turns > 1 and (shuffle or stripes)
    chances = 1 - (1 - 1 / turns) ** rows if at_random else np.minimum(1, rows / turns)
    loose = np.flatnonzero(blocks.nbytes[numbers] == 0)
    chances[loose] = rows[loose] / lengths[numbers[loose]].clip(1) / turns
    fetched = np.bincount(owners, chances * data.stored[numbers], groups)
    return Costs(fetched.astype(np.float64), mixed, held, order_bytes)


def _joined(rows: Ids, blocks: Ids, owners: Ids, lengths: Ids) -> Ids:
    """Move all of an owner's rows in a block to one piece, because a block is fetched once."""
    cut = np.flatnonzero(rows < lengths[blocks])
    pairs = blocks[cut] * (owners.max() + 1) + owners[cut]
    _, firsts, alike = np.unique(pairs, return_index=True, return_inverse=True)
    joined = rows.copy()
    joined[cut] = 0
    np.add.at(joined, cut[firsts[alike]], rows[cut])
    return joined


def _tables(order: Order, this_pass: PassInfo, blocks: Blocks, *, passes: int) -> int:
    """Return the memory of an order's tables when it holds `passes` passes, without `blocks`."""
    before = _memory((order, blocks))
    order.ids(np.zeros(1, np.int64), this_pass)
    return before - _memory(blocks) + passes * (_memory((order, blocks)) - before)


def _memory(root: object) -> int:
    """Return the bytes of an object of Ladle's, with the arrays and plain values that it keeps."""
    seen, waiting, total = set[int](), [root], 0
    while waiting:
        value = waiting.pop()
        is_ours = type(value).__module__.startswith("ladle.")
        if id(value) not in seen and (is_ours or isinstance(value, _PLAIN)):
            seen.add(id(value))
            total += sys.getsizeof(value)
            waiting += [value.base] if isinstance(value, np.ndarray) else gc.get_referents(value)
    return total
