"""The row `tokens`: from files of uint16 tokens to shuffled rows with labels and positions.

A contender takes the files' prefix, and gives a function whose every call is one epoch of batches.
"""

import itertools
import struct
import tempfile
from types import SimpleNamespace

import numpy as np

from .. import consumer
from ..table import Contender, Table, figure, versus
from .documents import BATCH, EOS, LENGTH, VOCABULARY, check_pass, lengths, marked

DOCUMENTS = 100_000


def write(folder):
    """Write a .bin file in which each document ends in EOS, and Megatron's index of it."""
    rng = np.random.default_rng(0)
    own = lengths(DOCUMENTS, rng)
    tokens, ends = rng.integers(EOS, size=own.sum(), dtype=np.uint16), own.cumsum()
    tokens[ends - 1] = EOS
    tokens.tofile(folder / "tokens.bin")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, DOCUMENTS, DOCUMENTS + 1)
    arrays = own.astype("<i4"), 2 * (ends - own), np.arange(DOCUMENTS + 1)
    (folder / "tokens.idx").write_bytes(head + b"".join(array.tobytes() for array in arrays))
    return {"prefix": str(folder / "tokens"), "tokens": len(tokens)}


def with_ladle(prefix):
    import ladle

    pack = ladle.Pack(ladle.TokenFiles(prefix), LENGTH, pad=EOS)
    return ladle.Loader(pack, BATCH, shuffle=True).__iter__


def with_numpy(prefix):
    tokens, rng = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r")), np.random.default_rng(0)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)

    def epoch():
        turn = rng.permutation(len(rows))
        for start in range(0, len(turn), BATCH):
            yield marked(rows.take(turn[start : start + BATCH], axis=0))

    return epoch


def with_numpy_loop(prefix):
    tokens, rng = np.asarray(np.memmap(f"{prefix}.bin", np.uint16, "r")), np.random.default_rng(0)
    counting = np.arange(LENGTH)

    def epoch():
        turn = rng.permutation(len(tokens) // LENGTH) * LENGTH
        for start in range(0, len(turn), BATCH):
            firsts = turn[start : start + BATCH].tolist()
            rows, labels, positions = np.empty((3, len(firsts), LENGTH), np.int64)
            for row, first in enumerate(firsts):
                rows[row] = labels[row] = own = tokens[first : first + LENGTH]
                begins = [0, *((own[:-1] == EOS).nonzero()[0] + 1).tolist(), LENGTH]
                for begin, end in itertools.pairwise(begins):
                    labels[row, begin], positions[row, begin:end] = -100, counting[: end - begin]
            yield {"input_ids": rows, "labels": labels, "position_ids": positions}

    return epoch


def with_megatron(workers, prefix):
    import torch
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=tempfile.mkdtemp(dir=prefix.rpartition("/")[0]),
        tokenizer=SimpleNamespace(eod=EOS, vocab_size=VOCABULARY, unique_identifiers={}),
        reset_position_ids=True,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents = np.arange(DOCUMENTS, dtype=np.int32)
    rows = GPTDataset(IndexedDataset(prefix), prefix, documents, None, Split.train, config)
    loader = torch.utils.data.DataLoader(
        rows, BATCH, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: (batch | {"input_ids": batch["tokens"]} for batch in loader)


def check(contender, settings):
    expected = np.bincount(np.fromfile(f"{settings['prefix']}.bin", np.uint16))
    check_pass(contender.run(settings["prefix"])(), expected)


def measure(contender, settings):
    epoch = contender.run(settings["prefix"])
    batches = ((batch, batch["labels"]) for _ in itertools.count() for batch in epoch())
    rate = consumer.steady_rate(batches, warm_up=0.5, seconds=1.5)["rate"]
    return {"rate": rate * LENGTH}


def targets(medians):
    best = max(list(TOKENS.contenders)[1:], key=lambda name: figure(medians, "rate", name) or 0)
    return [versus(medians, "rate", best, ">=", 3)]


TOKENS = Table(
    "tokens",
    f"{DOCUMENTS:,} documents as uint16, shuffled rows of {LENGTH:,} with labels and positions, "
    f"batch {BATCH}.",
    {
        "ladle": Contender("ladle", "`Pack(TokenFiles(...))`", with_ladle),
        "numpy": Contender("numpy", "a memory map, a whole batch at a time", with_numpy),
        "numpy-loop": Contender("numpy", "a memory map, a row at a time", with_numpy_loop),
        "megatron": Contender(
            "megatron", "`GPTDataset`, no workers", lambda prefix: with_megatron(0, prefix)
        ),
        "megatron-2": Contender(
            "megatron", "`GPTDataset`, 2 workers", lambda prefix: with_megatron(2, prefix)
        ),
    },
    {"rate": "tokens/s"},
    check,
    measure,
    targets,
    write,
)
