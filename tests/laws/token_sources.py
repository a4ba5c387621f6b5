"""Token files and packed rows, each as one more column beside the samples in rows.py."""

import numpy as np
from support.json_lines import lines
from support.tokens import EOS, by_byte, documents, small_blocks, write_megatron

import ladle
from laws.rows import arrays, folder

LENGTH = 12


def token_files(lengths):
    prefix = folder() / f"tokens-{len(lengths)}-{sum(lengths)}"
    if not prefix.with_suffix(".bin").exists():
        write_megatron(prefix, documents(lengths))
    return ladle.TokenFiles(prefix)


def rows_of_tokens(n):
    if not (path := folder() / f"tokens-{n}.npy").exists():
        np.save(path, documents([3] * n))
    return ladle.TokenFiles(path)


def joined_text(n):
    """Texts of 5 bytes and an end, two to a row."""
    path = folder() / f"texts-{n}.jsonl"
    if not path.exists():
        path.write_bytes(lines({"text": f"{number:05}"} for number in range(2 * n)))
    with small_blocks(3 * LENGTH):
        return ladle.Pack(ladle.Jsonl(path), LENGTH, tokenize=by_byte, eos=EOS)


def fitted_tokens(n):
    """Documents of which two fill each row, or nearly."""
    longer = 7 + np.arange(n) % 4
    return ladle.Pack(token_files([*longer, *(LENGTH - 1 - longer)]), LENGTH, method="fit")


SOURCES = {
    "token files": lambda n: arrays(n) | {"tokens": rows_of_tokens(n)},
    "joined text": lambda n: arrays(n) | {"row": joined_text(n)},
    "fitted tokens": lambda n: arrays(n) | {"row": fitted_tokens(n)},
}
