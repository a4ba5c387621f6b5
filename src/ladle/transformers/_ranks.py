"""Finds a process's data-parallel rank from Accelerate and Transformers."""

from typing import Any

from ladle.loader import Loader
from ladle.torch._trainer_ranks import follow_trainer


def follow_accelerator(loader: Loader, accelerator: Any, model: Any = None) -> None:
    """Shard a loader over the data-parallel ranks, which are the outermost axis of each mesh."""
    sharing = _processes_a_rank(accelerator, model)
    rank, ranks = accelerator.process_index // sharing, accelerator.num_processes // sharing
    follow_trainer(loader, rank, ranks, accelerator.device)


def forget_evaluation(trainer: Any) -> None:
    """Let Accelerate wrap a model in `DistributedDataParallel` even after an evaluation.

    Evaluation marks the model as prepared, without that wrapper. Accelerate would then not add it,
    and each rank would silently train a model of its own.
    """
    accelerator, model = trainer.accelerator, trainer.model
    replicates = accelerator.distributed_type.name.startswith("MULTI_")
    if not replicates or trainer.is_distributed_loading_by_transformers:
        return
    # Evaluation may have compiled it, which `prepare` will do again.
    bare = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    if bare is model and accelerator.unwrap_model(model, keep_torch_compile=False) is model:
        vars(model).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = model


def _processes_a_rank(accelerator: Any, model: Any) -> int:
    config, deepspeed = accelerator.parallelism_config, accelerator.state.deepspeed_plugin
    if config is not None and config.sp_enabled:
        raise ValueError(
            f"sp_size is {config.sp_size}, and DeepSpeed splits sequences only within a torch "
            "DataLoader. Use context parallelism (cp_size), or a dataset in place of the loader."
        )
    # Accelerate is not told of such a model's pipeline stages.
    if getattr(model, "is_distributed_loading_by_transformers", False):
        sizes = model.config.distributed_config
        # Before Transformers 5.23, FSDP is the only kind of data parallelism here.
        return int(accelerator.num_processes // getattr(sizes, "dp_size", sizes.fsdp_size))
    if deepspeed is not None:
        return int(deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1)
    return 1 if config is None else int(config.non_data_parallel_size)
