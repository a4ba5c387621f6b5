"""Chooses how a worker collates: by default, by the forms of a table's columns, or by callback."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ladle.fetch.copying import private_copy
from ladle.fetch.samples.collate import OwnCollate, collate
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.fetch.samples.spec import PipelineSpec


class Collation:
    """Collates for one pipeline, in two steps: `begin`, and then `callback` if there is one.

    Attributes:
        spec: the spec that the worker's tasks follow. If it has a `collate`, the tasks return
            whole samples instead of columns.
        callback: makes a batch from the result of `begin`, or from gathered columns.
    """

    def __init__(self, spec: PipelineSpec) -> None:
        self._given = self.spec = spec
        self.callback: Callable[[Any], Any] | None = (
            spec.collate if spec.rows_first else spec.in_turn(spec.collate)
        )
        self._pads_columns = spec.pads_columns
        if spec.collates_by_form:
            self.spec = spec._replace(collate=_WholeSamples())
        elif (pad := spec.pad) is not None:
            if self._pads_columns:
                self.spec, self.callback = spec._replace(collate=None), pad.of_columns
            else:
                self.callback = lambda samples: pad.of_rows(spec.forms, samples)

    def to_gather(self, source: Reader) -> Reader:
        """Return the source from which to gather columns for the callback."""
        return source.keeping_offsets() if self._pads_columns else source

    def begin(self, samples: list[Any], ids: Sequence[int]) -> Any:
        """Return the batch of some samples, or what the callback is to make it from."""
        if self.callback is not None:
            return samples if self._given.rows_first else list(map(private_copy, samples))
        if (forms := self._given.forms) is None:
            return collate(samples, ids)
        from ladle.fetch.samples.collate_by_form import collate_by_form  # Only tables need it.

        return collate_by_form(forms, samples, ids)


class _WholeSamples(OwnCollate):
    """A placeholder `collate` that keeps samples whole until `Collation.begin` collates them."""

    def __call__(self, samples: list[Any]) -> list[Any]:
        return samples
