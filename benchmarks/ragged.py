"""The row `ragged`: shuffled, padded batches from a Parquet column of lists.

A contender takes the file and gives a function whose every call is one newly shuffled epoch, of
`(tokens, label)` batches. Tokens are never 0, which pads them.
"""

import itertools
import math
import tempfile

import numpy as np

from . import consumer
from .table import Contender, Table, versus

ROWS, BATCH, SHORTEST, LONGEST = 200_000, 256, 8, 127


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = np.random.default_rng(0)
    offsets = np.append(0, rng.integers(SHORTEST, LONGEST + 1, ROWS).cumsum()).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, rng.integers(1, 50_000, offsets[-1], np.int32))
    table = pa.table({"input_ids": tokens, "label": rng.integers(10, size=ROWS)})
    pq.write_table(table, folder / "ragged.parquet", row_group_size=20_000)
    return {"path": str(folder / "ragged.parquet")}


def columns(path):
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    tokens = table["input_ids"].combine_chunks()
    return tokens.values.to_numpy(), tokens.offsets.to_numpy(), table["label"].to_numpy()


def with_ladle(path):
    import ladle

    loader = ladle.Loader(ladle.Parquet(path), BATCH, shuffle=True, collate=ladle.Pad())
    return lambda: ((data["input_ids"], data["label"]) for data in loader)


def with_numpy(path):
    (values, offsets, labels), rng = columns(path), np.random.default_rng(0)
    starts, lengths = offsets[:-1].astype(np.int64), np.diff(offsets)

    def epoch():
        for ids in np.split(rng.permutation(ROWS), range(BATCH, ROWS, BATCH)):
            own = lengths.take(ids)
            places = np.arange(own.max())
            tokens = values.take(starts.take(ids)[:, None] + places, mode="clip")
            tokens *= places < own[:, None]
            yield tokens, labels.take(ids)

    return epoch


def with_datasets(path):
    import datasets
    import tokenizers
    import transformers

    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>")
    tokenizer.model_input_names = ["input_ids"]
    pad = transformers.DataCollatorWithPadding(tokenizer, return_tensors="np")
    with tempfile.TemporaryDirectory() as folder:
        dataset = datasets.Dataset.from_parquet(path, cache_dir=folder, keep_in_memory=True)
    rng = np.random.default_rng(0)

    def epoch():
        # A whole batch is read in one call, and padded as a dict of columns.
        for ids in np.split(rng.permutation(ROWS), range(BATCH, ROWS, BATCH)):
            data = pad(dataset[ids])
            yield data["input_ids"], data["labels"]

    return epoch


def check(contender, settings):
    def padded(tokens):
        return np.pad(np.asarray(tokens, np.int32), [(0, 0), (0, LONGEST - tokens.shape[1])])

    values, offsets, labels = columns(settings["path"])
    rows = (padded(values[None, start:stop])[0] for start, stop in itertools.pairwise(offsets))
    batches = ((padded(tokens), label) for tokens, label in contender.run(settings["path"])())
    consumer.check_epoch(batches, zip(rows, labels.tolist(), strict=True), sizes={BATCH})


def measure(contender, settings):
    epoch = contender.run(settings["path"])
    batches = itertools.chain.from_iterable(epoch() for _ in itertools.count())
    steps = math.ceil(ROWS / BATCH)
    return consumer.steady_rate(batches, warm_up=0.5, seconds=1.5, epoch_steps=steps)


RAGGED = Table(
    "ragged",
    f"{ROWS:,} rows of Parquet, each {SHORTEST} to {LONGEST} int32 and a label, shuffled, padded, "
    f"batch {BATCH}.",
    {
        "ladle": Contender("ladle", "`collate=Pad()`", with_ladle),
        "numpy": Contender("numpy", "by hand: one `take` and a mask", with_numpy),
        "datasets": Contender("datasets", "`DataCollatorWithPadding`", with_datasets),
    },
    {"rate": "samples/s"},
    check,
    measure,
    lambda medians: [
        versus(medians, "rate", "numpy", ">=", 1.5),
        versus(medians, "rate", "datasets", ">", 1, binding=False),
    ],
    write,
)
