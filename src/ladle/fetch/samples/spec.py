"""Defines `PipelineSpec`, which holds all that a worker needs to know about a loader."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np

from ladle.fetch.samples.collate import OwnCollate
from ladle.sources.reader import Gather, Reader
from ladle.sources.schema.forms import Forms, is_natural, loosened

if TYPE_CHECKING:
    from ladle.fetch.samples.pad import Padding
    from ladle.sources.block_store import BlockStore

F = TypeVar("F", bound=Callable[..., Any] | None)


class PipelineSpec(NamedTuple):
    """A loader's source, callbacks and error policy, as one immutable value.

    Each worker opens it as a `Pipeline`, and processes and actors receive it pickled. Its
    properties tell the engines and the tasks which way of reading applies.
    """

    source: Reader  # empty for a stream, whose items come with each task
    seed: int
    prepare: Callable[[Any], Any] | None
    augment: Callable[[Any, np.random.Generator], Any] | None
    collate: Callable[[list[Any]], Any] | None
    batch_transform: Callable[[Any, np.random.Generator], Any] | None
    echoes: bool = False
    streams: bool = False
    cache: tuple[int, int] | None = None  # the descriptor of its file, and its budget
    # The user's `on_error`, except that "skip" becomes "mask" where the batch's shape is fixed.
    on_error: str = "raise"
    max_errors: int = 0
    retries: int = 0
    # For `Processes(threads=...)`: the read threads in each process, and the number of processes.
    read_threads: tuple[int, int] | None = None
    # How to read each source that is drawn from. Tasks number them from 1.
    draw_specs: tuple[PipelineSpec, ...] = ()
    # On threads that the user has not asked for, the lock under which their own code runs.
    lock: Any = None

    def for_draws(self, source: Reader, *, callbacks: bool) -> PipelineSpec:
        """Return the spec for draws. As under echo, a load may be augmented several times."""
        if not callbacks:
            return PipelineSpec(source, self.seed, None, None, None, None, retries=self.retries)
        stages = self.prepare, self.augment, self.collate, self.batch_transform
        echoes = self.augment is not None
        return PipelineSpec(source, self.seed, *stages, echoes=echoes, retries=self.retries)

    @property
    def rows_first(self) -> bool:
        """Whether collation is Ladle's own, which puts rows first and changes no sample."""
        return self.collate is None or isinstance(self.collate, OwnCollate)

    @property
    def forms(self) -> Forms:
        """The forms that tables within the source give to Ladle's own collation."""
        if not self.rows_first:
            return None
        forms = self.source.forms()
        return forms if self.prepare is None and self.augment is None else loosened(forms)

    @property
    def collates_by_form(self) -> bool:
        """Whether samples must stay whole until their batch is made, to be collated by form."""
        return self.collate is None and not self.reads_by_column and not is_natural(self.forms)

    @property
    def pad(self) -> Padding | None:
        """How the `collate` pads, if it is Ladle's own `Pad` and no subclass of it."""
        if self.collate is None or not self.rows_first:
            return None
        from ladle.fetch.samples.pad import (  # Imported here, to keep `import ladle` quick.
            Pad,
            padding_of,
        )

        return padding_of(self.collate) if type(self.collate) is Pad else None

    @property
    def pads_columns(self) -> bool:
        """Whether the `collate` is a `Pad` that can work on the gathered columns of tables."""
        if self.pad is None or not self._replace(collate=None).reads_by_column:
            return False
        return self.source.pads_by_column() and self.forms is not None

    @property
    def only_gathers(self) -> bool:
        """Whether `gatherer` makes whole batches, since none of a user's code is to run."""
        return self.batch_transform is None and (self.reads_by_column or self.pads_columns)

    def gatherer(self) -> Gather:
        """Return a function from ids to a batch, for a spec that only gathers."""
        if (pad := self.pad) is None:
            return self.source.gatherer()
        gather = self.source.keeping_offsets().gatherer()
        return lambda ids: pad.of_columns(gather(ids))

    def shares_cache_of(self, main: PipelineSpec) -> bool:
        """Tell whether this spec prepares the same samples as `main`, and so can use its cache."""
        return self.reads_as(main) and self.prepare is main.prepare and not self.reads_by_column

    def reads_as(self, other: PipelineSpec) -> bool:
        return self.source is other.source and self._crops_first == other._crops_first

    @property
    def crops(self) -> bool:
        """Whether the `augment` is Ladle's own `RandomCrop`, and no subclass of it."""
        return _is_own(self.augment, "random_crop", "RandomCrop")

    @property
    def normalizes(self) -> bool:
        """Whether the `batch_transform` is Ladle's own `Normalize`, and no subclass of it."""
        return _is_own(self.batch_transform, "normalize", "Normalize")

    @property
    def normalizes_rows(self) -> bool:
        """Whether each crop is normalised as it is written into its batch, and not afterwards."""
        return self.normalizes and self.crops and self.collate is None and not self.collates_by_form

    @property
    def _crops_first(self) -> bool:
        return self.crops and self.prepare is None

    def source_to_read(self) -> Reader:
        """Return the source as workers read it. Images that go straight to a crop stay encoded."""
        return self.source.undecoded() if self._crops_first else self.source

    def in_turn(self, function: F) -> F:
        """Wrap a user's function so that it runs under `lock`, if there is a lock."""
        if self.lock is None or function is None:
            return function

        def locked(*arguments: Any) -> Any:
            with self.lock:
                return function(*arguments)

        return cast(F, locked)

    def block_stores(self) -> list[BlockStore]:
        """Return the stores of the source and of the draws, in the same order in every process."""
        sources = (own.source for own in (self, *self.draw_specs) if own.source.traits.blocks)
        return list(dict.fromkeys(store for source in sources for store in source.block_stores()))

    @property
    def uses_sample_buffer(self) -> bool:
        """Whether samples wait one by one in the sample buffer, instead of by column in chunks."""
        return self.echoes or self.streams

    @property
    def can_use_read_threads(self) -> bool:
        """Whether samples are read one at a time, so that threads could share a task."""
        return not (self.source.traits.bulk or self.reads_by_column or self.streams)

    @property
    def has_callbacks(self) -> bool:
        stages = self.prepare, self.augment, self.collate, self.batch_transform
        return any(stage is not None for stage in stages)

    @property
    def needs_assembly(self) -> bool:
        """Whether anything runs after samples have been put together for a batch."""
        if self.normalizes_rows and not self.uses_sample_buffer:
            return False
        per_use = self.augment if self.echoes else None
        stages = per_use, self.collate, self.batch_transform
        return any(stage is not None for stage in stages) or self.collates_by_form

    @property
    def reads_by_column(self) -> bool:
        """Whether batches can be read by column, since nothing looks at a single sample."""
        return (
            self.source.traits.layout is not None
            and self.prepare is None
            and self.augment is None
            and self.collate is None
            and self.cache is None
            and not self.uses_sample_buffer
        )


def _is_own(callback: Any, module: str, name: str) -> bool:
    # The module is imported at first use, so no object of its class can exist before.
    loaded = (
        sys.modules.get(f"ladle.fetch.pipeline.images.{module}") if callback is not None else None
    )
    return loaded is not None and type(callback) is getattr(loaded, name, None)
