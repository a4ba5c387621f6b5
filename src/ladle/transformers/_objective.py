"""Computes the loss that a `Trainer` minimises, and records each row's loss in a ledger."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from transformers.trainer_utils import unwrap_peft_model

from ladle.batch import Batch
from ladle.steering.ledger.ledger import Ledger
from ladle.training.batches import facts_of, rows_of
from ladle.training.patching import patched
from ladle.transformers._heads import Head, RowHead, TokenHead, head_of, library_class, logits_of
from ladle.transformers._inputs import Inputs

PASS_ROW_LOSSES = "Pass row_losses=lambda outputs, inputs: ... to the Trainer."
_UNEQUAL_WEIGHTS = (
    "The loader's order gives the rows unequal weights, which the model's mean loss cannot "
    f"follow. {PASS_ROW_LOSSES}"
)


class Part(NamedTuple):
    """One batch of an optimiser step.

    Attributes:

    - `share`: its fraction of the step's rows, over all ranks.
    - `items`: its tokens that count in the loss, or its real rows if the loss is a mean over rows.
    - `item_weight`: the weight of one item, in a loss that is then averaged over the ranks.
    """

    batch: Batch
    share: float
    items: int
    item_weight: float


class Objective:
    """Chooses between the model's own loss and `row_losses`, and scales it to the whole step.

    Attributes:

    - `step`: the batches of the present optimiser step that have not been trained on.
    - `tokens`: the head that counts the latest loss's tokens, if that was a mean over tokens.
    """

    def __init__(self, trainer: Any, row_losses: Any, ledger: Ledger | None) -> None:
        self._trainer, self._row_losses, self._ledger = trainer, row_losses, ledger
        self.step: deque[Part] = deque()
        self.tokens: TokenHead | None = None
        self._divisor, self._computed = 1.0, False
        self._wrapped = self._model = None

    @property
    def model(self) -> Any:
        """The model without its wrappers. `model_init` replaces it for each run."""
        if (model := self._trainer.model) is not self._wrapped:
            inner = self._trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
            self._wrapped, self._model = model, unwrap_peft_model(inner)
        return self._model

    @property
    def head(self) -> Head | None:
        return head_of(self.model)

    def begin_step(self, members: Sequence[tuple[Inputs, float]]) -> None:
        """Weigh the batches of an optimiser step. All ranks must call this."""
        trainer, head = self._trainer, self.head
        items = [inputs.real for inputs, _ in members]
        weights = [facts_of(inputs.batch).row_weight * share for inputs, share in members]
        if members and isinstance(head, TokenHead) and head.fits(members[0][0].arguments):
            items = [inputs.tokens(head) for inputs, _ in members]
            totals = torch.tensor([sum(items)], device=trainer.args.device)
            if trainer.args.average_tokens_across_devices:
                # Processes that split one model count the same tokens, which leaves the mean alone.
                totals = trainer.accelerator.gather(totals)
            weights = [len(totals) / max(1, int(totals.sum()))] * len(members)
        self.step = deque(
            Part(inputs.batch, share, own, weight)
            for (inputs, share), own, weight in zip(members, items, weights, strict=True)
        )

    @contextmanager
    def training(self, items_in_step: Any) -> Iterator[None]:
        """Set how the stock `training_step` scales the loss of the first batch in `step`."""
        trainer, (batch, share, *_) = self._trainer, self.step[0]
        scaled = trainer.loss_is_scaled_for_ga
        if scaled is None:
            counts = trainer.model_accepts_loss_kwargs and items_in_step is not None
            scaled = counts or trainer.compute_loss_func is not None
        scaled = self._row_losses is not None or (scaled and batch.weight > 0)
        # A mean loss is divided by this. One that counts tokens over the step is left alone.
        divisor = 1 / (batch.weight * share) if batch.weight else math.inf
        self._divisor, self._computed = divisor if batch.weight and not scaled else 1.0, False
        with patched(
            trainer, current_gradient_accumulation_steps=divisor, loss_is_scaled_for_ga=scaled
        ):
            yield
        needs_rows = self._ledger is not None or rows_of(batch).importance is not None
        if needs_rows and self._row_losses is None and not self._computed:
            raise ValueError(
                "A ledger and unequal weights need each row's loss, and this Trainer's "
                "compute_loss does not call its parent's. Call that, or pass row_losses instead."
            )

    def loss(
        self, own_loss: Callable[..., Any], model: Any, inputs: dict[str, Any], items_in_step: Any
    ) -> tuple[Any, Any]:
        """Return the loss and the model's outputs. `own_loss` is the parent's `compute_loss`."""
        trainer, head, self._computed = self._trainer, self.head, True
        part = self.step[0] if self.step and model.training else None
        head = head if head is not None and head.fits(inputs) else None
        tokens = head if isinstance(head, TokenHead) else None
        if self._row_losses is not None and (tokens is None or self._ledger is None):
            outputs = model(**inputs)
            return self._mean_of_rows(self._given_losses(outputs, inputs, part), part), outputs

        weighted = part is not None and rows_of(part.batch).importance is not None
        # Causal models divide by the step's tokens themselves. Most others take that count, and
        # ignore it. So they are asked for their plain mean, which is scaled here.
        divides = tokens is None or (tokens.shifts and trainer.model_accepts_loss_kwargs)
        plain = part is not None and (weighted or not (divides or trainer.compute_loss_func))
        if weighted and (head is None or trainer.compute_loss_func is not None):
            raise ValueError(_UNEQUAL_WEIGHTS)
        # A copy, from which the parent may take the labels.
        loss, outputs = own_loss(model, dict(inputs), True, None if plain else items_in_step)
        if self._row_losses is not None and tokens is not None:
            losses = self._given_losses(outputs, inputs, part)
            if not _repeats_own_loss(losses, tokens, outputs, inputs):
                return self._mean_of_rows(losses, part), outputs
        elif part is not None and self._ledger is not None:
            self._record(self._ledger, part.batch, head, outputs, inputs)
        self.tokens = tokens or self._as_the_parent_counts(inputs, items_in_step)

        if part is None:
            return loss, outputs
        if weighted and head is not None:
            return self._weighted(loss, part, head, outputs, inputs) * self._divisor, outputs
        if tokens is not None and not part.items and (plain or not part.batch.weight):
            # A mean over no token is NaN, and a padding row counts for nothing.
            return loss.nan_to_num() * 0, outputs
        return loss * (part.items * part.item_weight * self._divisor) if plain else loss, outputs

    def _as_the_parent_counts(self, inputs: dict[str, Any], items: Any) -> TokenHead | None:
        """Return a head for a user's own model that is given a token count, and divides by it."""
        head = TokenHead(self._trainer._loss_shifts_labels)  # noqa: SLF001
        known = library_class(self.model) is not None
        return head if items is not None and not known and head.fits(inputs) else None

    def _given_losses(self, outputs: Any, inputs: dict[str, Any], part: Part | None) -> Any:
        """Call `row_losses`, and record what it returns."""
        returned = self._row_losses(outputs, inputs)
        losses, predictions = returned if isinstance(returned, tuple) else (returned, None)
        shape = tuple(getattr(losses, "shape", ()))
        if len(shape) != 1 or (part is not None and shape != (len(part.batch),)):
            raise ValueError(
                f"row_losses returned a {type(losses).__name__} of shape {shape}. Return one loss "
                "for each row: reduce over the other axes, and not over the rows."
            )
        if part is not None and self._ledger is not None:
            self._ledger.record(part.batch, losses, predictions)
        return losses

    def _mean_of_rows(self, losses: Any, part: Part | None) -> Any:
        trainer = self._trainer
        if part is None:
            in_training = trainer.model.training
            return losses.mean() / (
                trainer.current_gradient_accumulation_steps if in_training else 1
            )
        losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
        return (losses * losses.new_tensor(part.batch.loss_weights * part.share)).sum()

    def _record(
        self, ledger: Ledger, batch: Batch, head: Head | None, outputs: Any, inputs: dict[str, Any]
    ) -> None:
        with torch.no_grad():
            if head is None or (sums := head.sums(outputs, inputs)) is None:
                raise ValueError(
                    "A ledger needs each row's loss, which takes a column 'labels' and the model's "
                    f"logits for each of them. This batch has {list(inputs)}. {PASS_ROW_LOSSES}"
                )
            losses = sums / head.counts(inputs).to(sums).clamp(min=1)
            ledger.record(batch, losses, head.predictions(outputs, inputs))

    def _weighted(self, mean: Any, part: Part, head: Head, outputs: Any, inputs: Any) -> Any:
        """Return the loss in which each row's items count by the row's importance."""
        if (sums := head.sums(outputs, inputs)) is None:
            raise ValueError(_UNEQUAL_WEIGHTS)
        if self._row_losses is None and self._trainer.args.n_gpu <= 1:
            # Label smoothing, or a further term of the model's loss, would be lost.
            logits_mean = sums.sum() / head.counts(inputs).sum().to(sums)
            if not _are_close(mean.mean(), logits_mean):
                raise ValueError(_UNEQUAL_WEIGHTS)
        importance = part.batch.loss_weights / facts_of(part.batch).row_weight
        # Under context parallelism, these are the sums of one part of each row.
        parts = 1 if isinstance(head, RowHead) else self._trainer.get_cp_size()
        return (sums * sums.new_tensor(importance * part.item_weight * parts)).sum()


@torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
def _repeats_own_loss(losses: Any, head: TokenHead, outputs: Any, inputs: dict[str, Any]) -> bool:
    """Tell whether `losses` are each row's mean or sum of the model's own token losses."""
    # They may have been worked out in float32, or in the narrower type of the logits.
    is_narrow = getattr(logits_of(outputs), "itemsize", 4) < 4
    for widen in (True, False)[: 1 + is_narrow]:
        if (sums := head.sums(outputs, inputs, widen=widen)) is None or len(sums) != len(losses):
            return False
        means = sums / head.counts(inputs).to(sums).clamp(min=1)
        if _are_close(losses, means) or _are_close(losses, sums):
            return True
    return False


def _are_close(given: Any, expected: Any) -> bool:
    """Compare losses to the precision of `given`. NaN counts as 0, the loss of no tokens."""
    rounding = torch.finfo(given.dtype).eps if given.is_floating_point() else 0
    given, expected = given.detach().to(expected).nan_to_num(), expected.detach().nan_to_num()
    return bool(torch.allclose(given, expected, rtol=max(1e-5, 2 * rounding), atol=1e-6))
