"""A LightningModule that records what it is given. Each sample is its own id."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ladle.lightning import DataModule


class Model(lightning.LightningModule):
    def __init__(self, sizes=None):
        """`sizes` gives the batch size to set after some steps of the loader."""
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.sizes, self.seen, self.validations = sizes or {}, [], {}

    def training_step(self, batch):
        drawn = None if batch.draws is None else batch.draws.tolist()
        logged = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.seen.append((self.current_epoch, batch.data[batch.mask].tolist(), drawn, logged))
        if batch.step in self.sizes:
            self.trainer.datamodule.train.batch_size = self.sizes[batch.step]
        self.log("id", (batch.data * batch.loss_weights).sum(), on_epoch=True, sync_dist=True)
        losses = (self.weight - batch.data) ** 2
        return {"loss": (losses * batch.loss_weights).sum(), "losses": losses}

    def validation_step(self, batch, index, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.validations.setdefault(self.global_step, []).extend(batch.data.tolist())

    def test_step(self, batch):
        self.log("mean", (batch.data * batch.loss_weights).sum(), sync_dist=True)

    def predict_step(self, batch):
        return batch.data

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [self.schedule]

    def epochs(self):
        numbers = range(self.seen[-1][0] + 1)
        return [[ids for epoch, ids, *_ in self.seen if epoch == number] for number in numbers]


class Saver(lightning.Callback):
    """Saves in all these hooks, and notes the batches and validations that were finished."""

    HOOKS = (
        *("on_train_batch_start", "on_train_batch_end", "on_train_epoch_start"),
        *("on_train_epoch_end", "on_validation_batch_start", "on_validation_end"),
    )

    def __init__(self, folder):
        self.folder, self.saved, self.stepped = folder, [], 0
        for hook in self.HOOKS:
            setattr(self, hook, lambda *given, hook=hook: self.save(hook, *given))

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.stepped = len(model.seen)

    def save(self, hook, trainer, model, *given):
        # One batch's start, and one place within a validation, stand for the others.
        if trainer.sanity_checking or (hook.endswith("batch_start") and given[1] != 1):
            return
        trainer.save_checkpoint(path := self.folder / f"{len(self.saved)}.ckpt")
        validated = len(model.validations) - (hook == "on_validation_batch_start")
        self.saved.append((hook, path, self.stepped, validated))


def quiet_trainer(**options):
    saves = any(isinstance(one, ModelCheckpoint) for one in options.get("callbacks", ()))
    return lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=saves,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(model, data, checkpoint=None, **options):
    if data.validation is None and type(data) is DataModule:
        model.validation_step = None
    trainer = quiet_trainer(**options)
    trainer.fit(model, data, ckpt_path=checkpoint)
    return trainer
