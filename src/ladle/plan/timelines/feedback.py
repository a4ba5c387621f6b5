"""The passes of an order that follows a ledger, for one epoch."""

import warnings
import zlib
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle._checks import whole
from ladle._errors import StateError
from ladle._keys import Ids
from ladle.orders.protocol import PassInfo
from ladle.orders.spec import Arrangement, Feedback, Losses
from ladle.plan.epochs import Passes, Steps, epoch_spec
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline


class FeedbackTimeline(Timeline):
    """The timeline of a feedback order. Each epoch has a new one.

    It takes a snapshot of the losses when it is first asked for an id. With several ranks, all of
    them must do so together, because the snapshot merges their ledgers.
    """

    foreseeable = False

    def __init__(
        self, order: Any, feedback: Feedback, seed: int, epoch: int = 0, snapshot: int | None = None
    ) -> None:
        """`snapshot` is the checksum that the losses must have, after a resume."""
        super().__init__(order, len(feedback.snapshots), seed)
        self._feedback = feedback
        self._epoch = self.version = epoch
        self._snapshot, self._uniform = snapshot, False

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr(self.order).encode())

    def check_epoch_length(self, length: Passes | Steps) -> None:
        (passes, steps), mid_pass = epoch_spec(length), self._feedback.refreshes_in_mid_pass
        endless = passes is None and steps is None
        if endless or not (mid_pass or (passes is not None and passes.denominator == 1)):
            raise ValueError(
                f"{self.order!r} takes up new losses as each epoch begins, and cannot do so under "
                f"{length!r}. Use {'Steps(n)' if mid_pass else 'whole passes'}."
            )

    def length(self, pass_index: int) -> int:
        return self._feedback.length(pass_index)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        if epoch == self._epoch:
            return self
        return FeedbackTimeline(self.order, self._feedback, self.seed, epoch)

    def save_layout(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "snapshot": self._snapshot}

    def with_layout(self, saved: Any) -> Timeline:
        snapshot = None if saved["snapshot"] is None else whole("snapshot", saved["snapshot"], 0)
        return FeedbackTimeline(
            self.order, self._feedback, self.seed, whole("epoch", saved["epoch"], 0), snapshot
        )

    def for_copy(self, lengths: dict[int, int]) -> Self:
        other: Self = super().for_copy(lengths)
        other._feedback = self._feedback._replace(snapshots=self._feedback.snapshots.for_copy())
        return other

    def at(self, pass_index: int, positions: Ids) -> Ids:
        return self._arrangement.ids(positions, PassInfo(self.samples, self.seed, pass_index))

    def importance(self, span: Span) -> NDArray[np.float64]:
        this_pass = PassInfo(self.samples, self.seed, span.pass_index)
        return self._arrangement.importance(self.ids(span), this_pass)

    @cached_property
    def _arrangement(self) -> Arrangement:
        snapshots, epoch = self._feedback.snapshots, self._epoch
        saved = self._snapshot
        if saved is not None and not snapshots.recall(epoch, lambda one: _checksum(one) == saved):
            raise StateError(
                f"The state was saved in epoch {epoch}, and the ledger lacks the losses by which "
                "that epoch was arranged. Load the ledger that was saved with the state. To go on "
                "with other losses, set state['order']['layout']['snapshot'] = None."
            )
        losses = snapshots.freeze(epoch)
        self._snapshot = _checksum(losses)
        if epoch and np.isnan(losses).all():
            warnings.warn(
                f"The ledger is still empty in epoch {epoch}, so {self.order!r} has nothing to go "
                "by. Call ledger.record(batch, losses) at each step.",
                stacklevel=2,
            )
        return self._feedback.arrange(losses)


def _checksum(losses: Losses) -> int:
    # The bits of a NaN may differ from one platform to another.
    return zlib.crc32(np.where(np.isnan(losses), -np.inf, losses).astype("<f4").data)
