"""Every CUDA call that the transfer of a batch makes. The tests replace it with a CPU double."""

import os
from typing import Any

import torch


class CudaLink:
    """A side stream that copies from pinned memory to one GPU."""

    @staticmethod
    def resolve(device: Any) -> Any:
        """Return a device with an index. A bare "cuda" is the calling thread's current GPU."""
        if not torch.cuda.is_available():
            raise ValueError(
                f"to is '{device}', and torch finds no CUDA device. Use 'cpu', or None."
            )
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.device("cuda", index)

    def __init__(self, device: Any) -> None:
        self.device, self._stream = device, torch.cuda.Stream(device)

    def holds(self, tensor: Any) -> bool:
        """Tell whether a tensor is on this GPU already."""
        return bool(tensor.device == self.device)

    def pinned(self, nbytes: int) -> Any:
        # A new thread stands on GPU 0, and pinning there would take some of that GPU's memory.
        with torch.cuda.device(self.device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty_like(self, tensor: Any) -> Any:
        """Allocate on the side stream, so that no work of the training step can be using it."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return torch.empty_like(tensor, device=self.device)

    def copy(self, target: Any, pinned: Any) -> None:
        """Queue a copy, and return before it is done."""
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            target.copy_(pinned, non_blocking=True)

    def record(self) -> Any:
        """Return an event that follows the copies so far. It has `query` and `synchronize`."""
        return self._stream.record_event()

    def hand_over(self, event: Any, targets: list[Any]) -> None:
        """Make the calling thread's stream wait for `event`. The thread itself does not wait."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        for target in targets:
            # Otherwise a dropped batch's memory could take the next copy while the step reads it.
            target.record_stream(stream)


def gpu_of_this_rank() -> Any:
    """Return the GPU for a collective, whether or not the program has called `set_device`."""
    count = torch.cuda.device_count()
    in_use = [index for index in range(count) if torch.cuda.memory_reserved(index)]
    local_rank = int(os.environ.get("LOCAL_RANK") or torch.distributed.get_rank())
    return torch.device("cuda", choose_gpu(torch.cuda.current_device(), in_use, local_rank % count))


def choose_gpu(current: int, in_use: list[int], by_rank: int) -> int:
    """Prefer the GPU that the program has set, then one that holds its tensors, then the rank's.

    A current GPU of 0 tells nothing, since every process starts there.
    """
    return current or (in_use[0] if in_use and by_rank not in in_use else by_rank)
