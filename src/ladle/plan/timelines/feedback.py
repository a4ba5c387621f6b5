"""The passes of an order that follows a ledger, for one epoch."""

import copy
import warnings
import zlib
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ladle._checks import whole
from ladle._errors import StateError
from ladle._keys import Ids
from ladle.orders.feedback import Arrangement, Feedback, Losses
from ladle.orders.protocol import PassInfo
from ladle.plan.span import Span
from ladle.plan.timelines.base import Timeline


class FeedbackTimeline(Timeline):
    """Freezes the losses when an id is first asked for. Under ranks that is a collective call."""

    foreseeable = False
    order: Feedback

    def __init__(
        self, order: Feedback, seed: int, epoch: int = 0, snapshot: int | None = None
    ) -> None:
        """`snapshot` is the checksum that the losses must have, after a resume."""
        super().__init__(order, len(order._ledger), seed)
        self._epoch = self.version = epoch
        self._snapshot, self._uniform = snapshot, False

    @property
    def fingerprint(self) -> int:
        return zlib.crc32(repr(self.order).encode())

    def length(self, pass_index: int) -> int:
        return self.order._length(pass_index)

    def synced(self, epoch: int, pass_index: int, position: int) -> Timeline:
        return self if epoch == self._epoch else FeedbackTimeline(self.order, self.seed, epoch)

    def save(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "snapshot": self._snapshot}

    def restored(self, saved: Any) -> Timeline:
        snapshot = None if saved["snapshot"] is None else whole("snapshot", saved["snapshot"], 0)
        return FeedbackTimeline(self.order, self.seed, whole("epoch", saved["epoch"], 0), snapshot)

    def apart(self, lengths: dict[int, int]) -> Self:
        twin = super().apart(lengths)
        twin.order = copy.copy(self.order)
        twin.order._ledger = self.order._ledger._apart()
        return twin

    def at(self, pass_index: int, positions: Ids) -> Ids:
        return self._arrangement.ids(positions, PassInfo(self.samples, self.seed, pass_index))

    def importance(self, span: Span) -> NDArray[np.float64]:
        this_pass = PassInfo(self.samples, self.seed, span.pass_index)
        return self._arrangement.importance(self.ids(span), this_pass)

    @cached_property
    def _arrangement(self) -> Arrangement:
        ledger, epoch = self.order._ledger, self._epoch
        saved = self._snapshot
        if saved is not None and not ledger._recall(epoch, lambda one: _checksum(one) == saved):
            raise StateError(
                f"The state was saved in epoch {epoch}, and the ledger lacks the losses by which "
                "that epoch was arranged. Load the ledger that was saved with the state. To go on "
                "with other losses, set state['order']['layout']['snapshot'] = None."
            )
        losses = ledger._frozen(epoch)
        self._snapshot = _checksum(losses)
        if epoch and np.isnan(losses).all():
            warnings.warn(
                f"The ledger is still empty in epoch {epoch}, so {self.order!r} has nothing to go "
                "by. Call ledger.record(batch, losses) at each step.",
                stacklevel=2,
            )
        return self.order._arranged(losses)


def _checksum(losses: Losses) -> int:
    # The bits of a NaN may differ from one platform to another.
    return zlib.crc32(np.where(np.isnan(losses), -np.inf, losses).astype("<f4").data)
