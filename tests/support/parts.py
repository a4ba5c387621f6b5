"""A loader over a stream in parts, which the ranks of a test and the test itself both build."""

import ladle
from support import Counting


def _read(part):
    return Counting(150 + part, lambda number: 1000 * part + number)


def loader_in_parts(**options):
    stream = ladle.Stream(_read, parts=4, shuffle_buffer=16)
    return ladle.Loader(stream, global_batch_size=48, epoch_length=ladle.Steps(40), **options)
