"""The row `text`: from text in Parquet to shuffled, packed rows, with GPT-2's tokenizer.

A contender takes the files, the tokenizer and a folder for whatever it keeps. It gives a function
whose every call is one epoch of batches.
"""

import tempfile
from array import array
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from ..table import Contender, Table, Target, figure, ratio, versus
from .documents import BATCH, EOS, LENGTH, VOCABULARY, check_pass, lengths, marked

BYTES, FILES, TEXTS_AT_ONCE = 30_000_000, 8, 500


def write(folder):
    """Write text whose words are GPT-2's own, and as frequent as Zipf's law has them."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from huggingface_hub import hf_hub_download

    settings = {"tokenizer": hf_hub_download("openai-community/gpt2", "tokenizer.json")}
    tokenizer, rng = load_tokenizer(settings), np.random.default_rng(0)
    words = tokenizer.decode_batch([[number] for number in range(256, EOS)])
    words = np.array([" .", " ,", *(word for word in words if word.strip().isalpha())], object)
    odds = np.cumsum(1 / np.arange(3, len(words) + 3))
    texts, size = [], 0
    for length in lengths(BYTES // 1000, rng):
        if size < BYTES:
            texts.append("".join(words[odds.searchsorted(rng.random(length) * odds[-1])]))
            size += len(texts[-1].encode())
    (folder / "text").mkdir()
    for number in range(FILES):
        table = pa.table({"text": texts[number::FILES]})
        pq.write_table(table, folder / "text" / f"{number}.parquet", TEXTS_AT_ONCE)
    counts = np.bincount(tokenized(tokenizer, texts), minlength=VOCABULARY)
    np.save(folder / "counts.npy", counts)
    paths = {"folder": str(folder / "text"), "counts": str(folder / "counts.npy")}
    return settings | paths | {"tokens": int(counts.sum())}


def load_tokenizer(settings):
    import tokenizers

    return tokenizers.Tokenizer.from_file(settings["tokenizer"])


def tokenized(tokenizer, texts):
    tokens = array("I")
    for encoding in tokenizer.encode_batch_fast(texts):
        tokens.fromlist(encoding.ids)
        tokens.append(EOS)
    return np.frombuffer(tokens, np.uintc)


def packed(tokenizer, texts):
    """Tokenise and cut rows by hand, which is quicker than any peer's own packing of documents."""
    tokens = tokenized(tokenizer, texts).astype(np.int32)
    return np.pad(tokens, (0, -len(tokens) % LENGTH), constant_values=EOS).reshape(-1, LENGTH)


def read_texts(files):
    import pyarrow.parquet as pq

    return pq.read_table(files)["text"].to_pylist()


def with_tokenizer(files, tokenizer, folder, texts):
    def epoch():
        for start in range(0, len(texts), 2 * TEXTS_AT_ONCE):
            yield tokenized(tokenizer, texts[start : start + 2 * TEXTS_AT_ONCE])

    return epoch


def with_ladle(files, tokenizer, folder):
    import ladle

    options = {"tokenize": tokenizer, "eos": EOS, "pad": EOS, "token_dir": folder}
    return ladle.Loader(
        ladle.Pack(ladle.open(files), LENGTH, **options), BATCH, shuffle=True
    ).__iter__


def with_ladle_stream(files, tokenizer, folder):
    import ladle

    stream = ladle.Stream(
        lambda: (text for file in files for text in read_texts(file)), shuffle_buffer=1000
    )
    pack = ladle.Pack(stream, LENGTH, tokenize=tokenizer, eos=EOS, pad=EOS)
    return ladle.Loader(pack, BATCH).__iter__


def with_datasets(streaming, files, tokenizer, folder):
    import datasets
    import pyarrow as pa

    def pack(table):
        rows = packed(tokenizer, table["text"].to_pylist())
        return pa.table({"rows": pa.FixedSizeListArray.from_arrays(rows.ravel(), LENGTH)})

    options = {"batched": True, "batch_size": TEXTS_AT_ONCE, "remove_columns": ["text"]}
    if streaming:
        texts = datasets.Dataset.from_parquet(files, streaming=True)
    else:
        texts = datasets.Dataset.from_parquet(files, cache_dir=folder)
        options["new_fingerprint"] = "packed"
    rows, rng = texts.with_format("arrow").map(pack, **options), np.random.default_rng(0)

    def epoch():
        if streaming:
            tables = rows.iter(BATCH)
        else:
            turn = rng.permutation(len(rows))
            tables = (rows[ids] for ids in np.split(turn, range(BATCH, len(turn), BATCH)))
        for table in tables:
            yield marked(table["rows"].combine_chunks().flatten().to_numpy().reshape(-1, LENGTH))

    return epoch


def with_grain(files, tokenizer, folder):
    import grain

    texts = (
        grain.MapDataset.source(read_texts(files)).shuffle(0).batch(TEXTS_AT_ONCE, batch_fn=list)
    )
    rows = texts.map(partial(packed, tokenizer)).to_iter_dataset(grain.ReadOptions(2, 2))
    return grain.experimental.RebatchIterDataset(rows, BATCH).map(marked).__iter__


class _ForZephon:
    """The tokenizer with the face that Zephon calls, and no more work than that needs."""

    eos_token_id = pad_token_id = EOS

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, texts, **options):
        return {"input_ids": [own.ids for own in self.tokenizer.encode_batch_fast(list(texts))]}


def with_zephon(files, tokenizer, folder):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    dataset = Dataset.from_path("text", str(Path(files[0]).parent))
    options = {"add_attention_mask": False, "special_tokens": "eos", "return_tensors": "np"}

    def epoch():
        pipeline = (
            Pipeline(StaticMixtureWorkSource([dataset], {"text": 1.0}, chunk_size=1024))
            .tokenize(_ForZephon(tokenizer), field="text", parallelism=2, **options)
            .pack_flat(LENGTH, algorithm="wrap", emit_positions=False)
            .batch(BATCH, drop_last=False)
            .options(
                runner="threads", prefetch_batches=4, deterministic=False, auto_validation="off"
            )
        )
        for batch in pipeline:
            yield marked(batch.to_training(dtype=np.int64)["input_ids"])

    return epoch


def starter(contender, settings, folder):
    """Return the function that builds a contender. Loading the tokenizer is not its work."""
    files = sorted(map(str, Path(settings["folder"]).glob("*.parquet")))
    given = [read_texts(files)] if contender.run is with_tokenizer else []
    return partial(contender.run, files, load_tokenizer(settings), folder, *given)


def check(contender, settings):
    if contender.run is not with_tokenizer:
        with tempfile.TemporaryDirectory() as folder:
            check_pass(starter(contender, settings, folder)()(), np.load(settings["counts"]))


def measure(contender, settings):
    import pyarrow.parquet  # noqa: F401

    def rate(epoch):
        began = perf_counter()
        for _ in epoch():
            pass
        return settings["tokens"] / (perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        start, built = starter(contender, settings, folder), []
        found = {"first_run": rate(lambda: built.append(start()) or built[0]())}
        found["later_epoch"] = rate(built[0])
        # For one that keeps nothing, every run is a first run.
        found["later_run"] = found["first_run"]
        if any(Path(folder).iterdir()):
            start = starter(contender, settings, folder)
            found["later_run"] = rate(lambda: start()())
        return found


PEERS = ["datasets", "grain", "zephon"]


def targets(medians):
    found = [
        versus(medians, "first_run", "tokenizer", ">=", 0.9),
        Target(
            "first run, ladle-stream / tokenizer",
            ratio(medians, "first_run", "ladle-stream", "tokenizer"),
            ">=",
            0.9,
        ),
    ]
    for metric in ("later_epoch", "later_run"):
        best = max(PEERS, key=lambda name: figure(medians, metric, name) or 0)
        found.append(versus(medians, metric, best, ">=", 30))
        found.append(versus(medians, metric, "datasets-map", ">", 1, binding=False))
    return found


TEXT = Table(
    "text",
    f"{BYTES // 10**6} MB of text in {FILES} Parquet files, GPT-2's tokenizer, rows of {LENGTH:,} "
    f"with labels and positions, batch {BATCH}.",
    {
        "ladle": Contender("ladle", "`Pack` over the files", with_ladle),
        "ladle-stream": Contender("ladle", "`Pack` over a `Stream`", with_ladle_stream),
        "tokenizer": Contender("tokenizers", "alone, on texts in memory", with_tokenizer),
        "datasets": Contender(
            "datasets", "streaming, a batched `map` on Arrow", partial(with_datasets, True)
        ),
        "datasets-map": Contender(
            "datasets", "the same `map`, cached on disk", partial(with_datasets, False)
        ),
        "grain": Contender("grain", "a batched `map` on 2 threads, then rebatched", with_grain),
        "zephon": Contender("zephon", "`tokenize` on 2 threads, then `pack_flat`", with_zephon),
    },
    {
        name: f"{name.replace('_', ' ')}, tokens/s"
        for name in ("first_run", "later_epoch", "later_run")
    },
    check,
    measure,
    targets,
    write,
)
