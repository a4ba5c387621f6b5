"""Times a rank's own work in a step, from hooks on its model."""

from collections import deque
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

_MOST_STRETCHES = 4096


class ComputeTimer:
    """Measures how long this rank works on each step, for `RankBalancer.report`.

    Call `balancer.report(timer.lap())` once a step. A lap covers loading, and each forward and
    backward pass up to its last gradient. It leaves out DDP's broadcast of buffers, the wait for
    the all-reduce, and the optimiser.

    - `model`: the module being trained, with its DDP wrapper if it has one. The timer adds hooks
      to it.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
        trained = [each for each in model.parameters() if each.requires_grad]
        if not trained:
            raise ValueError("The model has no parameter that requires a gradient.")
        self._device = trained[0].device
        self._stretches: deque[tuple[Any, Any]] = deque(maxlen=_MOST_STRETCHES)
        # Marking a moment costs something on a GPU, so only gradients that have come last do it.
        self._finishers: set[int] = set()
        self._latest = -1
        self._start, self._end = self._now(), None
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._gradient, number))
            for number, parameter in enumerate(trained)
        ]
        for wrapper in model.modules():
            if isinstance(wrapper, DistributedDataParallel):
                # Plain functions, which a deep copy of the model leaves as they are.
                self._hooks += [
                    wrapper.register_forward_pre_hook(lambda *_: self._stop()),
                    wrapper.module.register_forward_pre_hook(lambda *_: self._go()),
                ]

    def lap(self) -> float:
        """Return the seconds of work since the last lap. On a GPU, this waits for that work."""
        self._stop()
        seconds = sum(self._between(*stretch) for stretch in self._stretches)
        self._stretches.clear()
        self._go()
        return float(seconds)

    def close(self) -> None:
        """Remove the timer's hooks from the model. Call this before you pickle the model."""
        while self._hooks:
            self._hooks.pop().remove()

    def _gradient(self, number: int, parameter: Any) -> None:
        self._latest = number
        if number in self._finishers or not self._finishers:
            self._end = self._now()

    def _go(self) -> None:
        if self._start is None:
            self._start = self._now()

    def _stop(self) -> None:
        if self._start is not None:
            self._stretches.append((self._start, self._end or self._now()))
        if self._latest >= 0:
            self._finishers.add(self._latest)
        self._start = self._end = None

    def _now(self) -> Any:
        if self._device.type == "cpu":
            return perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def _between(self, start: Any, end: Any) -> Any:
        if self._device.type == "cpu":
            return end - start
        end.synchronize()
        return start.elapsed_time(end) / 1000
