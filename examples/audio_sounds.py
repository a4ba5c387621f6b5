"""Tell four kinds of sound apart, from random excerpts of files in mixed formats and rates.

The program synthesises its data. It trains on half a second of each clip, from a new place every
epoch, and tests on whole clips that are bucketed by length and padded. Needs torch and the extra
`audio`.
"""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch

import ladle

RATE, EXCERPT, WINDOW = 8000, 4000, 128

SOUNDS = {
    "buzz": lambda cycles, rng: 2 * (cycles % 1) - 1,
    "hiss": lambda cycles, rng: rng.uniform(-1, 1, len(cycles)),
    "hum": lambda cycles, rng: np.sin(2 * np.pi * cycles),
    "whistle": lambda cycles, rng: np.sin(16 * np.pi * cycles),
}


def synthesise(root, rng):
    for name, sound in SOUNDS.items():
        (root / name).mkdir()
        for number in range(25):
            rate = int(rng.choice([8000, 16_000, 22_050]))
            cycles = rng.uniform(120, 300) * np.arange(int(rate * rng.uniform(0.6, 2))) / rate
            waveform = rng.uniform(0.1, 0.6) * sound(cycles, rng) + rng.normal(0, 0.02, len(cycles))
            soundfile.write(root / name / f"{number}.{rng.choice(['wav', 'flac'])}", waveform, rate)


def excerpt(sample, rng):
    audio, label = sample
    return audio.random_crop(EXCERPT, rng), label


def spectrum(waveforms):
    """Return each row's log spectrum, less its mean. Padding adds no power to it."""
    windows = waveforms.unfold(1, WINDOW, WINDOW // 2) * torch.hann_window(WINDOW)
    power = torch.fft.rfft(windows).abs().square().sum(dim=1).log()
    return power - power.mean(dim=1, keepdim=True)


torch.manual_seed(0)
model = torch.nn.Linear(WINDOW // 2 + 1, len(SOUNDS))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)

with tempfile.TemporaryDirectory() as folder:
    synthesise(Path(folder), np.random.default_rng(0))
    encoded, whole = (ladle.Audio(folder, rate=RATE, decode=decode) for decode in (False, True))
    # One seed gives both sources the same split.
    train, _ = ladle.split(encoded, [0.8, 0.2], stratify=whole.labels)
    _, test = ladle.split(whole, [0.8, 0.2], stratify=whole.labels)

    options = {"augment": excerpt, "workers": ladle.Threads(2), "to": "torch"}
    with ladle.Loader(train, 16, shuffle=True, **options) as loader:
        for _ in range(8):
            for waveforms, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(spectrum(waveforms)), labels).backward()
                optimizer.step()

    # A batch holds at most 10 seconds, with its padding.
    options = {"order": ladle.Buckets(test.lengths), "collate": ladle.Pad()}
    with ladle.Loader(test, ladle.Tokens(10 * RATE), to="torch", **options) as loader:
        right = sum(int((model(spectrum(x)).argmax(dim=1) == y).sum()) for x, y in loader)

print(f"Test accuracy on {len(test)} clips of {', '.join(whole.classes)}: {right / len(test):.0%}")
assert right >= 0.9 * len(test)
