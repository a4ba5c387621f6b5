"""PyTorch."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def is_device(value: Any) -> bool:
    try:
        torch.device(value)
    except (RuntimeError, TypeError):
        return False
    return True


def to_numpy(tensor: Any) -> NDArray[Any]:
    if tensor.device.type != "cpu":
        raise ValueError(
            f"A tensor on {tensor.device} cannot be batched. Keep the data on the CPU, and "
            "give the device as `to=`."
        )
    if tensor.dtype == torch.bfloat16:
        try:
            import ml_dtypes
        except ModuleNotFoundError:
            raise ValueError("NumPy needs help with bfloat16. Run: pip install ml_dtypes") from None
        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return np.asarray(tensor.detach().view(torch.int16).numpy()).view(bfloat16)
    return np.asarray(tensor.numpy(force=True))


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
    # Apple's GPUs have no float64.
    narrow = device is not None and torch.device(device).type == "mps"
    return convert(weights.astype(np.float32) if narrow else weights, device)


def reduce(value: Any) -> Any:
    if type(value) is not torch.Tensor or value.requires_grad or vars(value):
        return NotImplemented
    try:
        return torch.from_numpy, (value.numpy(),)
    except (TypeError, RuntimeError):
        return NotImplemented


def all_gather_numbers(values: NDArray[np.float64]) -> NDArray[np.float64]:
    # Half the time of `all_gather_object`, and adding zeros changes no number.
    rows = np.zeros((torch.distributed.get_world_size(), len(values)))
    rows[torch.distributed.get_rank()] = values
    tensor = torch.from_numpy(rows).to(_wire_device("cpu", None))
    torch.distributed.all_reduce(tensor)
    return to_numpy(tensor.cpu())


def sum_arrays(arrays: list[NDArray[Any]]) -> list[NDArray[Any]]:
    return list(map(to_numpy, sum_over_ranks([convert(array, None) for array in arrays])))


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
    """Return `device`, unless that is the CPU and the group can only send from a GPU."""
    backend = str(torch.distributed.get_backend(group))
    gpu_only = "nccl" in backend and "gloo" not in backend
    return "cuda" if gpu_only and torch.device(device).type == "cpu" else device


def gather_over_ranks(value: Any) -> list[Any]:
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values
