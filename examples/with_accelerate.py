"""Fit a line under Accelerate, with accumulation and a new batch size, and resume in mid-epoch.

Needs transformers and accelerate.
"""

import tempfile

import numpy as np
import torch
from accelerate import Accelerator

import ladle
import ladle.transformers

x = np.random.default_rng(0).normal(size=(500, 1)).astype("float32")


def slope(folder, resume):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader = ladle.Loader((x, 3 * x), 16, shuffle=True)
    batches = ladle.transformers.prepare(accelerator, loader)
    if resume:
        accelerator.load_state(folder)
    while loader.epoch < 2:
        for batch in batches:
            inputs, targets = batch.data
            with accelerator.accumulate(model):
                losses = ((model(inputs) - targets) ** 2).mean(1)
                accelerator.backward((losses * batch.loss_weights).sum())
                optimizer.step()
                optimizer.zero_grad()
            if batch.step == 9:
                loader.batch_size = 32
                accelerator.save_state(folder)
    return accelerator.unwrap_model(model).weight.item()


with tempfile.TemporaryDirectory() as folder:
    unbroken, resumed = slope(folder, resume=False), slope(folder, resume=True)

print(f"Slope: {unbroken:.4f}. Resumed after batch 9: {resumed:.4f}")
assert abs(unbroken - 3) < 0.1 and resumed == unbroken
