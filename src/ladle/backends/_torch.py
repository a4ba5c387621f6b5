"""Converts arrays to and from torch tensors, pickles tensors, and runs torch's collectives."""

import functools
import operator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ladle.backends import _cuda

# The types of device to which a copy can run during a step. Others get a plain `tensor.to`.
LINKS = {"cuda": _cuda.CudaLink}


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True


def needs_transfer(device: Any) -> bool:
    kind = torch.device(device).type
    return kind != "cpu" or kind in LINKS


def to_numpy(tensor: Any) -> NDArray[Any]:
    if tensor.device.type != "cpu":
        raise ValueError(
            f"A tensor on {tensor.device} cannot be batched. Keep the data on the CPU, and "
            "give the device as `to=`."
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise _not_plain(tensor)
    if tensor.dtype == torch.bfloat16:
        try:
            import ml_dtypes
        except ModuleNotFoundError:
            raise ValueError("NumPy needs help with bfloat16. Run: pip install ml_dtypes") from None
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return np.asarray(tensor.detach().view(torch.int16).numpy()).view(bfloat16)
    try:
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError) as error:
        raise _not_plain(tensor) from error


def _not_plain(tensor: Any) -> TypeError:
    if tensor.is_nested:
        what, remedy = "A nested tensor", "to_padded_tensor(0)"
    elif tensor.is_quantized:
        what, remedy = "A quantized tensor", "dequantize()"
    elif tensor.layout != torch.strided:
        what, remedy = f"A tensor in the layout {tensor.layout}", "to_dense()"
    else:
        what, remedy = f"A {type(tensor).__name__} of {tensor.dtype}", "to a plain float tensor"
    how = remedy if " " in remedy else f"with .{remedy}"
    return TypeError(
        f"{what} makes no NumPy array. Convert it {how}, or pass a `collate` of your own, such "
        "as torch.stack."
    )


def sparse_bytes(tensor: Any) -> int | None:
    return sum(int(part.nbytes) for part in _sparse_parts(tensor)) if tensor.is_sparse else None


def _sparse_parts(tensor: Any) -> tuple[Any, Any]:
    # The public `indices` and `values` refuse a tensor that is not coalesced.
    return tensor._indices(), tensor._values()  # noqa: SLF001


def convert(value: Any, device: Any) -> Any:
    if isinstance(value, np.ndarray):
        if not value.flags.writeable or min(value.strides, default=0) < 0:
            value = value.copy()
        if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
            value = torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        else:
            value = torch.from_numpy(value)
    return value if device is None else value.to(device)


def convert_weights(weights: NDArray[np.float64], device: Any) -> Any:
    return convert(weights_for(weights, device), device)


def weights_for(weights: NDArray[np.float64], device: Any) -> NDArray[Any]:
    # Apple's GPUs have no float64.
    narrow = device is not None and torch.device(device).type == "mps"
    return weights.astype(np.float32) if narrow else weights


def reduce(value: Any) -> Any:
    if type(value) is not torch.Tensor or value.requires_grad or vars(value):
        return NotImplemented
    if value.layout != torch.strided:
        return _reduce_layout(value)
    try:
        return torch.from_numpy, (value.numpy(),)
    except RuntimeError:
        return NotImplemented
    except TypeError:
        if not value.is_cpu or value.is_quantized or value.is_nested or value.is_conj():
            return NotImplemented
        # NumPy lacks this dtype, and torch cannot unpickle some of them, such as float8.
        bits = {1: torch.int8, 2: torch.int16, 4: torch.int32}[value.element_size()]
        return operator.methodcaller("view", value.dtype), (value.view(bits),)


def _reduce_layout(value: Any) -> Any:
    # Unpickled in torch's own way, a sparse tensor is kept alive until the next `torch.load`.
    if value.is_sparse:
        # The methods without an underscore refuse a tensor that is not coalesced.
        build = functools.partial(
            torch.sparse_coo_tensor, is_coalesced=value.is_coalesced(), check_invariants=False
        )
        return build, (*_sparse_parts(value), tuple(value.shape))
    if value.is_mkldnn:
        return operator.methodcaller("to_mkldnn"), (value.to_dense(),)
    if value.layout in (torch.sparse_csr, torch.sparse_bsr):
        indices = value.crow_indices(), value.col_indices()
    elif value.layout in (torch.sparse_csc, torch.sparse_bsc):
        indices = value.ccol_indices(), value.row_indices()
    else:
        return NotImplemented
    build = functools.partial(
        torch.sparse_compressed_tensor, layout=value.layout, check_invariants=False
    )
    return build, (*indices, value.values(), tuple(value.shape))


def all_gather_numbers(values: NDArray[np.float64], group: Any = None) -> NDArray[np.float64]:
    # Half the time of `all_gather_object`, and adding zeros changes no number.
    rows = np.zeros((torch.distributed.get_world_size(group), len(values)))
    rows[torch.distributed.get_rank(group)] = values
    tensor = torch.from_numpy(rows)
    tensor = tensor.to(_wire_device(tensor.device, group))
    torch.distributed.all_reduce(tensor, group=group)
    return to_numpy(tensor.cpu())


def sum_arrays(arrays: list[NDArray[Any]], group: Any = None) -> list[NDArray[Any]]:
    return list(map(to_numpy, sum_over_ranks([convert(array, None) for array in arrays], group)))


def sum_over_ranks(tensors: list[Any], group: Any = None) -> list[Any]:
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors}, torch.float32)
    sizes = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(sizes), dtype=dtype, device=_wire_device(tensors[0].device, group))
    parts = [
        part.view(tensor.shape).copy_(tensor)
        for part, tensor in zip(flat.split(sizes), tensors, strict=True)
    ]
    torch.distributed.all_reduce(flat, group=group)
    return [part.to(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _wire_device(device: Any, group: Any) -> Any:
    """Return `device` if the group serves it, and otherwise one that it does serve."""
    group = torch.distributed.group.WORLD if group is None else group
    # The backend's name does not tell: after a bare `init_process_group()` it is "undefined".
    served = [each.type for each in group._device_types]  # noqa: SLF001
    if not served or device.type in served:
        return device
    if group.bound_device_id is not None:
        return group.bound_device_id
    return _cuda.gpu_of_this_rank() if served[0] == "cuda" else torch.device(served[0])


def _on_wire_device(group: Any) -> AbstractContextManager[Any]:
    """Make this rank's GPU the current one, where torch puts the objects of a collective."""
    device = _wire_device(torch.device("cpu"), group)
    context: AbstractContextManager[Any] = (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    )
    return context


def gather_over_ranks(value: Any, group: Any = None) -> list[Any]:
    values = [None] * torch.distributed.get_world_size(group)
    with _on_wire_device(group):
        torch.distributed.all_gather_object(values, value, group=group)
    return values


def broadcast(value: Any, group: Any) -> Any:
    """Return the value of the group's first rank."""
    values = [value]
    first = torch.distributed.get_global_rank(group, 0)
    with _on_wire_device(group):
        torch.distributed.broadcast_object_list(values, first, group=group)
    return values[0]
