"""JAX."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array)


def is_device(value: Any) -> bool:
    return isinstance(value, jax.Device)


def to_numpy(tensor: Any) -> NDArray[Any]:
    return np.asarray(tensor)


def unwrapped(value: Any) -> Any:
    """Return `value`, having checked that JAX's narrower integers can hold it."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
        narrowed = jax.dtypes.canonicalize_dtype(value.dtype)
        if narrowed != value.dtype:
            limits = np.iinfo(narrowed)
            for extreme in (int(value.min()), int(value.max())):
                if not limits.min <= extreme <= limits.max:
                    raise ValueError(
                        f"JAX would wrap {extreme} round to fit {narrowed}. "
                        "Call jax.config.update('jax_enable_x64', True), or leave out `to=`."
                    )
    return value


def convert(value: Any, device: Any) -> Any:
    return jax.device_put(unwrapped(value), device)


def convert_weights(weights: NDArray[np.float64], device: Any) -> Any:
    return convert(weights, device)
