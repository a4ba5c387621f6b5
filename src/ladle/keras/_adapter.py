"""A loader for a model's own `fit`, `evaluate` and `predict`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from ladle._checks import instance
from ladle.batch import Batch
from ladle.keras import _parts as parts
from ladle.keras._building import build, check_model
from ladle.keras._loops import length
from ladle.keras._parts import Feeder
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.training.batches import (
    host_weights,
    is_even,
    rows_of,
)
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
    """Return what to pass to a model's own loop, as its data and its number of steps.

        data, steps = ladle.keras.data_and_steps(model, loader)
        model.fit(data, steps_per_epoch=steps, epochs=10)

    The data runs on from epoch to epoch. The other arguments are as for `ladle.keras.fit`.
    """
    check_model(model, compiled=False)
    instance("loader", loader, Loader)
    feeder, steps = Feeder(feed, None, cut, class_weight), length(loader)
    strategy, rewindable = getattr(model, "_distribute_strategy", None), RewindableLoader(loader)
    first = rewindable.peek_batch()
    data = feeder.data(first.data, first.draws)
    if model.compiled and parts.unpack(data)[1] is not None:
        # Now, so that Keras has no need to take a batch for it.
        build(model, lambda: data, training=True)
    # Decided once, since all batches must have the same fields.
    weighted = strategy is not None or _may_be_uneven(loader, first)
    return _Adapter(
        rewindable, feeder, strategy, repeat=steps is not None, weighted=weighted
    ), steps


def _may_be_uneven(loader: Loader, first: Batch) -> bool:
    view = view_of(loader)
    return (
        view.shard().world_size > 1
        or view.plan.last == "pad"
        or rows_of(first).mask is not None
        or view.spec.on_error in ("skip", "mask")
    )


class _Adapter(DataAdapter):  # type: ignore[misc]
    """Unlike a generator, this is not peeked at or prefetched, and can be begun again."""

    def __init__(
        self,
        rewindable: RewindableLoader,
        feeder: Feeder,
        strategy: Any,
        *,
        repeat: bool,
        weighted: bool,
    ) -> None:
        self._rewindable, self._feeder, self._strategy = rewindable, feeder, strategy
        self._repeat, self._weighted, self._dataset = repeat, weighted, None

    def _element(self, batch: Batch) -> tuple[Any, ...]:
        data = self._feeder.data(batch.data, batch.draws)
        if self._weighted and parts.unpack(data)[1] is not None:
            # Keras takes the mean over all rows, and then over the replicas or ranks.
            return parts.with_sample_weight(data, host_weights(batch) * len(batch))
        if not is_even(batch):
            message = (
                f"Step {batch.step} has padding or weighted rows, and no targets to give a "
                "sample_weight to. Use ladle.keras.fit, evaluate or predict."
            )
            view_of(self._rewindable.loader).warn_once("keras", message)
        return data if isinstance(data, tuple) else (data,)

    def _elements(self) -> Iterator[Any]:
        return map(self._element, self._rewindable.batches(repeat=self._repeat))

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
        from ladle.tensorflow._dataset import dataset

        if self._dataset is None:
            self._dataset = dataset(
                self._rewindable.loader,
                element=self._element,
                repeat=self._repeat,
                strategy=self._strategy,
                cut=self._feeder.cut,
            )
        return self._dataset

    # Keras is to ask for batches, and never to count them or their rows.
    num_batches = batch_size = has_partial_batch = partial_batch_size = None
