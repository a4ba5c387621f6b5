"""Grows the batch size with the gradient noise, and scales the learning rate with the batch."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from ladle._checks import one_of, whole
from ladle._errors import StateError

_VERSION = 1


class NoiseScale:
    """Estimates the gradient noise scale (McCandlish et al., 2018), and sets the batch size by it.

    The noise scale is the variance of one sample's gradient, divided by the squared norm of the
    mean gradient. Below that many rows, a larger batch saves updates. Above it, a larger batch
    wastes samples. Pass this object to `accumulate` as `noise_scale`, to measure every step.

    - `smallest`: the first and smallest global batch size.
    - `largest`: the largest global batch size. The sizes in between are `smallest` doubled
      repeatedly, so there are few shapes to compile.
    - `loader`: a loader whose `global_batch_size` is set now and at each change. With `None`, read
      `batch_size` and apply it yourself.
    - `window`: the number of steps that the estimate is averaged over, and between two decisions.
    - `factor`: the batch size to aim for, as a multiple of the noise scale.
    """

    def __init__(
        self,
        smallest: int,
        largest: int,
        *,
        loader: Any = None,
        window: int = 100,
        factor: float = 1.0,
    ) -> None:
        smallest = whole("NoiseScale's smallest", smallest)
        largest = whole("NoiseScale's largest", largest, smallest)
        doubled = (smallest << times for times in range(largest.bit_length()))
        self._sizes = [*(size for size in doubled if size < largest), largest]
        self._window, self._factor = whole("window", window), _positive("factor", factor)
        # A user's own wrapper of a loader will do, so the type is not tested.
        if loader is not None and not hasattr(type(loader), "global_batch_size"):
            raise TypeError(f"loader is a {type(loader).__name__}. Pass a ladle.Loader, or None.")
        self._loader = loader
        self._noise = self._signal = 0.0
        self._steps = self._useless = 0
        self._resize(smallest)

    @property
    def value(self) -> float:
        """The estimate, in rows. NaN at first, and infinite if noise hides the mean gradient."""
        if not self._steps:
            return math.nan
        if self._noise <= 0:
            return 0.0
        return self._noise / self._signal if self._signal > 0 else math.inf

    @property
    def batch_size(self) -> int:
        """The global batch size chosen for the coming steps."""
        return self._size

    def record(
        self, small_rows: float, small_square: float, large_rows: float, large_square: float
    ) -> None:
        """Add one step's measurement: two mean gradients, taken at the same model weights.

        `accumulate` calls this for you. The call is ignored if a norm is not finite, or if
        `small_rows` is not less than `large_rows`.

        - `small_rows`, `small_square`: the rows of a small batch, and its gradient's squared norm.
        - `large_rows`, `large_square`: the same for a larger batch.
        """
        small, large = float(small_square), float(large_square)
        if not 0 < small_rows < large_rows:
            self._useless += 1
            if self._useless == self._window + 1:
                warnings.warn(
                    f"For {self._useless} steps a batch has been no larger than its micro-batch, "
                    "so the noise cannot be measured. Use a smaller micro_batch_size.",
                    stacklevel=2,
                )
            return
        if not math.isfinite(small + large):
            return
        # A mean over b rows has the expected squared norm signal + noise / b.
        noise = (small - large) / (1 / small_rows - 1 / large_rows)
        signal = large - noise / large_rows
        self._steps, self._useless = self._steps + 1, 0
        # Average noise and signal separately, since a mean of their ratios would be badly biased.
        gain = 1 / min(self._steps, self._window)
        self._noise += gain * (noise - self._noise)
        self._signal += gain * (signal - self._signal)
        if self._steps % self._window == 0:
            self._decide()

    def learning_rate(self, base: float) -> float:
        """Return the learning rate for the current batch size.

        The rate grows in proportion to the size far below the noise scale, and then levels off.

        - `base`: the rate that suits the batch size `smallest`.
        """
        smallest, scale = self._sizes[0], self.value
        if not math.isfinite(scale):
            return base * self._size / smallest
        return base * (1 + scale / smallest) / (1 + scale / self._size)

    def state_dict(self) -> dict[str, Any]:
        """Return the estimate and the batch size as a dict of JSON values, for a checkpoint."""
        estimate = {"noise": self._noise, "signal": self._signal, "steps": self._steps}
        return {"version": _VERSION, "batch_size": self._size, **estimate}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a saved estimate, and move to the allowed batch size nearest to the saved one.

        - `state_dict`: what `state_dict()` returned. Anything else raises `StateError`.
        """
        try:
            if state_dict["version"] != _VERSION:
                raise ValueError(f"it has format {state_dict['version']!r}, not {_VERSION}")
            size, steps = whole("size", state_dict["batch_size"]), state_dict["steps"]
            loaded = (
                float(state_dict["noise"]),
                float(state_dict["signal"]),
                whole("steps", steps, 0),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"This is not a NoiseScale's state that this release can load: {error!r}."
            ) from error
        self._resize(min(self._sizes, key=lambda known: abs(known - size)))
        self._noise, self._signal, self._steps = loaded

    def _decide(self) -> None:
        rung, wanted = self._sizes.index(self._size), self._factor * self.value
        # Grow once the target reaches the next size. Shrink only below half, to avoid oscillation.
        if rung + 1 < len(self._sizes) and wanted >= self._sizes[rung + 1]:
            self._resize(self._sizes[rung + 1])
        elif rung and wanted < self._size / 2:
            self._resize(self._sizes[rung - 1])

    def _resize(self, size: int) -> None:
        if self._loader is not None:
            self._loader.global_batch_size = size
        self._size = size

    def __repr__(self) -> str:
        return f"<NoiseScale {self.value:.4g}, batch size {self._size}>"


def scale_learning_rate(
    rate: float, base_size: int, size: int, *, rule: Literal["linear", "sqrt"]
) -> float:
    """Return the learning rate for a new batch size.

    - `rate`: the learning rate that suits `base_size`.
    - `base_size`: the batch size that `rate` was tuned for.
    - `size`: the new batch size.
    - `rule`: `"linear"` scales by the ratio of the sizes, as is usual for SGD. `"sqrt"` scales by
      its square root, as is usual for Adam and RMSProp.
    """
    ratio = _positive("size", size) / _positive("base_size", base_size)
    linear = one_of("rule", rule, ("linear", "sqrt")) == "linear"
    return rate * (ratio if linear else math.sqrt(ratio))


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}. Use a number above 0.")
    return float(value)
