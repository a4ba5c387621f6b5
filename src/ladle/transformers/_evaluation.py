"""Adapts a loader to the Trainer's evaluation loop, which expects batches of equal size."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply

from ladle import backends
from ladle._keys import Ids
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.training.epoch import batches_for
from ladle.training.looks import rewind
from ladle.transformers._inputs import Inputs
from ladle.transformers._objective import Objective


class TokenMean:
    """The mean loss over all tokens of an evaluation. The stock Trainer weighs batches by rows."""

    def __init__(self, objective: Objective, *, finite_only: bool) -> None:
        self._objective, self._finite_only = objective, finite_only
        self._sum, self._tokens, self._applies = 0.0, 0, True
        objective.tokens = None

    def add(self, inputs: Inputs, loss: Any) -> None:
        """Add the loss that has just been computed from `inputs`."""
        head, self._objective.tokens = self._objective.tokens, None
        if not inputs.real:
            return
        if loss is None or head is None:
            self._applies = False
        elif (tokens := inputs.tokens(head)) and (loss.isfinite() or not self._finite_only):
            self._sum += float(loss) * tokens
            self._tokens += tokens

    def over_ranks(self) -> float | None:
        """Return the mean, or None if the loss is no mean over tokens. All ranks must call this."""
        # Processes that split one model add the same tokens, which leaves the mean alone.
        found = backends.gather_over_ranks((self._sum, self._tokens, self._applies))
        sums, tokens, applies = zip(*found, strict=True)
        return float(sum(sums) / sum(tokens)) if all(applies) and sum(tokens) else None


class EvaluationFeed:
    """Yields the loader's epoch 0, and gathers the real rows of each step from all processes.

    Accelerate gathers from every process, even from those that take the same rows. The feed keeps
    one copy of each sample.
    """

    def __init__(self, loader: Loader, accelerator: Any, inputs: Callable[[Batch], Inputs]) -> None:
        rewind(loader)
        self.loader, self._accelerator, self._inputs = loader, accelerator, inputs
        # Read by Accelerate, for `batch_eval_metrics`.
        self.end_of_dataloader, self.remainder = False, 0
        self._ids: list[Ids] = []
        self._rows = self._width = 0
        # Indexes into the gathered rows: of each sample's first copy, and of all real rows.
        # `_samples` tells which sample each of those real rows is.
        self._places = self._all_places = self._samples = np.empty(0, np.int64)
        self._loss_comes = False
        self._latest: Inputs

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(0)
        self._ids, state = [], self._accelerator.gradient_state
        state._add_dataloader(self)  # noqa: SLF001
        try:
            for inputs in map(self._inputs, batches_for(self.loader, self._accelerator.device)):
                self.end_of_dataloader, self._rows = self.loader.epoch > 0, len(inputs.batch)
                self._lay_out(backends.gather_over_ranks(inputs.batch.ids[: inputs.real]))
                self._latest = inputs
                yield inputs.arguments
        finally:
            state._remove_dataloader(self)  # noqa: SLF001

    def _lay_out(self, ranks: list[Ids]) -> None:
        """Work out where each sample will be, once all ranks' rows are padded and concatenated."""
        width = self._width = max(1, *map(len, ranks))
        places = np.concatenate(
            [rank * width + np.arange(len(own)) for rank, own in enumerate(ranks)]
        )
        ids, first, samples = np.unique(
            np.concatenate(ranks), return_index=True, return_inverse=True
        )
        self._places, self._all_places, self._samples = places[first], places, samples
        self._ids.append(ids)

    def watching(self, step: Callable[..., Any], mean: TokenMean) -> Callable[..., Any]:
        """Wrap `prediction_step`, to add each loss to `mean` and tell `gather` to expect it."""

        def watched(*arguments: Any, **options: Any) -> Any:
            result = step(*arguments, **options)
            self._loss_comes = result[0] is not None
            mean.add(self._latest, result[0])
            return result

        return watched

    def gather(self, values: Any) -> Any:
        if not self._loss_comes:
            return recursively_apply(lambda tensor: self._gather(tensor, self._places), values)
        self._loss_comes = False
        # The Trainer has repeated the loss to match the batch size in its arguments.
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
