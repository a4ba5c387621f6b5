"""Asks Accelerate and Transformers which processes take the same rows."""

from typing import Any

from ladle.loader import Loader
from ladle.torch._trainer_ranks import follow_trainer


def follow_accelerator(loader: Loader, accelerator: Any, model: Any = None) -> None:
    """Shard a loader over the data-parallel ranks. In each mesh, those are the outermost."""
    sharing = _processes_a_rank(accelerator, model)
    rank, ranks = accelerator.process_index // sharing, accelerator.num_processes // sharing
    follow_trainer(loader, rank, ranks, accelerator.device)


def _processes_a_rank(accelerator: Any, model: Any) -> int:
    config, deepspeed = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    if config is not None and config.sp_enabled:
        raise ValueError(
            f"sp_size is {config.sp_size}, and DeepSpeed splits sequences only within a torch "
            "DataLoader. Use context parallelism (cp_size), or a dataset in place of the loader."
        )
    # Accelerate is not told of such a model's pipeline stages.
    if getattr(model, "is_distributed_loading_by_transformers", False):
        return int(accelerator.num_processes // model.config.distributed_config.dp_size)
    if deepspeed is not None:
        return int(deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1)
    return 1 if config is None else int(config.non_data_parallel_size)
