"""Gives slow ranks fewer rows of the same global batch, after LB-BSP (Chen et al., 2020)."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._errors import StateError
from ladle.plan.shares import Numbers, Shares, apportion
from ladle.steering import agreement
from ladle.steering.forecast import Forecast
from ladle.steering.loader_view import LoaderBase, view_of

# The reports between two exchanges: _SOON at first and after a change of shares, and otherwise
# _LATER. Reports are counted and not steps, since faulty ranks may disagree on the step.
_SOON, _LATER = 4, 8
# New shares must save this fraction of a step's time, beyond what noise can explain.
_LEAST_GAIN = 0.02
# A share changes at most by about this factor, since a fit says little about distant sizes.
_REACH = 4


class RankBalancer:
    """Gives slow ranks fewer rows of each global batch, so that all ranks finish a step together.

    Build it on every rank, and call `report` once a step. The global batches do not change. Weight
    the loss by `batch.loss_weights`, so that the gradient does not change either.

    - `loader`: the `Loader` whose `shares` the balancer sets.
    - `min_batch_size`: the fewest rows that this rank gets of a full global batch.
    - `max_batch_size`: the most rows that this rank gets, such as what fits in its memory. Ranks
      may give different limits.
    - `all_gather`: a function that takes this rank's float64 vector, and returns the vectors of
      all processes as rows. By default Ladle uses the loader's process group, or its whole mesh.
    """

    def __init__(
        self,
        loader: Any,
        *,
        min_batch_size: int = 1,
        max_batch_size: int | None = None,
        all_gather: Callable[[Numbers], Any] | None = None,
    ) -> None:
        if not isinstance(loader, LoaderBase):
            raise TypeError(f"loader is a {type(loader).__name__}. Pass a ladle.Loader.")
        least = whole("min_batch_size", min_batch_size)
        most = (
            math.inf if max_batch_size is None else whole("max_batch_size", max_batch_size, least)
        )
        if not (all_gather is None or callable(all_gather)):
            raise TypeError(f"all_gather is {all_gather!r:.80}. Pass a function, or None.")
        self._view = view_of(loader)
        group = self._view.group
        self._gather = all_gather or group.gather_numbers_over_mesh
        self._forecast, self._due, self._usual_noise = Forecast(), _SOON, 0.0
        shard, plan = self._view.shard(), self._view.plan
        plan.check_unequal_shares()
        self._ranks = ranks = shard.world_size
        if all_gather is None:
            if ranks == group.size == 1:
                return
            if group.size == 1:
                raise StateError(
                    f"RankBalancer cannot reach the other {ranks - 1} rank(s) without a process "
                    "group. Start one first, or pass all_gather=."
                )
            group.require_mesh("RankBalancer")
        members, fewest, largest = self._exchange(shard.rank, least, min(most, 2**53))
        self._members = members.astype(np.int64)
        if missing := sorted(set(range(ranks)) - set(self._members.tolist())):
            raise StateError(
                f"The ranks disagree on who takes what: none is Shard({missing[0]}, {ranks}). "
                "Give each its own shard, or leave that to shard='auto'."
            )
        self._in_order = np.array_equal(self._members, np.arange(ranks))
        self._least, self._most = self._worst(fewest), -self._worst(-largest)
        if ranks > 1 and (self._least.max() > 1 or self._most.min() < 2**53):
            self._view.set_shares(plan.shares, (self._least, self._most))

    def report(self, seconds: float) -> None:
        """Report this rank's time for the last batch. Call it once a step, on every rank.

        Every few calls the ranks exchange their timings. New shares apply from the next batch.

        - `seconds`: the time that this rank worked, not counting any wait for other ranks.
        """
        if type(seconds) is not float and not isinstance(seconds, numbers.Real):
            raise TypeError(f"seconds is {seconds!r:.80}. Pass a number.")
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds is {seconds}. Pass a finite time of 0 or more.")
        step = self._view.last_step
        if step is None:
            raise StateError("This loader has given no batch yet. Report after each step.")
        if self._ranks == 1:
            return
        plan = self._view.plan
        if step.epoch == plan.epoch or step.global_rows >= plan.global_size():
            self._forecast.add(step.width, max(float(seconds), 1e-9))
        self._due -= 1
        if not self._due:
            self._due = _LATER
            self._steer(self._exchange(*self._news()))

    def _exchange(self, *values: float) -> Numbers:
        return agreement.exchange(self._view.rank_signature(), values, self._gather)

    def _worst(self, values: Numbers) -> Numbers:
        """Return the largest value among the processes that share each shard."""
        if self._in_order:
            return values
        worst = np.full(self._ranks, -np.inf)
        np.maximum.at(worst, self._members, values)
        return worst

    def _news(self) -> tuple[float, float, float, float]:
        """Return this rank's speed, fixed cost and noise, and a lower bound on its step time."""
        row_seconds, fixed, rows, noise, steps = self._forecast.estimate()
        # Among many ranks, some look slow by chance.
        doubt = (1 + math.sqrt(1.4 * self._ranks.bit_length())) * 1.25
        error = max(noise, self._usual_noise) * doubt / math.sqrt(steps)
        seconds = row_seconds * (fixed + rows) / (1 + error)
        return row_seconds and 1 / row_seconds, fixed, noise, seconds

    def _steer(self, news: Numbers) -> None:
        speeds, fixed, _, seconds = news
        all_speed, all_fixed, all_noise, _ = news.sum(1).tolist()
        self._usual_noise = all_noise / len(speeds)
        plan, worth = self._view.plan, seconds.max() * (1 - _LEAST_GAIN)
        size = plan.global_size()
        # Stop early if even the ideal split, with no limits or rounding, would gain too little. The
        # margin allows for sums whose last bits differ between ranks.
        hopeless = self._in_order and (size + all_fixed) > worth * all_speed * (1 + 1e-9)
        # New shares would end a replay.
        if hopeless or not speeds.all() or plan.history.future:
            return
        speeds, fixed, rows = -self._worst(-speeds), self._worst(fixed), plan.rows_by_rank()
        best = apportion(size, speeds, fixed, self._least, self._most)
        if ((fixed + best) / speeds).max() >= worth:
            return
        low = np.maximum(self._least, rows // _REACH)
        high = np.minimum(self._most, rows * _REACH + _REACH)
        if (best < low).any() or (best > high).any():
            best = apportion(size, speeds, fixed, low, high)
        self._view.set_shares(Shares(best.astype(np.float64)))
        self._due = _SOON
