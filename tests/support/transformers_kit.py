"""Tiny models that record what they are given. Each sample's first token is its own id."""

import os

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers

import ladle
import ladle.transformers


def columns(samples):
    ids = np.arange(samples)
    return {"input_ids": np.stack([ids, ids % 3], 1), "label": ids / 4, "unused": ids}


class Line(torch.nn.Module):
    """Its loss is a mean over rows."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.dropout, self.seen, self.draws = dropout, [], []

    def forward(self, input_ids, labels=None, draws=None):
        ids = input_ids[:, 0]
        if self.training:
            self.seen.append(ids.tolist())
            self.draws.append(draws and draws["input_ids"][..., 0].tolist())
        logits = torch.nn.functional.dropout(self.weight + ids, self.dropout, self.training)
        return {"loss": ((logits - labels) ** 2).mean(), "logits": logits}


def row_losses(outputs, inputs):
    return (outputs["logits"] - inputs["labels"]) ** 2


def language_model():
    """Its loss is a mean over the tokens of the whole step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=32, num_attention_heads=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def texts(samples, size, **options):
    rows = [[index, *range(1 + index % 4)] for index in range(samples)]
    rows = [{"input_ids": row, "labels": row} for row in rows]
    return ladle.Loader(rows, size, collate=ladle.Pad({"labels": -100}, mask=True), **options)


class Steers(transformers.TrainerCallback):
    """Sets a size after some optimiser steps, and notes how far each step had got."""

    def __init__(self, loader, sizes):
        self.loader, self.sizes = loader, sizes
        self.batches, self.rates, self.epochs = {}, {}, {}

    def on_step_end(self, args, state, control, model, lr_scheduler, **_):
        step = state.global_step
        self.batches[step], self.epochs[step] = len(getattr(model, "seen", ())), state.epoch
        self.rates[step] = lr_scheduler.get_last_lr()[0]
        if step in self.sizes:
            self.loader.batch_size = self.sizes[step]


def trainer(folder, model, loader, sizes=None, extra=None, **arguments):
    arguments = {"num_train_epochs": 1, "save_strategy": "no", "learning_rate": 0.1} | arguments
    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        optim="sgd",
        max_grad_norm=0,
        **arguments,
    )
    steers = Steers(loader, sizes or {})
    made = ladle.transformers.Trainer(
        model, args, train_dataset=loader, callbacks=[steers], **(extra or {})
    )
    made.remove_callback(transformers.PrinterCallback)
    made.steers = steers
    return made


def weights(model):
    return torch.cat([parameter.detach().ravel() for parameter in model.parameters()]).tolist()


def accelerated(accelerator, model, loader, epochs, after=None, ledger=None, checkpoint=None):
    """A loop of one's own. `after(batch)` is called at the end of each batch."""
    wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    batches = ladle.transformers.prepare(accelerator, loader, ledger=ledger)
    if checkpoint is not None:
        accelerator.load_state(checkpoint)
    while loader.epoch < epochs:
        for batch in batches:
            with accelerator.accumulate(wrapped):
                inputs = {"input_ids": batch.data["input_ids"], "labels": batch.data["label"]}
                losses = row_losses(wrapped(**inputs), inputs)
                accelerator.backward((losses * batch.loss_weights).sum())
                optimizer.step()
                optimizer.zero_grad()
            if ledger is not None:
                ledger.record(batch, losses)
            if after is not None:
                after(batch)
