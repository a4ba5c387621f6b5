"""The law Own share: under Stripes a rank decodes its own blocks, once a pass, and no others."""

import functools
import gzip
import math
import pickle
import threading
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.arrow_files import write_arrow
from support.effort import examples
from support.json_lines import lines, zstd
from support.prefetch import finish_prefetching
from support.records import records, tar

import ladle
from ladle.sources.adapt import as_reader
from ladle.sources.blocks.record_files import RecordFiles
from ladle.sources.formats.arrow.source import ArrowReader
from ladle.sources.formats.csv.source import CsvReader
from ladle.sources.formats.npy import NpyReader
from ladle.sources.formats.parquet.source import ParquetReader
from laws.rows import folder
from laws.test_composition import WRAPPERS, Wrapped

BLOCKS = 96
LENGTHS = np.random.default_rng(0).integers(14, 19, BLOCKS)
STARTS = np.append(0, LENGTHS.cumsum())
# For each ending, the bytes of a decoded row, the method that decodes a block, and some options.
FORMATS = {
    "parquet": (8, ParquetReader, "decode", {}),
    "arrow": (8, ArrowReader, "decode", {}),
    "jsonl.zst": (13, RecordFiles, "_decode", {}),
    "csv": (8, CsvReader, "decode", {}),
    "npz": (8, NpyReader, "decode", {}),
    "tfrecord.gz": (32, RecordFiles, "_decode", {}),
    "tar.gz": (1024, RecordFiles, "_decode", {"fields": {"id": "id"}}),
}


@functools.cache
def files():
    (root := folder() / "own-share").mkdir()
    for number, ids in enumerate(np.split(np.arange(STARTS[-1]), STARTS[1:-1])):
        name, listed = root / f"{number:02}", ids.tolist()
        pq.write_table(pa.table({"id": ids}), f"{name}.parquet")
        write_arrow(f"{name}.arrow", pa.table({"id": ids}), compression="zstd")
        name.with_suffix(".jsonl.zst").write_bytes(zstd(lines({"id": own} for own in listed)))
        np.savez_compressed(f"{name}.npz", id=ids)
        name.with_suffix(".csv").write_text("\n".join(["id", *map(str, listed)]))
        packed = {
            ".tfrecord.gz": records({"id": index} for index in listed),
            ".tar.gz": tar((f"{index}.id", b"%d" % index) for index in listed),
        }
        for ending, data in packed.items():
            name.with_suffix(ending).write_bytes(gzip.compress(data))
    return root


@functools.cache
def opened(ending, blocks_in_window):
    row_bytes, _, _, options = FORMATS[ending]
    window = f"{16 * row_bytes * blocks_in_window}B"
    return pickle.dumps(ladle.open(files() / f"*.{ending}", shuffle_window=window, **options))


@pytest.fixture
def decodes(monkeypatch):
    """Count the decodings of each block, over all readers."""
    counts, lock = Counter(), threading.Lock()

    def counted(decode):
        def count_and_decode(reader, block):
            with lock:
                counts[block] += 1
            return decode(reader, block)

        return count_and_decode

    for kind, name in {own[1:3] for own in FORMATS.values()}:
        monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    return counts


def blocks_of(ids):
    return STARTS.searchsorted(ids, "right") - 1


@pytest.mark.parametrize("ending", FORMATS)
@pytest.mark.parametrize("workers", [0, ladle.Threads(2, prefetch="1B")], ids=["inline", "threads"])
def test_own_share(ending, workers, decodes):
    @seed(f"{ending} {workers}")
    @settings(max_examples=examples(8))
    @given(st.data())
    def holds(data):
        count = data.draw(st.sampled_from([4, 2, 8, 6]))
        ranks = data.draw(st.sampled_from([own for own in (2, 4, 3, 8) if count % own == 0]))
        options = data.draw(st.sampled_from([{}, {"shuffle": False}, {"reshuffle": "within"}]))
        name = data.draw(st.sampled_from(["none", *WRAPPERS]))
        echo = data.draw(st.sampled_from([None, None, 2, 2.5]))
        sizes = data.draw(st.lists(st.integers(8, 24), min_size=1, max_size=3))
        rank, key = data.draw(st.integers(0, ranks - 1)), data.draw(st.integers(0, 999))
        saved = opened(ending, data.draw(st.sampled_from([24, 4, 1000])))
        wrap = WRAPPERS.get(name, lambda make: Wrapped(make()))
        made = []
        source, inner, _ = wrap(lambda: made.append(pickle.loads(saved)) or made[-1])
        readers = len(made)
        loader = ladle.Loader(
            source,
            global_batch_size=24,
            order=ladle.Stripes(count, **options),
            echo=echo and ladle.Echo(echo, buffer=96),
            workers=workers,
            shard=ladle.Shard(rank, ranks),
            seed=key,
        )
        finish_prefetching()
        decodes.clear()
        used, left = set(), len(as_reader(source) if "mix" not in name else source) * (echo or 1)
        with loader:
            for batch in loader.batches():
                used.update(blocks_of(inner(batch.data)["id"][batch.mask]).tolist())
                loader.global_batch_size = sizes[batch.step % len(sizes)]
                # Stop before the workers read on into the next pass.
                if workers and (left := left - ranks * len(batch)) < 400:
                    break
        finish_prefetching()
        # A stripe may begin and end within a block. Padding and echo's last few loads may stray.
        stripes = count // ranks
        strays = len(sizes) + stripes * math.ceil(echo or 0)
        assert decodes.total() <= readers * (1.05 * BLOCKS / ranks + 2 * stripes) + strays
        if readers == 1 and not workers:
            assert used <= set(decodes)
            assert decodes.total() <= len(used) + stripes + strays

    holds()
