"""The row `text-memory`: what a Pack holds for each document, from 1 million to 10 million."""

import gc
import multiprocessing
import os
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from ..table import Contender, Table, Target, figure
from .documents import EOS, LENGTH

FILES, DOCUMENTS, LONGEST = 10, 10**6, 24


def write(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    lengths = np.random.default_rng(0).integers(1, LONGEST, DOCUMENTS)
    tokens = np.ones(lengths.sum(), np.uint16)
    tokens[lengths.cumsum() - 1] = EOS
    texts = ["a" * length for length in lengths.tolist()]
    for number in range(FILES):
        tokens.tofile(folder / f"{number}.bin")
        pq.write_table(pa.table({"text": texts}), folder / f"{number}.parquet", 50_000)
        (folder / f"{number}.jsonl").write_text("".join(f'{{"text": "{own}"}}\n' for own in texts))
    return {"folder": str(folder)}


def tokenize(texts):
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def held(ending, files, folder):
    """Return the bytes after a first, shuffled pass, and their peak. Mapped files do not count."""
    os.environ["LADLE_CACHE_DIR"] = f"{folder}/cache-{files}"
    import ladle

    process, peak, done = psutil.Process(), [0], threading.Event()

    def own():
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], own())

    threading.Thread(target=watch, daemon=True).start()
    paths = [Path(folder, f"{number}.{ending}") for number in range(files)]
    if ending == "bin":
        pack = ladle.Pack(ladle.TokenFiles(paths, dtype="uint16", eos=EOS), LENGTH)
    else:
        pack = ladle.Pack(ladle.open(paths), LENGTH, tokenize=tokenize, eos=EOS)
    for _ in ladle.Loader(pack, 16, shuffle=True):
        pass
    gc.collect()
    done.set()
    return own(), max(peak[0], own())


def measure(contender, settings):
    found = []
    for files in (1, FILES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(held, contender.run(), files, settings["folder"]).result())
    after, peak = np.diff(found, axis=0)[0] / ((FILES - 1) * DOCUMENTS)
    return {"million": found[0][0] / 2**20, "after": after, "peak": peak}


MEMORY = Table(
    "text-memory",
    "Memory with 1 million short documents, and its growth up to 10 million: after a first pass, "
    "and at the peak.",
    {
        "ladle": Contender("ladle", "`TokenFiles`", lambda: "bin"),
        "ladle-parquet": Contender("ladle", "text in Parquet", lambda: "parquet"),
        "ladle-jsonl": Contender("ladle", "text in JSON Lines", lambda: "jsonl"),
    },
    {"million": "MiB at 1 million", "after": "bytes a document", "peak": "the same at the peak"},
    lambda contender, settings: None,
    measure,
    lambda medians: [
        Target(f"bytes a document, {name}", figure(medians, "peak", name), "<=", 64, binding=False)
        for name in MEMORY.contenders
    ],
    write,
    exact=True,
)
