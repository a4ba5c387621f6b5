"""Documents, tokenizers and token files for the tests of packing."""

import json
import os
import signal
import struct
import time
from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

EOS = 1


def documents(lengths, seed=0, most=300):
    """Random tokens, none of which is 0 or EOS."""
    rng = np.random.default_rng(seed)
    return [rng.integers(2, most, length) for length in lengths]


def texts(count, seed=0):
    rng = np.random.default_rng(seed)
    words = np.array(["ladle", "soup", "é", "pot", "a", "of", "the", "🍲"])
    return [f"{n} " + " ".join(rng.choice(words, rng.integers(12))) for n in range(count)]


def by_byte(batch, shift=2):
    return [[shift + byte for byte in text.encode()] for text in batch]


class Logged:
    """`by_byte`, which notes each text in a file for its process, and may take its time."""

    def __init__(self, folder, pause=0.0, fails_at=None, kills_at=None, shift=2):
        self.shift = shift
        self.folder, self.pause, self.fails_at, self.kills_at = folder, pause, fails_at, kills_at

    def cache_key(self):
        return 1

    def __call__(self, batch):
        if self.fails_at in batch:
            raise KeyboardInterrupt
        if self.kills_at in batch:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(self.pause)
        with open(f"{self.folder}/{os.getpid()}.log", "a") as log:
            log.writelines(json.dumps(text) + "\n" for text in batch)
        return by_byte(batch, self.shift)

    def seen(self):
        """Return and forget the texts that each process has tokenised."""
        logs = list(self.folder.glob("*.log"))
        found = [list(map(json.loads, log.read_text().splitlines())) for log in logs]
        for log in logs:
            log.unlink()
        return found


def write_megatron(prefix, sequences, firsts=None, dtype="<u2"):
    """Write a .bin and its .idx. `firsts` has the first sequence of each document."""
    lengths = np.array(list(map(len, sequences)), "<i4")
    firsts = np.array([*(range(len(lengths)) if firsts is None else firsts), len(lengths)], "<i8")
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * np.dtype(dtype).itemsize
    code = {"<u2": 8, "<i4": 4}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(firsts))
    with open(f"{prefix}.idx", "wb") as file:
        file.write(head + lengths.tobytes() + pointers.tobytes() + firsts.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(f"{prefix}.bin")


@contextmanager
def small_blocks(tokens):
    """Make blocks and groups so small that a few documents fill several."""
    from ladle.packing import layout, stream

    sizes = {"JOINED_TOKENS": tokens, "FITTED_TOKENS": tokens, "FITTED_ROWS": range(1, 99)}
    with patch.multiple(layout, **sizes), patch.multiple(stream, FIRST_ROWS=1, _READ_AT_ONCE=2):
        yield


def segments_in(rows, pad=0):
    """Check the marks of some rows, and return each document's segments of tokens, in order."""
    found = defaultdict(list)
    for row in rows:
        assert all(row[name].dtype == np.int64 for name in list(row)[:4])
        starts = np.flatnonzero(row["position_ids"] == 0)
        assert starts[0] == 0
        for start, stop in zip(starts, [*starts[1:], len(row["input_ids"])], strict=True):
            own = {name: values[start:stop].tolist() for name, values in row.items()}
            (document,) = set(own["document_ids"])
            assert own["position_ids"] == list(range(stop - start))
            if document < 0:
                assert stop == len(row["input_ids"])
                assert (set(own["input_ids"]), set(own["labels"])) == ({pad}, {-100})
            else:
                assert own["labels"] == [-100, *own["input_ids"][1:]]
                found[document].append(own["input_ids"])
    return found


def whole_documents(rows):
    """Return the tokens of each document, from rows that are joined and in order."""
    return {key: sum(parts, []) for key, parts in segments_in(rows).items()}  # noqa: RUF017


def rows_of(batches):
    return [
        dict(zip(data, row, strict=True))
        for data in batches
        for row in zip(*data.values(), strict=True)
    ]
