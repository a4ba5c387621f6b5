"""Adapts a loader to a model's own `fit`, `evaluate` and `predict`."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from ladle._checks import instance
from ladle._warnings import warn
from ladle.batch import Batch, slice_batch
from ladle.keras import _own_steps as own_steps
from ladle.keras import _parts as parts
from ladle.keras._backend import NAME
from ladle.keras._building import build, check_model
from ladle.keras._loops import length, set_steps
from ladle.keras._parts import Feeder
from ladle.keras._runner import NO_LANES_WARNING
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.training.batches import (
    among_replicas,
    facts_of,
    host_mask,
    is_even,
    rows_of,
    sent_like,
    with_rows,
)
from ladle.training.callers import keras_call
from ladle.training.micro import Cut
from ladle.training.rewindable import RewindableLoader


def data_and_steps(
    model: Any,
    loader: Loader,
    *,
    feed: Callable[..., Any] | None = None,
    cut: Cut | None = None,
    class_weight: Mapping[int, float] | None = None,
) -> tuple[Any, int | None]:
    """Return `(data, steps)`, to pass to a Keras model's own `fit`, `evaluate` or `predict`.

    ```py
    data, steps = ladle.keras.data_and_steps(model, loader)
    model.fit(data, steps_per_epoch=steps, epochs=10)
    ```

    In training, the loader moves on from epoch to epoch. Each evaluation starts at the loader's
    epoch 0. `steps` is None if the loader has no length.

    - `model`: the `keras.Model` that will take the data.
    - `loader`: the loader to read from.
    - `feed`: `f(data)`, which returns `(x, y)` or `(x, y, sample_weight)` if the batches have
      another form. A loader with draws needs it, and calls `f(data, draws)`.
    - `cut`: `f(data, rows)`, which returns some rows of a batch. It is needed to divide a batch
      among replicas after a `collate` of your own.
    - `class_weight`: a dict from each class to its weight in the loss.
    """
    check_model(model, compiled=False)
    instance("loader", loader, Loader)
    feeder, rewindable = Feeder(feed, None, cut, class_weight), RewindableLoader(loader)
    data = feeder.data(rewindable.example.data, rewindable.example.draws)
    has_targets, steps = parts.unpack(data)[1] is not None, length(loader)
    if model.compiled and has_targets:
        build(model, lambda: data, training=True)
    if own_steps.is_stateful(model) and rows_of(rewindable.example).resets is None:
        warn(NO_LANES_WARNING)
    return _Adapter(model, rewindable, feeder, steps, has_targets=has_targets), steps


def _may_be_uneven(loader: Loader, first: Batch) -> bool:
    view = view_of(loader)
    return (
        view.shard().world_size > 1
        or view.plan.last == "pad"
        or rows_of(first).mask is not None
        or view.spec.on_error in ("skip", "mask")
    )


def _epoch_lengths(loader: Loader, steps: int, *, training: bool) -> Iterator[int]:
    """Yield each epoch's steps: in training from the present epoch on, or else epoch 0's."""
    plan = view_of(loader).next_plan()
    if not plan.timeline.sized or (training and plan.place != plan.start):
        yield from repeat(steps)
    while not training:
        plan = view_of(loader).next_plan()
        plan.set_epoch(0)
        yield plan.steps_in_epoch()
    while True:
        start = plan.place.step
        plan.finish_epoch()
        yield plan.place.step - start


class _Adapter(DataAdapter):  # type: ignore[misc]
    """A loader as Keras's data. Unlike a generator, it is not peeked at, and can restart."""

    def __init__(
        self,
        model: Any,
        rewindable: RewindableLoader,
        feeder: Feeder,
        steps: int | None,
        *,
        has_targets: bool,
    ) -> None:
        self._model, self._rewindable, self._feeder, self._steps = model, rewindable, feeder, steps
        self._strategy = getattr(model, "_distribute_strategy", None)
        self._view, self._dataset = view_of(rewindable.loader), None
        # Decided once, since all batches must have the same fields.
        self._weighted = has_targets and (
            self._strategy is not None or _may_be_uneven(rewindable.loader, rewindable.example)
        )
        self._fixed_rows, self._norms = own_steps.has_fixed_rows(model), own_steps.has_norms(model)
        self._logged = own_steps.LoggedLoss()
        # For each of Keras's iterators, the lengths of its epochs. None if the user has set those.
        self._lengths: weakref.WeakKeyDictionary[Any, Iterator[int] | None]
        self._lengths = weakref.WeakKeyDictionary()

    def on_epoch_begin(self) -> None:
        """Give Keras's epoch the length of the loader's, unless the user chose another length."""
        self._rewindable.thread = threading.get_ident()
        call = keras_call(self._rewindable.thread)
        if call is not None and call.use != "predict":
            own_steps.check_one_worker(self._strategy)
        if call is None or call.use not in ("fit", "evaluate"):
            return
        iterator, training = call.variables["epoch_iterator"], call.use == "fit"
        if iterator not in self._lengths:
            self._view.undo_look()
            self._lengths[iterator] = None
            if self._steps is not None and iterator.steps_per_epoch in (None, self._steps):
                loader = self._rewindable.loader
                self._lengths[iterator] = _epoch_lengths(loader, self._steps, training=training)
            if training and (reason := own_steps.differs_on_replicas(self._model)):
                self._view.warn_once("keras replicas", reason)
        if (lengths := self._lengths[iterator]) is not None:
            iterator.steps_per_epoch = next(lengths)
            if training:
                set_steps(call.variables["callbacks"], iterator.steps_per_epoch)

    def on_epoch_end(self) -> None:
        self._logged.correct()
        self._rewindable.put_back()

    def _factor(self, batch: Batch) -> float:
        """Return the weight that turns Keras's mean over this batch into its part of the step's."""
        if self._view.plan.shard.world_size == 1 and own_steps.only_sums(self._model):
            return 1.0
        return facts_of(batch).row_weight * len(batch)

    def _can_trim(self, batch: Batch) -> bool:
        """Tell whether Keras's step can take a batch without its padding."""
        if self._fixed_rows or self._strategy is not None:
            return not self._fixed_rows
        alone = self._view.plan.shard.world_size == 1 and keras.distribution.distribution() is None
        return alone and rows_of(batch).real > 0

    def _element(self, batch: Batch) -> tuple[Any, ...]:
        data, rows = self._feeder.data(batch.data, batch.draws), rows_of(batch)
        scoring, padded = self._rewindable.use in ("evaluate", "predict"), rows.real < len(batch)
        trims = scoring and padded and self._can_trim(batch)
        if self._weighted:
            # In evaluation, Keras itself weighs each batch and each replica by its rows.
            factor = 1.0 if scoring and (trims or not padded) else self._factor(batch)
            data = parts.with_sample_weight(data, parts.importance(batch) * factor)
        if scoring and padded and not trims:
            self._view.warn_once(
                "keras padding",
                f"Step {batch.step} has padding, which Keras's own loop counts as rows here. Use "
                "ladle.keras.evaluate or predict.",
            )
        elif not (self._weighted or is_even(batch) or (trims and rows.importance is None)):
            self._view.warn_once(
                "keras",
                f"Step {batch.step} has padding or weighted rows, and no targets to give a "
                "sample_weight to. Use ladle.keras.fit, evaluate or predict.",
            )
        if trims:
            data = parts.real_rows(data, host_mask(batch))
        return data if isinstance(data, tuple) else (data,)

    def _deal(self, batch: Batch, replicas: int) -> list[Batch]:
        runs = among_replicas(batch, replicas, self._feeder.cut)
        if self._rewindable.use != "fit" or self._strategy is None or not self._weighted:
            return runs
        if self._norms and len(batch) < replicas:
            # The statistics of no rows are NaN, and would stay in that replica's moving mean.
            one = slice_batch(runs[0], slice(0, 1), self._feeder.cut)
            spare = with_rows(one, np.arange(1), one.data, one.draws, one.draw_ids, real=False)
            runs = [run if len(run) else spare for run in runs]
        self._logged.correct()
        self._logged.expect(self._model, runs, list(map(self._factor, runs)))
        return runs

    def _elements(self) -> Iterator[Any]:
        gpu = parts.gpu()
        for batch in self._rewindable.batches(repeat=self._steps is not None):
            if NAME == "jax" and self._rewindable.use != "build":
                own_steps.check_divides(batch)
            yield sent_like(batch, self._element(batch), gpu)

    def get_numpy_iterator(self) -> Any:
        return data_adapter_utils.get_numpy_iterator(self._elements())

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        elements = data_adapter_utils.get_jax_iterator(self._elements())
        if super_batch:
            return data_adapter_utils.super_batch_iterator(elements, super_batch)
        return elements

    def get_torch_dataloader(self) -> Any:
        return map(parts.placed, self._elements())

    def get_tf_dataset(self) -> Any:
        from ladle.tensorflow._dataset import dataset_of

        if self._dataset is None:
            options: dict[str, Any] = {"repeat": self._steps is not None, "signature": None}
            self._dataset = dataset_of(
                self._rewindable, self._deal, self._element, strategy=self._strategy, **options
            )
        return self._dataset

    # None, so that Keras asks for batches without counting them or their rows.
    num_batches = batch_size = has_partial_batch = partial_batch_size = None
