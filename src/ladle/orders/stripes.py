"""An order that gives each rank blocks of its own, so that no rank reads another's."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from ladle._checks import flag, whole
from ladle._errors import StateError
from ladle._keys import ORDER, Ids, derive, derive_many
from ladle.orders.basic import Shuffle
from ladle.orders.blocks import Blocks, Numbering, Stretches
from ladle.orders.permutation import permute, shuffled
from ladle.orders.protocol import Order, PassInfo
from ladle.orders.spec import BuiltinOrder, OrderSpec, Striping

MOST_STRIPES = 2**20
# A stripe mixes at least this many blocks at a time, if it has them. It decides ids.
FEWEST_BLOCKS = 4
# Tags that derive separate keys from a pass's key. They decide ids, so never change them.
_BLOCKS, _WINDOW, _LOOSE, _PIECES = 1, 2, 3, 4


class Stripes(BuiltinOrder):
    """Shuffles files so that each rank fetches and decodes only its own share of them.

    ```python
    loader = ladle.Loader(ladle.Parquet("s3://corpus/"), 32, order=ladle.Stripes(64))
    ```

    It shuffles the source's blocks, and cuts the result into `count` *stripes* of equal length. It
    then shuffles the samples of each stripe, a few blocks at a time. Position `p` of a pass reads
    stripe `p % count`, so the ids depend on `count` and never on the number of ranks. If the number
    of ranks divides `count`, each block is read about once a pass. Any other number reads more.

    - `count`: the number of stripes. The default is the number of ranks when the run first starts.
      A resumed run takes the count from its state.
    - `shuffle`: with `False`, each stripe is read in stored order, as for evaluation.
    - `reshuffle`: `True` gives each stripe new blocks every pass, and `False` repeats the first
      pass. With `"within"`, each stripe keeps its blocks and reshuffles their samples, which suits
      a `local_cache`.
    """

    def __init__(
        self,
        count: int | None = None,
        *,
        shuffle: bool = True,
        reshuffle: bool | Literal["within"] = True,
    ) -> None:
        if isinstance(reshuffle, str) and reshuffle != "within":
            raise ValueError(f"reshuffle is {reshuffle!r}. Use True, False or 'within'.")
        within = isinstance(reshuffle, str)
        super().__init__(within or flag("reshuffle", reshuffle))
        self._striping = Striping(
            None if count is None else whole("count", count, most=MOST_STRIPES),
            flag("shuffle", shuffle),
            deals_anew=self._reshuffle and not within,
            mixes_anew=self._reshuffle,
        )

    def _describe(self) -> OrderSpec:
        return OrderSpec(striping=self._striping)

    def __repr__(self) -> str:
        return _spelled(self._striping)


def _spelled(striping: Striping) -> str:
    count, shuffle, deals_anew, mixes_anew = striping
    options = [str(count)] * (count is not None) + ["shuffle=False"] * (not shuffle)
    options += [f"reshuffle={'within' if mixes_anew else False!r}"] * (not deals_anew)
    return f"Stripes({', '.join(options)})"


class StripedSources:
    """The stripes of a loader's one source, or of each source of its mix.

    Attributes:
        count: the number of stripes, or None until the number of ranks is known.
        orders: the order of each source.
    """

    def __init__(
        self,
        striping: Striping,
        sources: Sequence[tuple[int, Blocks | None, Ids | None]],
        count: int | None,
        *,
        in_mix: bool,
    ) -> None:
        """`sources` has each source's length, its blocks, and its `stored_order` if it has one."""
        self._striping, self._sources, self.count, self._in_mix = striping, sources, count, in_mix
        self.orders: list[Order] = [
            # A source without blocks needs no stripes: each rank reads only its own samples.
            Shuffle()
            if blocks is None and striping.shuffle and striping.deals_anew
            else StripedOrder(
                striping._replace(stripes=count),
                samples,
                blocks,
                runs_on=in_mix,
                stored_order=stored,
            )
            for samples, blocks, stored in sources
        ]

    def with_count(self, count: int | None) -> "StripedSources":
        return StripedSources(self._striping, self._sources, count, in_mix=self._in_mix)

    def loaded(self, saved: Any) -> "StripedSources":
        """Return the stripes of a state whose count is `saved`."""
        asked = self._striping.stripes
        count = asked if saved is None else whole("the count of stripes", saved)
        if asked not in (None, count):
            raise StateError(
                f"The state was saved with {count} stripes, and this loader has {asked}. The count "
                f"decides the ids, so use Stripes({count}) or Stripes(). It need not equal the "
                "number of ranks."
            )
        return self if count == self.count else self.with_count(count)

    def windows(self, seed: int) -> list[int]:
        """Return, for each source, the bytes of blocks that one stripe mixes at a time."""
        return [
            order.window(seed) if isinstance(order, StripedOrder) else 0 for order in self.orders
        ]

    @property
    def arguments(self) -> tuple[bool, ...]:
        """Those of the order's arguments that decide the ids, other than the count."""
        return self._striping[1:] if self._striping.shuffle else ()

    @cached_property
    def fingerprint(self) -> int:
        """A checksum of everything that decides the ids, other than the count and the seed."""
        if not self._striping.shuffle:
            return 0
        numbers: list[Any] = [self.arguments]
        for _, blocks, _ in self._sources:
            if blocks is not None:
                numbers += block_facts(blocks)
        return zlib.crc32(np.concatenate(numbers).astype("<i8").tobytes())

    def __repr__(self) -> str:
        return _spelled(self._striping._replace(stripes=self.count))


def block_facts(blocks: Blocks) -> list[Any]:
    """Return the facts about some blocks that decide their shuffle, as sequences of numbers."""
    lengths = np.diff(blocks.starts)
    return [[blocks.window], lengths[lengths > 0], blocks.nbytes[lengths > 0]]


class Pieces(NamedTuple):
    """The stripes of one pass end to end, as runs of ids. Each is a block, or a part of one.

    Ids from the source's length on stand for loose samples, which lie in no block.
    """

    firsts: Ids
    lengths: Ids
    blocks: Ids  # the number of each one's block, or -1
    stripes: Ids  # the remainder of the positions that read it, when divided by the count


class _Arrangement(NamedTuple):
    """The layout of a pass. A *place* is an index into its unshuffled stripes, laid end to end."""

    starts: Ids  # the first place of each stripe
    numbering: Numbering  # from places to ids
    windows: Stretches
    most_bytes: int  # of any window


class StripedOrder:
    """Maps positions to ids for one source, as `Stripes` describes.

    Loose samples are spread evenly between the blocks. With `runs_on`, a position's stripe follows
    from its count through all passes, as a mix counts turns, so that a stripe stays on its rank.
    `stored_order` lists the ids in the order of storage, for a source whose ids do not follow it.
    """

    def __init__(
        self,
        striping: Striping,
        samples: int,
        blocks: Blocks | None,
        *,
        runs_on: bool = False,
        stored_order: Ids | None = None,
    ) -> None:
        blocks = blocks or Blocks(np.array([0, samples]), np.zeros(1, np.int64), 1)
        self._striping, self._count = striping, striping.stripes or 1
        self._samples, self._blocks, self._runs_on = samples, blocks, runs_on
        self._stored_order = stored_order
        lengths, loose = np.diff(blocks.starts), blocks.nbytes == 0
        self._held = np.flatnonzero((lengths > 0) & ~loose)
        self._loose = Numbering(blocks.starts[:-1][loose], lengths[loose])
        self._loose_count = int(lengths[loose].sum())
        # The latest two passes, since prefetching enters the next pass before the cursor does.
        self._arranged: dict[tuple[int, int, int], _Arrangement] = {}

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        """Return the ids at `positions` of a pass."""
        stored = self._stored_at(positions, this_pass)
        return stored if self._stored_order is None else self._stored_order.take(stored)

    def _stored_at(self, positions: Ids, this_pass: PassInfo) -> Ids:
        deal_key, mix_key, _ = keys = self._keys(this_pass)
        rows, stripes = np.divmod(positions, self._count)
        arranged = self._arrangement(keys)
        places: Ids = arranged.starts[stripes] + rows
        if not self._striping.shuffle:
            return places
        windows = arranged.windows
        for window, rows, own in windows.divide(places):
            start, stop = windows.starts.item(window), windows.ends.item(window)
            places[rows] = permute(own, stop - start, derive(mix_key, _WINDOW, window)) + start
        ids = arranged.numbering.at(places)
        if self._loose_count:
            loose = ids >= self._samples
            mixed = permute(ids[loose] - self._samples, self._loose_count, derive(deal_key, _LOOSE))
            ids[loose] = self._loose.at(mixed)
        return ids

    def window(self, seed: int) -> int:
        """Return the most bytes of blocks that a stripe mixes at a time, in the first pass."""
        return self._arrangement(self._keys(PassInfo(self._samples, seed, 0))).most_bytes

    def pieces(self, this_pass: PassInfo) -> Pieces:
        return self._pieces(*self._keys(this_pass))

    def _keys(self, this_pass: PassInfo) -> tuple[int, int, int]:
        """Return the key that deals blocks, the key that shuffles samples, and a stripe offset."""
        first, striping = derive(this_pass.seed, ORDER, 0), self._striping
        return (
            this_pass.key if striping.shuffle and striping.deals_anew else first,
            this_pass.key if striping.shuffle and striping.mixes_anew else first,
            this_pass.index * self._samples % self._count if self._runs_on else 0,
        )

    def _arrangement(self, keys: tuple[int, int, int]) -> _Arrangement:
        arranged = self._arranged
        if keys not in arranged:
            arranged = self._arranged = dict([*arranged.items()][-1:]) | {keys: self._arrange(keys)}
        return arranged[keys]

    def _arrange(self, keys: tuple[int, int, int]) -> _Arrangement:
        firsts, lengths, blocks, stripes = self._pieces(*keys)
        nbytes = np.where(blocks < 0, 0, self._blocks.nbytes[blocks])
        heads = np.flatnonzero(np.diff(stripes, prepend=-1))  # the first piece of each stripe
        starts = np.zeros(self._count, np.int64)
        starts[stripes[heads]] = (np.cumsum(lengths) - lengths)[heads]
        # Each stripe has equal windows, so that its last is not a poorly mixed remnant.
        totals, share = np.add.reduceat(nbytes, heads), max(1, self._blocks.window // self._count)
        most = np.add.reduceat(blocks >= 0, heads, dtype=np.int64) // FEWEST_BLOCKS
        counts = np.minimum(-(-totals // share), most).clip(1)
        # The number of each piece's window is worked out in place: there may be millions.
        del blocks, stripes
        pieces, numbers = np.diff(heads, append=len(lengths)), np.cumsum(nbytes) - nbytes
        numbers -= numbers[heads].repeat(pieces)
        numbers //= (-(-totals // counts)).clip(1).repeat(pieces)
        np.minimum(numbers, (counts - 1).repeat(pieces), out=numbers)
        numbers += (np.cumsum(counts) - counts).repeat(pieces)
        cuts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
        windows = Stretches(np.add.reduceat(lengths, cuts))
        most_bytes = int(np.add.reduceat(nbytes, cuts).max())
        del nbytes, numbers
        return _Arrangement(starts, Numbering(firsts, lengths), windows, most_bytes)

    def _pieces(self, deal_key: int, mix_key: int, turned: int) -> Pieces:
        firsts, lengths, blocks = self._dealt(deal_key)
        slots = _side_by_side(self._count) if self._striping.shuffle else np.arange(self._count)
        slots = (slots - turned) % self._count
        each, longer = divmod(self._samples, self._count)
        runs, stripes = Stretches(lengths), Stretches(each + (slots < longer))
        # A stable sort merges these rising runs at once. `union1d` would hash every block's end.
        cuts = np.sort(np.concatenate([[0], runs.ends, stripes.ends]), kind="stable")
        cuts = cuts[np.append(True, cuts[1:] != cuts[:-1])]
        run, slot = runs.find(cuts[:-1]), stripes.find(cuts[:-1])
        firsts, own = firsts[run] + cuts[:-1] - runs.starts[run], np.diff(cuts)
        turn: Any = np.s_[:]
        if self._striping.shuffle and self._striping.deals_anew:
            # A block that two stripes share comes first in both, so one reading can serve them.
            turn = np.argsort(2 * slot + (own == lengths[run]), kind="stable")
        elif self._striping.shuffle:
            turn = np.lexsort((derive_many(derive(mix_key, _PIECES), np.arange(len(run))), slot))
        del runs, cuts, lengths  # Each takes memory for every block.
        return Pieces(firsts[turn], own[turn], blocks[run[turn]], slots[slot])

    def _dealt(self, key: int) -> tuple[Ids, Ids, Ids]:
        """Return the runs of ids that are cut into stripes: their firsts, lengths and blocks."""
        starts, nbytes, _ = self._blocks
        if not self._striping.shuffle:
            return starts[:-1], np.diff(starts), np.where(nbytes > 0, np.arange(len(nbytes)), -1)
        blocks = self._held[shuffled(len(self._held), derive(key, _BLOCKS))]
        firsts, lengths = starts[blocks], np.diff(starts)[blocks]
        if not self._loose_count:
            return firsts, lengths, blocks
        gaps = np.arange(len(blocks) + 1)  # before, between and after the blocks
        each, longer = divmod(self._loose_count, len(gaps))
        loose = Stretches(each + (gaps < longer))
        return (
            np.insert(firsts, gaps, self._samples + loose.starts),
            np.insert(lengths, gaps, loose.ends - loose.starts),
            np.insert(blocks, gaps, -1),
        )


def _side_by_side(count: int) -> Ids:
    """Return the stripes, sorted by their numbers with the bits reversed.

    The stripes of one rank then lie side by side, if the number of ranks is a power of two. So the
    blocks that are cut between them stay on that rank.
    """
    stripes = np.arange(count)
    return np.lexsort([stripes >> bit & 1 for bit in reversed(range(count.bit_length()))])
