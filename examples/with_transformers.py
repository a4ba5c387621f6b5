"""Teach a tiny language model to count, with a growing batch size, and resume from a checkpoint.

Needs transformers and accelerate. Nothing is downloaded.
"""

import tempfile

import transformers

import ladle
import ladle.transformers

counts = [list(range(start, start + length)) for start in range(20) for length in range(3, 11)]
train, validation = ladle.split([{"input_ids": row, "labels": row} for row in counts], [0.8, 0.2])
pad = ladle.Pad({"labels": -100}, mask=True)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
)


class Grow(transformers.TrainerCallback):
    def __init__(self, loader):
        self.loader = loader

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 10:
            self.loader.batch_size = 16


def final_loss(folder, checkpoint=None):
    loader = ladle.Loader(train, 8, shuffle=True, collate=pad)
    trainer = ladle.transformers.Trainer(
        model_init=lambda: transformers.LlamaForCausalLM(config),
        args=transformers.TrainingArguments(
            folder, num_train_epochs=3, learning_rate=0.05, save_steps=15, report_to="none"
        ),
        train_dataset=loader,
        eval_dataset=ladle.Loader(validation, 32, collate=pad),
        callbacks=[Grow(loader)],
    )
    trainer.train(checkpoint)
    return trainer.evaluate()["eval_loss"]


with tempfile.TemporaryDirectory() as folder:
    unbroken = final_loss(folder)
    resumed = final_loss(folder, f"{folder}/checkpoint-15")

print(f"Validation loss: {unbroken:.4f}. Resumed from step 15: {resumed:.4f}")
assert unbroken < 1 and abs(resumed - unbroken) < 1e-4
