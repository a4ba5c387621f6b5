"""Pretrains a tiny language model from raw text, and goes on with any ranks after it is killed.

torchrun --nproc-per-node=3 examples/pretrain.py run    # kill it
torchrun --nproc-per-node=2 examples/pretrain.py run

The text is Python's own: its language reference as prose, and some of its library as code.
"""

import gc
import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn

import ladle
import ladle.torch

LENGTH, EOS, WIDTH, HEADS = 64, 256, 32, 2


def write_corpora(folder):
    modules = map(import_module, ["ast", "calendar", "shutil", "statistics"])
    functions = [own for one in modules for own in vars(one).values() if inspect.isfunction(own)]
    corpora = {
        "prose": [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")],
        "code": [
            inspect.getsource(own) for own in functions if os.path.exists(inspect.getfile(own))
        ],
    }
    for name, texts in corpora.items():
        for number in range(4):
            if not (path := folder / f"{name}-{number}.jsonl").exists():
                path.write_text(
                    "".join(json.dumps({"text": own}) + "\n" for own in texts[number::4])
                )


def tokenize(texts):
    """Each byte is a token. A Hugging Face tokenizer can take this function's place."""
    return [list(text.encode()) for text in texts]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(EOS + 1, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0, batch_first=True)
        self.head = nn.Linear(WIDTH, EOS + 1)

    def forward(self, data):
        # A token attends to the earlier ones of its own document.
        documents = data["document_ids"]
        allowed = (documents[:, :, None] == documents[:, None, :]).tril()
        hidden = self.tokens(data["input_ids"]) + self.positions(data["position_ids"])
        return self.head(self.layer(hidden, ~allowed.repeat_interleave(HEADS, 0)))


def token_losses(model, micro):
    logits, labels = model(micro.data)[:, :-1], micro.data["labels"][:, 1:]
    return nn.functional.cross_entropy(logits.mT, labels, reduction="none"), labels != -100


def make_loader(folder, tokenize=tokenize):
    def text(name):
        documents = ladle.open(folder / f"{name}-*.jsonl")
        return ladle.Pack(
            documents, LENGTH, tokenize=tokenize, eos=EOS, token_dir=folder / "tokens"
        )

    mix = ladle.Mix({"prose": text("prose"), "code": text("code")}, {"prose": 0.75, "code": 0.25})
    # A global size and a fixed number of stripes keep the steps the same under any ranks.
    size = ladle.Ramp(12, 48, samples=600, multiple_of=12)
    return ladle.Loader(mix, global_batch_size=size, order=ladle.Stripes(6), to="torch")


def train(folder, steps=100, tokenize=tokenize):
    several = dist.is_initialized()
    is_first, path = not several or dist.get_rank() == 0, folder / "checkpoint.pt"
    if is_first:
        folder.mkdir(exist_ok=True)
        write_corpora(folder)
    if several:
        dist.barrier()

    torch.manual_seed(0)
    plain, loader = Model().double(), make_loader(folder, tokenize)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    parts = {"model": plain, "optimizer": optimizer, "loader": loader}
    if path.exists():
        for name, state in torch.load(path).items():
            parts[name].load_state_dict(state)

    model = nn.parallel.DistributedDataParallel(plain) if several else plain
    for batch in loader.batches():
        if batch.step >= steps:
            break
        step = ladle.torch.accumulate(model, batch, token_losses, 16, reduction="tokens")
        optimizer.step()
        if batch.step % 5 == 4 and is_first:
            # One file, replaced at once, so that no kill can part the model from its loader.
            torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}~")
            os.replace(f"{path}~", path)
            print(f"Step {batch.step}: loss {step.loss:.3f}, {loader.global_batch_size} rows")
    return plain


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(Path(sys.argv[1]))
    if dist.is_initialized():
        gc.collect()  # While a DDP model lives, the group's threads do, and may abort the exit.
        dist.destroy_process_group()
