"""Tensor conversion and collectives for torch, JAX and TensorFlow, each imported at first use."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ladle import _trees
from ladle._casts import is_masked
from ladle._errors import LadleError

FRAMEWORKS = ("torch", "jax", "tensorflow")
_BY_PACKAGE = {"jaxlib": "jax"} | {name: name for name in FRAMEWORKS}
_TORCH_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Backend(Protocol):
    """The functions that each of `_torch`, `_jax` and `_tensorflow` defines."""

    def is_tensor(self, value: Any) -> bool: ...
    def is_device(self, value: Any) -> bool: ...
    def to_numpy(self, tensor: Any) -> NDArray[Any]: ...
    def convert(self, value: Any, device: Any) -> Any: ...
    def convert_weights(self, weights: NDArray[np.float64], device: Any) -> Any: ...


def _backend(name: str) -> Any:
    return sys.modules.get(f"{__name__}._{name}") or import_module(f"{__name__}._{name}")


_frameworks_of_types: dict[type, str | None] = {}


def framework_of(value: Any) -> str | None:
    """Return the framework that defines the class of `value`, or one of its parents."""
    kind = type(value)
    if kind not in _frameworks_of_types:
        if len(_frameworks_of_types) > 256:
            _frameworks_of_types.clear()  # or it would keep every class that a program ever makes
        packages = (str(base.__module__).partition(".")[0] for base in kind.__mro__)
        _frameworks_of_types[kind] = next(filter(None, map(_BY_PACKAGE.get, packages)), None)
    return _frameworks_of_types[kind]


def is_tensor(value: Any) -> bool:
    name = framework_of(value)
    return name is not None and bool(_backend(name).is_tensor(value))


def to_numpy(tensor: Any) -> NDArray[Any]:
    """Return a tensor's values, sharing its memory where the framework allows."""
    backend: Backend = _backend(str(framework_of(tensor)))
    return backend.to_numpy(tensor)


def to_host(value: Any) -> NDArray[Any]:
    """Return the values of an array, a list, or a tensor on any device."""
    if type(value) is np.ndarray:
        return value
    if framework_of(value) == "torch":
        return to_numpy(value.cpu())
    if _trees.is_sparse(type(value)):
        raise TypeError(
            f"A SciPy sparse matrix of shape {value.shape} cannot be used as an array. Call its "
            "toarray method in `batch_transform`."
        )
    return np.asarray(value)


def copy_tensor(tensor: Any) -> Any:
    """Return a tensor that may be written to. Only torch's can be changed in place."""
    return tensor.clone() if framework_of(tensor) == "torch" else tensor


def sparse_bytes(value: Any) -> int | None:
    """Return the bytes of a torch tensor that has no `nbytes`, and None for anything else."""
    return _backend("torch").sparse_bytes(value) if framework_of(value) == "torch" else None


def reduce_tensor(value: Any) -> Any:
    """Return a recipe that pickles a torch tensor as arrays, or NotImplemented."""
    return _backend("torch").reduce(value) if framework_of(value) == "torch" else NotImplemented


def _group() -> tuple[str, int, int] | None:
    """Return the framework whose processes the user has joined, the rank and the world size."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return "torch", distributed.get_rank(), distributed.get_world_size()
    # Asked first, since `process_index` would start JAX, and rule out a later `initialize`.
    initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    jax: Any = sys.modules.get("jax")
    if initialized is not None and initialized() and jax.process_count() > 1:
        return "jax", jax.process_index(), jax.process_count()
    # Outside its scope, this server is all that shows of a MultiWorkerMirroredStrategy.
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    server = getattr(context, "_collective_ops_server_def", None)
    group = None if server is None else _backend("tensorflow").process_group(server)
    return ("tensorflow", group[0], group[1]) if group is not None and group[1] > 1 else None


def process_group() -> tuple[int, int] | None:
    """Return the rank and the world size, if a framework has a process group."""
    group = _group()
    return None if group is None else group[1:]


def _collectives() -> Any:
    group = _group()
    assert group is not None
    name, rank, world_size = group
    if name == "torch":
        return _backend(name)
    from ladle.backends._sums import Collectives

    return Collectives(_backend(name).all_reduce, rank, world_size)


def ranks() -> int:
    """Return the size of the process group, or 1 if there is none."""
    group = process_group()
    return 1 if group is None else group[1]


def gather_over_ranks(value: Any) -> list[Any]:
    """Return the value that each rank of the process group passes in now, in order of rank."""
    return [value] if ranks() == 1 else list(_collectives().gather_over_ranks(value))


def all_gather_numbers(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the numbers that each rank passes in now, a row per rank, by one collective."""
    values = np.asarray(values, np.float64)
    return values[None] if ranks() == 1 else _collectives().all_gather_numbers(values)


def sum_over_ranks(arrays: list[Any]) -> list[NDArray[Any]]:
    """Return the sums of the arrays that all ranks pass in now, by one all-reduce."""
    return list(_collectives().sum_arrays(list(map(to_host, arrays))))


def torch_seeder() -> Callable[[int], object] | None:
    """Return the function that seeds torch's CPU generator, if torch has been imported."""
    torch = sys.modules.get("torch")
    return None if torch is None else torch.default_generator.manual_seed


def torch_generator_state() -> bytes:
    torch = sys.modules.get("torch")
    return b"" if torch is None else bytes(torch.default_generator.get_state().numpy())


class Destinations:
    """Makes the `Destination`s of one loader, which all share one `Transfer` to torch devices."""

    _transfer: Any = None

    def __call__(self, to: Any) -> "Destination":
        return Destination(to, owner=self)

    @property
    def transfer(self) -> Any:
        if self._transfer is None:
            self._transfer = _backend("transfer").Transfer()
        return self._transfer

    def close(self) -> None:
        if self._transfer is not None:
            self._transfer.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Destinations, ()


class Destination:
    """A framework, and perhaps a device, to hand batches to.

    Attributes:
        to: what the user gave as `to`.
        sends: whether it is a torch device other than the CPU, so that data goes by `transfer`.
    """

    def __init__(self, to: Any, *, sharding: Any = None, owner: Destinations | None = None) -> None:
        """A JAX `sharding` takes the place of a device."""
        name: str | None
        if isinstance(to, str) and to in FRAMEWORKS:
            name, device = to, None
        elif isinstance(to, str):
            name, device = "torch" if to.partition(":")[0] in _TORCH_DEVICES else None, to
        else:
            name, device = framework_of(to), to
        try:
            backend: Backend | None = None if name is None else _backend(name)
        except ModuleNotFoundError as error:
            raise ValueError(f"to={to!r} needs {name}. Run: pip install {name}") from error
        if backend is None or not (device is None or backend.is_device(device)):
            raise ValueError(
                f"to is {to!r}. Use 'torch', 'jax', 'tensorflow', a torch or JAX device such as "
                "'cuda:0', or None for NumPy."
            )
        self.to, self._name, self._backend = to, name, backend
        self._device = device if sharding is None else sharding
        self._may_round = name == "jax"  # until that has been warned of
        self.sends = (
            name == "torch" and device is not None and _backend(name).needs_transfer(device)
        )
        if self.sends:
            # `_column` then makes tensors on the host, and the transfer moves them.
            self._device, self.transfer = None, (owner or Destinations()).transfer

    def data(self, data: Any) -> Any:
        """Convert each numeric array in `data`. Strings and other objects stay as they are."""
        if self.sends:
            return self.start(data, self.to).finish()
        return _trees.map_columns(self._column, data)

    def weights(self, weights: NDArray[np.float64]) -> Any:
        if self.sends:
            return self.data(self.host_weights(weights))
        return self._backend.convert_weights(weights, self._device)

    # The next three are only for a destination that `sends`.

    def device(self) -> Any:
        """Return the torch device that `to` means on the calling thread."""
        return self.transfer.resolve(self.to)

    def host_weights(self, weights: NDArray[np.float64]) -> Any:
        """Return weights in the widest float that the device has."""
        return _backend("torch").weights_for(weights, self.to)

    def start(self, data: Any, device: Any) -> Any:
        """Convert `data`, and queue its copies. Any thread may call this. Return a `Moving`."""
        return self.transfer.start(_trees.map_columns(self._column, data), device)

    def _column(self, value: Any) -> Any:
        if is_tensor(value):
            if framework_of(value) == self._name:
                return self._backend.convert(value, self._device)
            value = to_numpy(value)
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OUSTMm" or value.dtype.names:
            return value
        if type(value) is not np.ndarray:
            if is_masked(value):
                raise LadleError(
                    f"A masked array of shape {value.shape} cannot go to {self._name}, where its "
                    "mask would be lost. Use .filled(value), and keep the mask as another column."
                )
            value = np.asarray(value)
        if not value.dtype.isnative:
            value = value.astype(value.dtype.newbyteorder("="))
        if self._may_round and _backend("jax").warn_if_rounded(value):
            self._may_round = False
        try:
            return self._backend.convert(value, self._device)
        except (TypeError, ValueError) as error:
            raise LadleError(
                f"An array of {value.dtype} and shape {value.shape} cannot go to {self._name}: "
                f"{error}"
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Destination, (self.to,)
