"""Each adapter moves its batches by the loader's transfer, once."""

import os

import numpy as np
import pytest
import torch
from support import TESTS, run
from support.effort import THOROUGH

import ladle


class Line(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, input_ids, labels):
        self.seen += input_ids.tolist()
        return {"loss": ((self.weight * input_ids - labels) ** 2).mean()}


def loader():
    return ladle.Loader({"input_ids": np.arange(24), "labels": np.ones(24, np.float32)}, 4)


def check(model, tally, ahead=True):
    assert model.seen == list(range(24)) and len(tally.links) == 1
    assert tally.tensors == 6 * 4  # two columns, the mask and the weights
    assert any("ladle-transfer" in name for name, _ in tally.threads) == ahead


@pytest.mark.filterwarnings("ignore:You have overridden `on_before_batch_transfer`")
@pytest.mark.parametrize("hooked", [False, True])
def test_lightning(device, tally, hooked):
    import lightning

    import ladle.lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.line = Line()

        def training_step(self, batch):
            return self.line(**batch.data)["loss"] * batch.loss_weights.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.001)

    class Hooked(Module):
        def on_before_batch_transfer(self, batch, index):
            assert batch.data["labels"].is_cpu
            return batch

    model = Hooked() if hooked else Module()
    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "logger"), False)
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet)
    trainer.fit(model, ladle.lightning.DataModule(loader()))
    check(model.line, tally, ahead=not hooked)


def test_transformers_trainer(device, tally, tmp_path):
    import transformers

    import ladle.transformers

    args = transformers.TrainingArguments(
        str(tmp_path), use_cpu=device == "cpu", num_train_epochs=1, save_strategy="no"
    )
    args._n_gpu = min(args.n_gpu, 1)  # Otherwise several GPUs would each see part of a batch.
    ladle.transformers.Trainer(model := Line(), args, train_dataset=loader()).train()
    check(model, tally)


def test_transformers_accelerate(device, tally):
    from accelerate import Accelerator

    import ladle.transformers

    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    model = accelerator.prepare(Line())
    for batch in ladle.transformers.prepare(accelerator, loader()):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch.data)["loss"] * batch.loss_weights.sum())
    check(model, tally)


KERAS = """
    import sys
    import keras, numpy as np, pytest
    import ladle, ladle.keras
    from support import links

    tally = links.install(pytest.MonkeyPatch(), sys.argv[1])
    x = np.arange(24, dtype=np.float32)[:, None]
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    loader = ladle.Loader((x, x), 4)
    assert ladle.keras.fit(model, loader, verbose=0).history["loss"] == [0]
    assert np.array_equal(ladle.keras.predict(model, loader, verbose=0), x)
    before = tally.tensors
    data, steps = ladle.keras.data_and_steps(model, loader)
    assert model.evaluate(data, steps=steps, verbose=0) == 0
    assert 18 <= before <= tally.tensors - 12
"""


def test_keras(device, tmp_path):
    if device == "cpu" and not THOROUGH:
        pytest.skip("a process for Keras on torch is slow to start")
    run(
        tmp_path,
        KERAS,
        device,
        KERAS_BACKEND="torch",
        KERAS_TORCH_DEVICE=device,
        PYTHONPATH=os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
    )
