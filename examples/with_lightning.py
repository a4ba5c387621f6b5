"""Train under Lightning with a growing batch size and a ledger, stop in mid-epoch, and resume.

Needs lightning.
"""

import tempfile

import lightning
import numpy as np
import torch

import ladle
import ladle.lightning

points = np.random.default_rng(0).normal(size=(1000, 2)).astype("float32")
train, validation = ladle.split((points, (points.prod(1) > 0).astype("int64")), [0.8, 0.2])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)
        self.net = torch.nn.Sequential(*layers)

    def training_step(self, batch):
        inputs, labels = batch.data
        scores = self.net(inputs)
        losses = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
        # The last two go to the ledger.
        return {
            "loss": (losses * batch.loss_weights).sum(),
            "losses": losses,
            "predictions": scores,
        }

    def validation_step(self, batch):
        inputs, labels = batch.data
        right = self.net(inputs).argmax(1) == labels
        self.log("accuracy", (right * batch.loss_weights).sum(), sync_dist=True)

    def on_train_epoch_start(self):
        self.trainer.datamodule.train.batch_size = 16 * 2**self.current_epoch

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def fit(checkpoint=None, **limits):
    data = ladle.lightning.DataModule(
        ladle.Loader(train, 16, shuffle=True),
        ladle.Loader(validation, 64),
        ledger=ladle.Ledger(len(train)),
    )
    trainer = lightning.Trainer(logger=False, enable_checkpointing=False, devices=1, **limits)
    trainer.fit(Classifier(), data, ckpt_path=checkpoint)
    return trainer, data.ledger


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    trainer, _ = fit(max_steps=60)
    trainer.save_checkpoint(f"{folder}/stopped.ckpt")
    trainer, ledger = fit(f"{folder}/stopped.ckpt", max_epochs=3)

accuracy = trainer.callback_metrics["accuracy"]
print(f"Validation accuracy: {accuracy:.1%}. The hardest samples: {ledger.hardest(3)}")
assert accuracy > 0.9 and (ledger.times_seen == 3).all()
