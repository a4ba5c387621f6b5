"""A loader in a Trainer's evaluation loop, which expects batches of one size on all ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from ladle import backends
from ladle._keys import Ids
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.transformers._inputs import Inputs


class EvaluationFeed:
    """Gives the loader's first epoch, and gathers the real rows of each step from all processes.

    Accelerate gathers from every process, also from those that take the same rows. Each sample is
    then kept once.
    """

    def __init__(self, loader: Loader, accelerator: Any, inputs: Callable[[Batch], Inputs]) -> None:
        loader.set_epoch(0)
        self.loader, self._accelerator, self._inputs = loader, accelerator, inputs
        # Read by Accelerate, for `batch_eval_metrics`.
        self.end_of_dataloader, self.remainder = False, 0
        self._ids: list[Ids] = []
        self._rows = self._width = 0
        # Where each sample first stands among the gathered rows. Then where all real rows stand,
        # and which sample each of those is.
        self._places = self._all_places = self._samples = np.empty(0, np.int64)
        self._loss_comes = False

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(0)
        self._ids, state = [], self._accelerator.gradient_state
        state._add_dataloader(self)  # noqa: SLF001
        try:
            for inputs in map(self._inputs, self.loader.batches()):
                self.end_of_dataloader, self._rows = self.loader.epoch > 0, len(inputs.batch)
                self._lay_out(backends.gather_over_ranks(inputs.batch.ids[: inputs.real]))
                yield inputs.arguments
        finally:
            state._remove_dataloader(self)  # noqa: SLF001

    def _lay_out(self, ranks: list[Ids]) -> None:
        """Find the places of the step's samples, once all ranks' rows are padded and joined."""
        width = self._width = max(1, *map(len, ranks))
        places = np.concatenate(
            [rank * width + np.arange(len(own)) for rank, own in enumerate(ranks)]
        )
        ids, first, samples = np.unique(
            np.concatenate(ranks), return_index=True, return_inverse=True
        )
        self._places, self._all_places, self._samples = places[first], places, samples
        self._ids.append(ids)

    def watching(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `prediction_step`, to learn whether the next value to be gathered is a loss."""

        def watched(*arguments: Any, **options: Any) -> Any:
            result = step(*arguments, **options)
            self._loss_comes = result[0] is not None
            return result

        return watched

    def gather(self, values: Any) -> Any:
        if not self._loss_comes:
            return recursively_apply(lambda tensor: self._gather(tensor, self._places), values)
        self._loss_comes = False
        # It has been repeated for the batch size of the training arguments.
        losses = self._gather(values[:1].repeat(self._rows), self._all_places)
        # Under context parallelism, each process that has a row gives the loss of a part of it.
        samples = torch.from_numpy(self._samples).to(losses.device)
        means = losses.new_zeros(len(self._places))
        return means.scatter_reduce(0, samples, losses, "mean", include_self=False)

    def _gather(self, tensor: Any, places: Ids) -> Any:
        if tensor.shape[:1] != (self._rows,):
            raise ValueError(
                f"For {self._rows} rows, evaluation gave a tensor of shape {tuple(tensor.shape)}. "
                "Leave it out with ignore_keys or preprocess_logits_for_metrics."
            )
        padded = tensor.new_zeros((self._width, *tensor.shape[1:]))
        padded[: self._rows] = tensor
        return self._accelerator.gather(padded)[torch.from_numpy(places)]

    def in_order(self, output: Any) -> Any:
        """Put the loop's output into the order of the source."""
        order = np.argsort(np.concatenate(self._ids or [self._places]), kind="stable")

        def ordered(values: Any) -> Any:
            if isinstance(values, np.ndarray):
                return values[order]
            if isinstance(values, dict):
                return {name: ordered(part) for name, part in values.items()}
            return None if values is None else type(values)(map(ordered, values))

        return output._replace(
            predictions=ordered(output.predictions), label_ids=ordered(output.label_ids)
        )

    @property
    def samples(self) -> int:
        return sum(map(len, self._ids))
