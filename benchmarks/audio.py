"""The row `audio`: clips at mixed rates, resampled to one, bucketed by length and padded.

A contender takes the paths, and gives a function whose every call is one newly shuffled epoch of
`(waveforms, labels)`. A label is the clip's place among the paths. All resample with soxr at its
quality "HQ", and all read the clips' lengths before the clock starts.
"""

import itertools
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .table import Contender, Table, Target, ratio, versus

CLIPS, SHORTEST, LONGEST, BATCH, CORES, RATE = 2000, 1, 8, 32, 2, 16_000
RATES = (8000, 16_000, 22_050, 44_100, 48_000)
PEERS = ("torch", "lhotse")
TOLERANCE, MOST_PADDING = 1e-6, 0.05


def voice(rate, seconds, rng):
    """Return syllables of a gliding pitch over room noise. FLAC halves it, as it does speech."""
    clock = np.arange(rate * seconds) / rate
    phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(1.3 * clock) + 15 * np.sin(7 * clock)) / rate
    tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 17))
    loudness = np.sin(9 * clock).clip(0) * (0.6 + 0.4 * np.sin(0.7 * clock))
    breath, room = rng.standard_normal((2, len(clock)))
    return (2**15 * (loudness * (0.2 * tone + 0.004 * breath) + 0.001 * room)).astype(np.int16)


def write(folder):
    import soundfile

    rng, root = np.random.default_rng(0), folder / "audio"
    voices = {rate: voice(rate, 3 * LONGEST, rng) for rate in RATES}
    root.mkdir()
    for number in range(CLIPS):
        rate = RATES[number % len(RATES)]
        frames = int(rate * rng.uniform(SHORTEST, LONGEST))
        start = rng.integers(len(voices[rate]) - frames)
        path = root / f"{number:04}.{('flac', 'wav')[number % 2]}"
        soundfile.write(path, voices[rate][start : start + frames], rate)
    return {"root": str(root)}


def paths_of(settings):
    return sorted(map(str, Path(settings["root"]).iterdir()))


def by_hand(path):
    import soundfile
    import soxr

    # libsndfile's own conversion to float32 takes several times as long.
    stored, rate = soundfile.read(path, dtype="int16")
    waveform = stored.astype(np.float32)
    waveform *= np.float32(2**-15)
    return waveform if rate == RATE else soxr.resample(waveform, rate, RATE, "HQ")


def padded_in_shared_memory(samples):
    """Pad straight into shared memory, as `default_collate` stacks into it."""
    import torch

    waveforms, labels = zip(*samples, strict=True)
    shape = len(waveforms), max(map(len, waveforms))
    storage = torch.UntypedStorage._new_shared(4 * math.prod(shape))
    batch = torch.empty(0).set_(storage, 0, shape)
    # New shared memory is zero already.
    for row, waveform in zip(batch.numpy(), waveforms, strict=True):
        row[: len(waveform)] = waveform
    return batch, np.array(labels)


class Clips:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return by_hand(self.paths[index]), index

    def batch(self, ids):
        waveforms = [by_hand(self.paths[index]) for index in ids]
        batch = np.zeros((len(ids), max(map(len, waveforms))), np.float32)
        for row, waveform in zip(batch, waveforms, strict=True):
            row[: len(waveform)] = waveform
        return batch, np.array(ids)


class Buckets:
    """Each iteration gives the ids of batches of like length, in a new order."""

    def __init__(self, paths):
        import soundfile

        ids = np.argsort([soundfile.info(path).duration for path in paths])
        self.batches = [batch.tolist() for batch in np.split(ids, range(BATCH, CLIPS, BATCH))]
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return (self.batches[place] for place in self.rng.permutation(len(self.batches)))


def with_ladle(paths):
    import ladle

    clips = ladle.Audio(paths, range(CLIPS), rate=RATE)
    loader = ladle.Loader(clips, BATCH, order=ladle.Buckets(clips.lengths), collate=ladle.Pad())
    return lambda: loader


def with_torch(paths):
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Clips(paths),
        batch_sampler=Buckets(paths),
        collate_fn=padded_in_shared_memory,
        num_workers=CORES,
        persistent_workers=True,
        in_order=False,
    )
    return lambda: loader


def with_lhotse(paths):
    import soxr
    from lhotse import CutSet, Recording, set_current_audio_backend
    from lhotse.augmentation import Resample
    from lhotse.dataset import DynamicBucketingSampler
    from torch.utils.data import DataLoader

    @dataclass
    class Soxr(Resample):
        """Lhotse's own resamplers are of other qualities."""

        def __call__(self, samples, *_):
            rates = self.source_sampling_rate, self.target_sampling_rate
            return soxr.resample(samples[0], *rates, "HQ")[None]

    class Batches:
        # `collate_audio` is slower, as it pads by mixing each cut with silence.
        def __getitem__(self, cuts):
            return padded_in_shared_memory([(cut.load_audio()[0], int(cut.id)) for cut in cuts])

    def cut_of(path):
        stored = recording = Recording.from_file(path)
        if stored.sampling_rate != RATE:
            transforms = [Soxr(stored.sampling_rate, RATE)]
            recording = replace(stored.resample(RATE), transforms=transforms)
        return recording.to_cut()

    # The workers get their cuts pickled, and find this class by its name.
    Soxr.__qualname__, globals()["Soxr"] = "Soxr", Soxr
    set_current_audio_backend("LibsndfileBackend")
    cuts = CutSet.from_cuts(map(cut_of, paths))
    sampler = DynamicBucketingSampler(cuts, max_cuts=BATCH, num_buckets=30, shuffle=True)
    loader = DataLoader(
        Batches(), None, sampler=sampler, num_workers=CORES, persistent_workers=True, in_order=False
    )
    epochs = itertools.count()

    def epoch():
        sampler.set_epoch(next(epochs))
        return loader

    return epoch


def with_bare_threads(paths):
    from concurrent.futures import ThreadPoolExecutor

    pool, buckets = ThreadPoolExecutor(CORES), Buckets(paths)
    return lambda: pool.map(Clips(paths).batch, buckets)


def check(contender, settings):
    import soundfile
    import soxr

    paths, labels, cells = paths_of(settings), [], 0
    for x, y in contender.run(paths)():
        x = np.asarray(x)
        cells += x.size
        if x.dtype != np.float32 or len(x) > BATCH:
            raise RuntimeError(f"A batch holds {len(x)} rows of {x.dtype}.")
        for row, label in zip(x, y.tolist(), strict=True):
            labels.append(label)
            # 7 shares no factor with the numbers of formats and of rates.
            if label % 7 == 0:
                wanted = soxr.resample(*soundfile.read(paths[label], dtype="float32"), RATE, "HQ")
                if np.abs(row - np.pad(wanted, (0, len(row) - len(wanted)))).max() > TOLERANCE:
                    raise RuntimeError(f"{paths[label]} is not as soundfile and soxr give it.")
    if sorted(labels) != list(range(CLIPS)):
        raise RuntimeError("The epoch did not hold each clip once.")
    padding = 1 - RATE * sum(soundfile.info(path).duration for path in paths) / cells
    if padding > MOST_PADDING:
        raise RuntimeError(f"The batches were {padding:.0%} padding.")


def measure(contender, settings):
    """Time whole epochs, since a batch of long clips takes eight times as long as one of short."""

    epoch = contender.run(paths_of(settings))
    for _ in epoch():
        pass
    clips, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < 2:
        clips += sum(len(labels) for _, labels in epoch())
    return {"rate": clips / elapsed}


def targets(medians):
    ratios = [ratio(medians, "rate", "ladle", peer) for peer in PEERS]
    return [
        Target("rate, ladle / the best peer", None if None in ratios else min(ratios), ">=", 1.3),
        *(versus(medians, "rate", name, ">", 1, binding=False) for name in (*PEERS, "bare")),
    ]


AUDIO = Table(
    "audio",
    f"{CLIPS:,} mono clips of {SHORTEST} to {LONGEST} s, half FLAC and half 16-bit WAV, at "
    f"{len(RATES)} rates from 8 to 48 kHz, resampled to 16 kHz, bucketed and padded, "
    f"batch {BATCH}.",
    {
        "ladle": Contender("ladle", "`Audio`, `Buckets` and `Pad`", with_ladle),
        "torch": Contender("torch", "2 workers, soundfile and soxr", with_torch),
        "lhotse": Contender("lhotse", "2 workers, `DynamicBucketingSampler`, soxr", with_lhotse),
        "bare": Contender("soxr", "2 threads, soundfile and soxr", with_bare_threads),
    },
    {"rate": "samples/s"},
    check,
    measure,
    targets,
    write,
)
