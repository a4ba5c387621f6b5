"""Converts arrays to and from JAX arrays, and sums over JAX's processes."""

from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from ladle._casts import warn_of_rounding
from ladle._extras import require


class GlobalRows(NamedTuple):
    """In place of a device: a sharding over several processes, whose rows come from `ranks`."""

    sharding: Any
    ranks: int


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


def warn_if_rounded(value: Any) -> bool:
    """Warn, and return True, if JAX's narrower floats would lose large or tiny values."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
        return False
    remedy = "Call jax.config.update('jax_enable_x64', True), or convert that column yourself."
    return warn_of_rounding(value, jax.dtypes.canonicalize_dtype(value.dtype), remedy)


def convert(value: Any, device: Any) -> Any:
    if not isinstance(device, GlobalRows):
        return jax.device_put(unwrapped(value), device)
    # With the shape given, JAX takes each further axis to be whole here, however it is split.
    own = np.asarray(unwrapped(value))
    shape = (len(own) * device.ranks, *own.shape[1:]) if own.ndim else ()
    return jax.make_array_from_process_local_data(device.sharding, own, shape)


def convert_weights(weights: NDArray[np.float64], device: Any) -> Any:
    return convert(weights, device)


def all_reduce(values: NDArray[Any], processes: tuple[int, ...] | None = None) -> NDArray[Any]:
    """Sum over some processes, or all. Each one's devices all take part, as a TPU needs."""
    mesh, add = _over_devices(processes)
    own, *others = mesh.local_devices
    with jax.set_mesh(mesh), jax.enable_x64(True):
        parts = [jax.device_put(values[None], own)]
        parts += [jax.device_put(np.zeros_like(values)[None], device) for device in others]
        rows = NamedSharding(mesh, PartitionSpec("all"))
        whole = jax.make_array_from_single_device_arrays((mesh.size, len(values)), rows, parts)
        return np.asarray(add(whole).addressable_data(0))


@cache
def _over_devices(processes: tuple[int, ...] | None) -> tuple[Any, Any]:
    require("jax", "jax", "Training on several processes", needed="0.8")
    devices = [one for one in jax.devices() if processes is None or one.process_index in processes]
    mesh = Mesh(devices, "all")
    everywhere = NamedSharding(mesh, PartitionSpec())
    return mesh, jax.jit(lambda rows: rows.sum(0, dtype=rows.dtype), out_shardings=everywhere)
