"""Language models under DDP on two gloo processes. In the last batch, one has only padding."""

import os
from pathlib import Path

import numpy as np
import torch.distributed as dist
from support import language_models as lm
from support import transformers_kit as kit
from support.forked_ranks import on_forked_ranks

import ladle

NAMES = "gpt2", "t5"


def check(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    for name in NAMES:
        samples = lm.samples_of(name)
        expected, losses = lm.trained_by_hand(name, (samples[:8], samples[8:]))
        for records, row_losses in ((False, None), (True, None), (True, lm.token_losses(name))):
            ledger, model = ladle.Ledger(lm.N) if records else None, lm.model_of(name)
            extra = {"ledger": ledger, "row_losses": row_losses}
            loader = lm.loader_of(name, 2)
            trainer = lm.trainer_of("out", model, loader, extra, gradient_accumulation_steps=2)
            # Before training, which must still join the gradients of the ranks.
            loss = trainer.evaluate(lm.loader_of(name, 4))["eval_loss"]
            np.testing.assert_allclose(loss, lm.mean_loss(name, samples), rtol=2e-6)
            trainer.train()
            np.testing.assert_allclose(kit.weights(model), expected, atol=2e-6)
            if records:
                ledger.merge()
                np.testing.assert_allclose(ledger.last_loss, losses, rtol=2e-6)


if __name__ == "__main__":
    # Imported once, before the fork.
    _ = kit.transformers.GPT2LMHeadModel, kit.transformers.T5ForConditionalGeneration
    on_forked_ranks(2, check)
    print("passed")
