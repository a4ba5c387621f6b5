"""Audio files, as a source of the samples in rows.py."""

import functools

import numpy as np

import ladle
from laws.table_sources import Widened, new_folder

RATE = 8000


@functools.cache
def clips(n):
    """Each clip is as many frames long as its id, and one more, once it is resampled."""
    import soundfile

    root = new_folder()
    for index in range(n):
        factor, ending = 1 + index % 3, ("wav", "flac")[index % 2]
        silence = np.zeros(factor * (index + 1), np.int16)
        soundfile.write(root / f"{index:05}.{ending}", silence, factor * RATE)
    return root


def audio(n):
    return Widened(ladle.Audio(clips(n), rate=RATE), lambda pair: len(pair[0]) - 1)


SOURCES = {"audio": audio}
