"""Defines the public `Draws` option, and checks it against a loader's sources."""

import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ladle._assignments import Settings
from ladle._checks import flag, whole
from ladle._keys import DRAWS, derive
from ladle.fetch.draws import labels
from ladle.fetch.draws.origins import MOST_LISTED, Origins, origins
from ladle.fetch.samples.spec import PipelineSpec
from ladle.orders import per_sample
from ladle.orders.drawing import NO_ORIGIN, Drawing, Places
from ladle.orders.spec import snapshots_of
from ladle.sources.adapt import as_whole_reader
from ladle.sources.reader import Reader


class Draws(Settings):
    """Adds `k` random samples to each row of a batch. Pass it to a loader as `draws=`.

    The samples are in `batch.draws`, with shape `(rows, k, ...)`, and their ids are in
    `batch.draw_ids`. Plain iteration over the loader yields `(data, draws)`.

    - `k`: how many samples to draw for each row.
    - `source`: the source to draw from. The default is the loader's own.
    - `within`: with `"echo"`, draw among the samples that the loader's echo buffer holds. Another
      sample is read only if none of those fits the row.
    - `exclude_self`: whether a row's own sample is ruled out. This also works when the loader's
      source and `source` were made from one source by `split` or `subset`.
    - `replace`: with `False`, the draws of one row are all different.
    - `shared`: with `True`, draw one pool of shape `(k, ...)` for the whole step.
    - `same`: labels, to draw only from the row's class. Give one label for each sample, a column's
      name, or `"labels"` for the source's own. With another `source`, give a name that both sources
      have, the labels of a source that holds both, or `(labels of the rows, labels of source)`.
    - `other`: labels as for `same`, to draw only from the other classes.
    - `hard`: a `Ledger` of the source, to favour samples with a high loss, as `Hardest` does.
    - `callbacks`: whether the draws go through the loader's `prepare`, `augment`, `collate` and
      `batch_transform`, as the rows do.
    """

    def __init__(
        self,
        k: int,
        source: Any = None,
        *,
        within: Literal["echo"] | None = None,
        exclude_self: bool = False,
        replace: bool = True,
        shared: bool = False,
        same: Any = None,
        other: Any = None,
        hard: Any = None,
        callbacks: bool = True,
    ) -> None:
        if not (within is None or (isinstance(within, str) and within == "echo")):
            raise ValueError(
                f"within is {within!r}. Use 'echo' to draw from the echo buffer, or None to draw "
                "from the whole source."
            )
        self._rule = rule = DrawRule(
            k=whole("The k of Draws", k, most=100_000_000),
            given=source,
            source=None if source is None else as_whole_reader(source),
            in_echo=within is not None,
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
        within = ", within='echo'" if self._rule.in_echo else ""
        return f"Draws({self._rule.k}{within})"


class DrawRule(NamedTuple):
    """The validated arguments of a `Draws`, before they are fitted to a loader."""

    k: int
    given: Any  # the source as the user gave it
    source: Reader | None
    in_echo: bool
    exclude_self: bool
    replace: bool
    shared: bool
    callbacks: bool
    ledger: Any
    same: bool  # whether `labels` keep a draw within the row's class, or out of it
    labels: Any

    def drawing(self, rows: Reader | None, source: Reader) -> Drawing:
        """Fit the rule to its sources. `rows` is the loader's own, or None for a stream."""
        name, found, classes = "same" if self.same else "other", None, None
        if self.exclude_self and (found := None if rows is None else origins(rows, source)) is None:
            raise ValueError(
                "The rows are not in the source of these Draws, and no split or subset relates "
                "the two. Drop exclude_self, or make both from one source."
            )
        if self.ledger is not None:
            per_sample.check_count("The ledger of Draws", len(self.ledger), len(source))
        if self.labels is not None:
            if rows is None:
                raise ValueError(f"A stream's items have no labels by id. Leave out {name}.")
            classes = labels.classes(name, self.labels, rows, source)
        of_rows, of_samples = found or (None, None)
        codes = None if classes is None else classes.of_samples
        places = Places(len(source), codes, of_samples, finds_origins=self.exclude_self)
        if (at_odds := places.copies_at_odds()).size:
            raise ValueError(
                f"Sample {at_odds[0]} of the source of these Draws repeats one that has another "
                f"label in {name}. Give all the copies of a sample one label."
            )
        drawing = Drawing(self.k, places, self.replace, of_rows, classes, self.same, self.ledger)
        self._check_choices(drawing, found, 1 if rows is None else len(rows))
        return drawing

    def _check_choices(self, drawing: Drawing, found: Origins | None, rows: int) -> None:
        """Refuse a rule that leaves some row too few samples to choose from."""
        needed, classes, whose = 1 if self.replace else self.k, drawing.classes, "A row"
        fewest = drawing.places.count - (0 if found is None else _most_copies(found))
        # Without classes, look at the rows only if the worst case is too bad, as they may be many.
        if classes is not None or (fewest < needed and found is not None and rows <= MOST_LISTED):
            choices = drawing.choices(np.arange(rows))
            fewest = int(choices.min())
            if classes is not None:
                whose = f"A row of class {classes.labels[classes.of_rows[choices.argmin()]]}"
        if fewest < needed:
            remedy = "Allow repeats with replace=True" if fewest else "Widen the choice"
            raise ValueError(
                f"{whose} has {fewest} samples to choose from, too few for Draws({self.k}). "
                f"{remedy}, or leave such rows out of the source."
            )

    def check_echo(self, spec: PipelineSpec, *, own: bool) -> None:
        """Raise if `within="echo"` cannot work. `own` says that the source is the loader's own."""
        if not spec.echoes:
            raise ValueError(
                "Draws(within='echo') draws from the echo buffer, and this loader has none. Give "
                "it echo=Echo(factor), or leave out within."
            )
        if spec.streams:
            raise ValueError(
                "Draws(within='echo') must be able to read a partner that the buffer lacks, and a "
                "stream has no ids to read by. Give Draws a source of its own, without within."
            )
        if not own:
            raise ValueError(
                "The echo buffer holds only the loader's own samples, and these Draws are from "
                "another source. Leave out source, or within."
            )
        if spec.prepare is not None and not self.callbacks:
            raise ValueError(
                "The echo buffer holds what prepare returned, so Draws(within='echo') cannot leave "
                "that callback out. Leave out callbacks=False, or within."
            )


def _most_copies(found: Origins) -> int:
    if (own := found.of_samples) is None:
        return 1
    return int(np.unique(own[own != NO_ORIGIN], return_counts=True)[1].max(initial=0))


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
        in_echo: whether it was given `within="echo"`.
    """

    name: str | None
    key: int
    source_index: int
    shared: bool
    drawing: Drawing
    in_echo: bool = False

    def uses_buffer_of(self, spec: PipelineSpec) -> bool:
        """Tell whether it draws from the echo buffer. A profile's clones have none."""
        return self.in_echo and spec.echoes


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
    draw_specs: dict[tuple[int, bool, bool], PipelineSpec] = {}
    fitted = []
    for name, one in named.items():
        rule = rule_of(one)
        own = rule.source is None or rule.given is given
        if rule.in_echo:
            rule.check_echo(spec, own=own)
        source = rows if own else rule.source
        if source is None:
            raise ValueError("A stream has no ids to draw. Give Draws a source of its own.")
        drawn_from = id(given if own else rule.given), rule.callbacks, rule.in_echo
        own_spec = spec.for_draws(source, callbacks=rule.callbacks)
        # Set `echoes`, so that freshly read partners come in the same form as those in the buffer.
        draw_specs.setdefault(drawn_from, own_spec._replace(echoes=own_spec.echoes or rule.in_echo))
        # The key depends on the name, so that adding another draw does not change this one's ids.
        key = derive(spec.seed, DRAWS, zlib.crc32((name or "").encode()))
        drawing, source_index = rule.drawing(rows, source), list(draw_specs).index(drawn_from) + 1
        fitted.append(Draw(name, key, source_index, rule.shared, drawing, rule.in_echo))
    return spec._replace(draw_specs=tuple(draw_specs.values())), fitted
