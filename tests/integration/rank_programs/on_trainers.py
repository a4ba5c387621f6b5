"""Real trainers on four gloo processes: FSDP2 over two ranks, each a tensor-parallel pair."""

import json
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from support import flat, ids_of, lightning_kit
from support import transformers_kit as kit
from support.forked_ranks import on_forked_ranks
from support.group_checks import close
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import ladle
from ladle import Loader, Shard, backends
from ladle._extras import minor
from ladle.lightning import DataModule

# In steps of 5 rows the ranks get 3 and 2, and in the last one a rank gets none.
SAMPLES, SIZE = 21, 5
X, Y = (np.random.default_rng(seed).normal(size=(SAMPLES, 4)) for seed in (0, 1))


def loader(size=SIZE, **options):
    return Loader((X, Y), global_batch_size=size, shuffle=True, **options)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4)
    return torch.nn.Sequential(*layers).double()


def split(net, data, tensor):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return fully_shard(parallel.parallelize_module(net, tensor, plan), mesh=data)


def row_losses(net, batch):
    return ((net(batch.data[0]) - batch.data[1]) ** 2).mean(1)


def weights(net):
    found = (one.full_tensor() if isinstance(one, DTensor) else one for one in net.parameters())
    return torch.cat([one.detach().ravel() for one in found]).numpy()


def trained_alone():
    """One process, whose batches are two accumulated steps of the ranks."""
    net = network()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for batch in loader(2 * SIZE, shard=None, to="torch").batches():
        row_losses(net, batch).mean().backward()
        optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        whole = next(loader(SAMPLES, shard=None, to="torch").batches())
        return weights(net), row_losses(net, whole).mean().item()


def check_rows(seen):
    """Each tensor-parallel pair has had the ids of its data-parallel rank."""
    expected = [ids_of(loader(shard=Shard(rank, 2))) for rank in (0, 0, 1, 1)]
    assert backends.gather_over_ranks(seen) == expected


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen, self.evaluation = network(), [], ladle.Evaluation()

    def configure_model(self):
        if not isinstance(self.net[0].weight, DTensor):
            split(self.net, self.device_mesh["data_parallel"], self.device_mesh["tensor_parallel"])

    def configure_optimizers(self):
        assert self.trainer.datamodule.train.total_steps(1) == 5
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        self.seen.append(batch.ids.tolist())
        losses = row_losses(self.net, batch)
        return {"loss": (losses * batch.loss_weights).sum(), "losses": losses}

    def validation_step(self, batch):
        losses = row_losses(self.net, batch)
        self.log("loss", (losses * batch.loss_weights).sum(), sync_dist=True)
        self.evaluation.add(batch, loss=losses)


def check_lightning(rank, expected, loss):
    def fit(data, checkpoint=None, **options):
        trainer = lightning_kit.quiet_trainer(
            strategy=ModelParallelStrategy(2, 2),
            devices=4,
            accumulate_grad_batches=2,
            num_sanity_val_steps=0,
            max_epochs=1,
            **options,
        )
        trainer.fit(module := Module(), data, ckpt_path=checkpoint)
        return trainer, module

    def data(**options):
        return DataModule(
            loader(**options), loader(shard=Shard(rank // 2, 2)), ledger=ladle.Ledger(SAMPLES)
        )

    trainer, module = fit(data())
    check_rows(module.seen)
    close(weights(module.net), expected)
    assert trainer.callback_metrics["loss"].item() == pytest.approx(loss, rel=1e-6)
    close(module.evaluation.result().metrics["loss"], loss)

    trainer, first = fit(data(), max_steps=1)
    trainer.save_checkpoint("lightning")
    dist.barrier()
    _, second = fit(resumed := data(), "lightning")
    check_rows(first.seen + second.seen)
    close(weights(second.net), expected)
    resumed.ledger.merge()
    assert (resumed.ledger.times_seen == 1).all()

    with pytest.raises(ValueError, match=r"model parallelism .* Leave out the loader's shard="):
        fit(data(shard=Shard(rank, 4)))
    measured = data()
    assert len(measured.train) == 5
    with pytest.raises(ladle.StateError, match="first used as"):
        fit(measured)


@contextmanager
def mesh_on_cpus():
    """Accelerate builds its mesh on CPUs too, and then refuses it. Only that check is left out."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator"):
        yield


def check_accelerate(rank, expected, loss):
    def accelerator_of(**sizes):
        config = accelerate.ParallelismConfig(**sizes)
        with mesh_on_cpus():
            return accelerate.Accelerator(
                cpu=True, gradient_accumulation_steps=2, parallelism_config=config
            )

    def train(checkpoint=None):
        accelerator = accelerator_of(dp_shard_size=2, tp_size=2)
        mesh, seen, ledger = accelerator.torch_device_mesh, [], ladle.Ledger(SAMPLES)
        net = split(network(), mesh["dp_shard"], mesh["tp"])
        optimizer = accelerator.prepare_optimizer(torch.optim.SGD(net.parameters(), lr=0.1))
        batches = ladle.transformers.prepare(accelerator, loader(), ledger=ledger)
        if checkpoint:
            accelerator.load_state(checkpoint)
        for batch in batches:
            with accelerator.accumulate(net):
                losses = row_losses(net, batch)
                accelerator.backward((losses * batch.loss_weights).sum())
                optimizer.step(), optimizer.zero_grad()
            ledger.record(batch, losses)
            seen.append(batch.ids.tolist())
            if batch.step == 1:
                accelerator.save_state("accelerate")
                dist.barrier()
        ledger.merge()
        assert (ledger.times_seen == 1).all()
        return accelerator, net, seen

    accelerator, net, seen = train()
    check_rows(seen)
    close(weights(net), expected)
    evaluation = ladle.Evaluation()
    with torch.no_grad():
        for batch in ladle.transformers.prepare(accelerator, loader()):
            evaluation.add(batch, loss=row_losses(net, batch))
    close(evaluation.result().metrics["loss"], loss)
    assert train("accelerate")[2] == seen[2:]

    # Each layout gives the rows that Accelerate gives to a loader of torch's.
    layouts = [
        {"tp_size": 4},
        {"dp_shard_size": 2, "cp_size": 2},
        {"dp_replicate_size": 2, "dp_shard_size": 2},
    ]
    if minor(accelerate.__version__) >= (1, 16):  # older releases refuse this layout
        layouts.append({"dp_replicate_size": 2, "tp_size": 2})
    for sizes in layouts:
        accelerator = accelerator_of(**sizes)
        stock = accelerator.prepare_data_loader(torch.utils.data.DataLoader(range(8)))
        ours = ladle.transformers.prepare(accelerator, Loader(range(8), 1))
        assert [batch.data.tolist() for batch in ours] == [ids.tolist() for ids in stock], sizes
    with pytest.raises(ValueError, match="Leave out the loader's shard="):
        ladle.transformers.prepare(accelerator_of(tp_size=4), loader(shard=Shard(rank, 4)))
    with pytest.raises(ValueError, match="sp_size is 2"):
        ladle.transformers.prepare(accelerator_of(sp_size=2), loader())


def check_transformers(rank):
    def texts(**options):
        rows = [[index, *range(1 + index % 4)] for index in range(SAMPLES)]
        rows = [{"input_ids": row, "labels": row} for row in rows]
        pad = ladle.Pad({"labels": -100}, mask=True, multiple_of=8)
        return Loader(rows, global_batch_size=SIZE, collate=pad, **options)

    def trainer_of(sizes, data=None, extra=None, **options):
        config = DistributedConfig(**sizes)
        model = LlamaForCausalLM.from_pretrained("llama", distributed_config=config)
        with mesh_on_cpus():
            options |= {"gradient_accumulation_steps": 2, "lr_scheduler_type": "constant"}
            return kit.trainer("out", model, data or texts(), None, extra, **options)

    def arguments(batch):
        return {name: batch.data[name] for name in ("input_ids", "attention_mask", "labels")}

    alone = LlamaForCausalLM.from_pretrained("llama")
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.1)
    large = texts(shard=None, to="torch")
    large.global_batch_size = 2 * SIZE
    for batch in large.batches():
        alone(**arguments(batch)).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        parts = [texts(shard=Shard(one, 2), to="torch").batches() for one in (0, 1)]
        parts = [batch for batch in flat(parts) if batch.weight]
        outputs = [alone(**arguments(batch)) for batch in parts]
    tokens = [(batch.data["labels"][:, 1:] != -100).sum() for batch in parts]
    loss = np.average([one.loss for one in outputs], weights=tokens)
    order = np.concatenate([batch.ids for batch in parts]).argsort()
    logits = torch.cat([one.logits for one in outputs])[order]

    trainer = trainer_of(two_by_two := {"tp_size": 2, "fsdp_size": 2})
    assert trainer.get_total_train_batch_size(trainer.args) == 2 * SIZE
    trainer.train()
    np.testing.assert_allclose(weights(trainer.model), weights(alone), atol=1e-6)
    predictions, _, metrics = trainer.predict(texts())
    assert metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(predictions, logits, atol=1e-5)

    # Accelerate accepts this one on CPUs. A rank without a row still joins FSDP's collectives.
    trainer = trainer_of({"fsdp_size": 4})
    trainer.train()
    np.testing.assert_allclose(weights(trainer.model), weights(alone), atol=1e-6)
    with pytest.raises(ValueError, match="Leave out the loader's shard="):
        trainer_of(two_by_two, texts(shard=Shard(rank, 4)))

    # Transformers cannot resume such a model, but the loader and the ledger are saved with it.
    extra = {"ledger": ladle.Ledger(SAMPLES), "row_losses": lambda out, _: out.logits.mean((1, 2))}
    saving = {"max_steps": 1, "save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer_of(two_by_two, None, extra, **saving).train()
    dist.barrier()
    saved = ladle.Ledger.load("out/checkpoint-1/ladle_ledger.npz")
    assert saved.times_seen.tolist() == [1] * 10 + [0] * 11
    state = json.loads(Path("out/checkpoint-1/ladle_state.json").read_text())
    (resumed := texts(shard=None)).load_state_dict(state["loader"])
    assert flat(ids_of(resumed)) == list(range(10, SAMPLES))


def check(rank):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if rank == 0:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        config = LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
        LlamaForCausalLM(config).save_pretrained("llama")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="4", LOCAL_WORLD_SIZE="4")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=4)
    expected = trained_alone()
    check_lightning(rank, *expected)
    check_accelerate(rank, *expected)
    check_transformers(rank)


if __name__ == "__main__":
    on_forked_ranks(4, check)
    print("passed")
