"""Defines the public `Draws` option, and checks it against a loader's sources."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ladle._assignments import Settings
from ladle._checks import flag, whole
from ladle._keys import DRAWS, derive
from ladle.fetch.samples.spec import PipelineSpec
from ladle.orders import per_sample
from ladle.orders.drawing import Classes, Drawing
from ladle.orders.spec import snapshots_of
from ladle.sources.adapt import as_whole_reader
from ladle.sources.reader import Reader


class Draws(Settings):
    """Draw `k` random samples for each row. They are `batch.draws`, of shape `(rows, k, ...)`.

    Args:
        k: how many for each row.
        source: what to draw from. By default, the loader's own source.
        exclude_self: never draw the row itself.
        replace: with False, a row's draws are all different.
        shared: draw one pool of shape `(k, ...)` for the whole step.
        same: a label for each sample, to draw only from the row's class. With another `source`,
            a pair: the labels of the rows, and those of that source.
        other: likewise, to draw only from the other classes.
        hard: a `Ledger` of the source, to draw in proportion to loss, as `Hardest` does.
        callbacks: whether draws go through the loader's callbacks, as rows do.
    """

    def __init__(
        self,
        k: int,
        source: Any = None,
        *,
        exclude_self: bool = False,
        replace: bool = True,
        shared: bool = False,
        same: Any = None,
        other: Any = None,
        hard: Any = None,
        callbacks: bool = True,
    ) -> None:
        self._rule = rule = DrawRule(
            k=whole("The k of Draws", k, most=100_000_000),
            given=source,
            source=None if source is None else as_whole_reader(source),
            exclude_self=flag("exclude_self", exclude_self),
            replace=flag("replace", replace),
            shared=flag("shared", shared),
            callbacks=flag("callbacks", callbacks),
            ledger=None if hard is None else snapshots_of("hard", hard),
            same=same is not None,
            labels=other if same is None else same,
        )
        if same is not None and other is not None:
            raise ValueError(
                "Draws was given both same and other. For triplets, name two: "
                "draws={'positive': Draws(1, same=labels), 'negative': Draws(1, other=labels)}."
            )
        if shared and (exclude_self or rule.labels is not None):
            raise ValueError(
                "A shared pool is the same for all rows, so it cannot follow exclude_self, same "
                "or other. Compare batch.draw_ids with batch.ids, and mask the loss."
            )
        if hard is not None and not replace:
            raise ValueError("Draws by loss are independent of each other. Leave out replace.")

    def __repr__(self) -> str:
        return f"Draws({self._rule.k})"


class DrawRule(NamedTuple):
    """The validated arguments of a `Draws`, before they are fitted to a loader."""

    k: int
    given: Any  # the source as the user gave it
    source: Reader | None
    exclude_self: bool
    replace: bool
    shared: bool
    callbacks: bool
    ledger: Any
    same: bool  # whether `labels` keep a draw within the row's class, or out of it
    labels: Any

    def drawing(self, rows: Reader | None, source: Reader) -> Drawing:
        """Fit the rule to its sources. `rows` is the loader's own, or None for a stream."""
        if self.exclude_self and source is not rows:
            raise ValueError("The rows are not in the source of these Draws. Drop exclude_self.")
        if self.ledger is not None:
            per_sample.check_count("The ledger of Draws", len(self.ledger), len(source))
        classes = None if self.labels is None else self._classes(rows, source)
        places = range(len(source)) if self.exclude_self else None
        drawing = Drawing(
            self.k,
            len(source),
            self.replace,
            places if places is None or classes is None else np.argsort(classes.members),
            classes,
            self.same,
            self.ledger,
        )
        choices = np.ravel(drawing.choices(np.arange(len(classes.of_rows) if classes else 1)))
        if choices.min() < (1 if self.replace else self.k):
            whose = "A row"
            if classes is not None:
                whose = f"A row of class {classes.labels[classes.of_rows[choices.argmin()]]}"
            remedy = "Allow repeats with replace=True" if choices.min() else "Widen the choice"
            raise ValueError(
                f"{whose} has {choices.min()} samples to choose from, too few for Draws({self.k}). "
                f"{remedy}, or leave such rows out of the source."
            )
        return drawing

    def _classes(self, rows: Reader | None, source: Reader) -> Classes:
        name, labels = "same" if self.same else "other", self.labels
        if rows is None:
            raise ValueError(f"A stream's items have no labels by id. Leave out {name}.")
        if isinstance(labels, tuple) and len(labels) == 2 and np.ndim(labels[0]):
            of_rows, of_samples = (per_sample.column(name, one) for one in labels)
        elif source is rows:
            of_rows = of_samples = per_sample.column(name, labels)
        else:
            raise TypeError(
                f"These Draws are from another source. Give {name}=(labels of the rows, labels "
                "of that source)."
            )
        per_sample.check_count(name, len(of_rows), len(rows))
        per_sample.check_count(name, len(of_samples), len(source))
        return Classes(name, of_rows, of_samples)


def rule_of(draws: Draws) -> DrawRule:
    return draws._rule  # noqa: SLF001


class Draw(NamedTuple):
    """One of a loader's `Draws`, fitted to its source. `DrawScheduler` reads it.

    Attributes:
        name: its key in the `draws` dict, or None for a single `Draws`.
        key: the root of its random keys.
        source_index: its source's index in `PipelineSpec.draw_specs`, plus 1. The loader's is 0.
        shared: whether all the rows of a step share one set of draws.
        drawing: the rule that chooses the ids.
    """

    name: str | None
    key: int
    source_index: int
    shared: bool
    drawing: Drawing


def with_draws(spec: PipelineSpec, given: Any, draws: Any) -> tuple[PipelineSpec, list[Draw]]:
    """Return the spec with `draw_specs` for the sources that are drawn from, and the draws.

    `given` is the loader's source as the user gave it.
    """
    named: Mapping[Any, Any] = draws if isinstance(draws, Mapping) else {None: draws}
    if not named or not all(
        isinstance(one, Draws) and (one is draws or isinstance(name, str))
        for name, one in named.items()
    ):
        raise TypeError(f"draws is {draws!r}. Pass ladle.Draws(k), or a dict of them by name.")
    rows = None if spec.streams else spec.source
    draw_specs: dict[tuple[int, bool], PipelineSpec] = {}
    fitted = []
    for name, one in named.items():
        rule = rule_of(one)
        own = rule.source is None or rule.given is given
        source = rows if own else rule.source
        if source is None:
            raise ValueError("A stream has no ids to draw. Give Draws a source of its own.")
        drawn_from = id(given if own else rule.given), rule.callbacks
        draw_specs.setdefault(drawn_from, spec.for_draws(source, callbacks=rule.callbacks))
        # The key depends on the name, so that adding another draw does not change this one's ids.
        key = derive(spec.seed, DRAWS, zlib.crc32((name or "").encode()))
        drawing = rule.drawing(rows, source)
        fitted.append(Draw(name, key, list(draw_specs).index(drawn_from) + 1, rule.shared, drawing))
    return spec._replace(draw_specs=tuple(draw_specs.values())), fitted
