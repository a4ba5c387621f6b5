"""Prepares a loader for a user's own training loop under Accelerate."""

from collections.abc import Iterable, Iterator
from typing import Any

from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.ledger.ledger import Ledger
from ladle.training.accumulation_groups import AccumulationGroups
from ladle.training.batches import (
    with_scaled_weights,
)
from ladle.transformers._ranks import follow_accelerator


def prepare(accelerator: Any, loader: Loader, *, ledger: Ledger | None = None) -> Iterable[Batch]:
    """Prepare a loader for a loop under Accelerate, in place of `accelerator.prepare(loader)`.

    ```py
    batches = ladle.transformers.prepare(accelerator, loader)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward((row_losses(batch.data) * batch.loss_weights).sum())
    ```

    Each loop over the result is one epoch of `Batch` objects on the accelerator's device. Their
    `loss_weights` give an accumulated step the gradient of one large batch. The last batch of an
    epoch always ends an optimiser step.

    - `accelerator`: an `Accelerator`. Its `save_state` and `load_state` then include the loader.
    - `loader`: the loader, which is sharded over the accelerator's data-parallel ranks.
    - `ledger`: a `Ledger` to save and load with the loader. You record the losses in it yourself.
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"loader is a {type(loader).__name__}. Call prepare(accelerator, ladle.Loader(...))."
        )
    follow_accelerator(loader, accelerator)
    groups = AccumulationGroups(loader, ledger)
    groups.device = accelerator.device
    accelerator.register_for_checkpointing(groups)
    return _Prepared(accelerator, groups)


class _Prepared:
    """Yields one epoch's batches, and tells the accelerator where each optimiser step ends."""

    def __init__(self, accelerator: Any, groups: AccumulationGroups) -> None:
        self._accelerator, self._groups = accelerator, groups

    def __len__(self) -> int:
        return len(self._groups.loader)

    def __iter__(self) -> Iterator[Batch]:
        accelerator, groups = self._accelerator, self._groups
        groups.begin()
        while True:
            size = accelerator.gradient_accumulation_steps
            if not groups.queue:
                groups.take(size)
            if not groups.queue:
                return
            batch, share = groups.queue.popleft()
            # `accumulate` adds one, and steps at a multiple of the size.
            accelerator.step = step = size - 1 - len(groups.queue)
            if not groups.queue:
                groups.stepped()
            # `backward` divides each loss by the size, however many rows and batches there are.
            batch = with_scaled_weights(batch, share * size).to(accelerator.device)
            with groups.handing_over(trained=lambda step=step: accelerator.step != step):  # type: ignore[misc]
                yield batch
