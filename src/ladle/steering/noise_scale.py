"""Growing the batch with the noise in the gradient, and the learning rate with the batch."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

from ladle._checks import one_of, whole
from ladle._errors import StateError

_VERSION = 1


class NoiseScale:
    """Estimates the gradient noise scale (McCandlish et al., 2018), and sizes the batch by it.

        noise = ladle.NoiseScale(64, 4096, loader=loader)
        ladle.torch.accumulate(model, batch, loss_fn, 32, reduction="none", noise_scale=noise)

    The scale is the variance of one sample's gradient over the squared norm of the mean gradient.
    Batches well below it are nearly free to grow, and those well above it waste samples.

    Args:
        smallest: the first and least size, in rows over all ranks.
        largest: the greatest. Between the two, sizes double, so there are few shapes.
        loader: has its `global_batch_size` set, now and at each change.
        window: the steps that the estimate is averaged over, and between two decisions.
        factor: the size to aim at, as a multiple of the scale.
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
        """The estimate, in rows: NaN at first, and infinite if there is nothing but noise."""
        if not self._steps:
            return math.nan
        if self._noise <= 0:
            return 0.0
        return self._noise / self._signal if self._signal > 0 else math.inf

    @property
    def batch_size(self) -> int:
        """The size chosen for the coming steps, in rows over all ranks."""
        return self._size

    def record(
        self, small_rows: float, small_square: float, large_rows: float, large_square: float
    ) -> None:
        """Take in the squared norms of two mean gradients at the same weights.

        `accumulate` calls this. Norms that overflowed, and equal sizes, are passed over.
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
        # The two are averaged apart, since a mean of their ratios would be far off.
        gain = 1 / min(self._steps, self._window)
        self._noise += gain * (noise - self._noise)
        self._signal += gain * (signal - self._signal)
        if self._steps % self._window == 0:
            self._decide()

    def learning_rate(self, base: float) -> float:
        """Return the rate for the coming steps, given the one that suits the smallest size.

        It grows in step with the batch while that is far below the scale, and then levels off.
        """
        smallest, scale = self._sizes[0], self.value
        if not math.isfinite(scale):
            return base * self._size / smallest
        return base * (1 + scale / smallest) / (1 + scale / self._size)

    def state_dict(self) -> dict[str, Any]:
        """Return the estimate and the size, as plain JSON values."""
        estimate = {"noise": self._noise, "signal": self._signal, "steps": self._steps}
        return {"version": _VERSION, "batch_size": self._size, **estimate}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved estimate. A size outside the bounds is moved inside them."""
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
        # Up when the next size is earned, and down only below half of this one: no see-saw.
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
    """Return the rate for a batch of `size`, given the `rate` that suits `base_size`.

    "linear" is the usual rule for SGD, and "sqrt" for Adam and RMSProp.
    """
    ratio = _positive("size", size) / _positive("base_size", base_size)
    linear = one_of("rule", rule, ("linear", "sqrt")) == "linear"
    return rate * (ratio if linear else math.sqrt(ratio))


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}. Use a number above 0.")
    return float(value)
