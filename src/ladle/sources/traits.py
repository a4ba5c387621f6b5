"""Describes a reader's fast paths to the engines, and combines them for wrappers."""

from collections.abc import Sequence
from typing import NamedTuple

from ladle.orders.blocks import Blocks

# Reading, copying and pickling a reader all recurse through its parts.
_MOST_LEVELS, _MOST_PIECES = 100, 10_000_000


class Traits(NamedTuple):
    """Tells an engine how a reader is best read. None of this changes a sample.

    Attributes:
        layout: a hashable description of a gathered batch, or None if `gatherer` does not work.
            Equal layouts give batches that can be joined.
        bulk: whether `read_many` is quicker than one `read` after another.
        threads: how many threads `workers=None` starts, provided that no user code would run.
        blocks: set where samples can only be decoded a block at a time. They decide shuffled ids.
        in_memory: whether reading a sample twice costs less than finding out that it was read.
        lookahead: how many rows ahead `expect` wants hints. With 0 it is not called.
        levels: how deeply readers are nested within this one.
        pieces: how many innermost readers it has.
    """

    layout: object = None
    bulk: bool = False
    threads: int = 0
    blocks: Blocks | None = None
    in_memory: bool = False
    lookahead: int = 0
    levels: int = 0
    pieces: int = 1

    @classmethod
    def side_by_side(cls, columns: Sequence["Traits"], structure: tuple[object, ...]) -> "Traits":
        """Return the traits of a tuple or dict of columns. `structure` describes the container."""
        layouts = tuple(column.layout for column in columns)
        gathers = all(layout is not None for layout in layouts)
        blocks = None
        if any(column.blocks for column in columns):
            from ladle.sources import block_layout

            blocks = block_layout.side_by_side([column.blocks for column in columns])
        return cls.around(columns, (*structure, layouts) if gathers else None, blocks)

    @classmethod
    def end_to_end(cls, parts: Sequence["Traits"], lengths: Sequence[int]) -> "Traits":
        """Return the traits of concatenated readers."""
        layouts = {part.layout for part in parts}
        pairs = [(length, part.blocks) for length, part in zip(lengths, parts, strict=True)]
        layout = layouts.pop() if len(layouts) == 1 else None
        from ladle.sources import block_layout

        return cls.around(parts, layout, block_layout.end_to_end(pairs))

    @classmethod
    def around(cls, parts: Sequence["Traits"], layout: object, blocks: Blocks | None) -> "Traits":
        """Return the traits of any wrapper, or raise if it is nested past the limits."""
        levels = 1 + max((part.levels for part in parts), default=0)
        pieces = sum(part.pieces for part in parts)
        if levels > _MOST_LEVELS:
            raise ValueError(
                f"Sources are nested more than {_MOST_LEVELS} levels deep, which is the limit. "
                "Collect them in a list, and join them once: Concat([first, second, third])."
            )
        if pieces > _MOST_PIECES:
            raise ValueError(
                f"{pieces:,} sources are joined, and the limit is {_MOST_PIECES:,}. Put the "
                "samples in fewer sources, or repeat them with epoch_length=Passes(n)."
            )
        # No threads by default if any part might run a user's code.
        ours = all(part.threads or part.layout is not None for part in parts)
        return cls(
            layout=layout,
            bulk=any(part.bulk for part in parts),
            threads=max((part.threads for part in parts), default=0) if ours else 0,
            blocks=blocks,
            in_memory=bool(parts) and all(part.in_memory for part in parts),
            lookahead=max((part.lookahead for part in parts), default=0),
            levels=levels,
            pieces=pieces,
        )
