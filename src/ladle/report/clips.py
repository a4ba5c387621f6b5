"""Detects audio in a sample, and shows it as a waveform and a player."""

import base64
import io
import os
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle.report.formatting import duration
from ladle.report.markup import Content, field, tag
from ladle.sources.formats.audio import decoding, sndfile
from ladle.sources.formats.audio.encoded import EncodedAudio
from ladle.sources.formats.audio.source import AudioReader
from ladle.sources.formats.audio.track import Waveform
from ladle.sources.formats.tar.source import TarReader
from ladle.sources.reader import Reader

# The page holds this much of each clip, in mono at this rate: about 200 KB.
_SECONDS, _RATE = 10, 16_000
_COLUMNS, _HEIGHT = 200, 48
# A shorter array in an audio sample is more likely a label than a waveform.
_SHORTEST = 1024
_MAGIC = (
    b"RIFF",
    b"RIFX",
    b"RF64",
    b"fLaC",
    b"OggS",
    b"ID3",
    b"\xff\xfb",
    b"\xff\xf3",
    b"\xff\xe3",
)


class Clip:
    """The first seconds of a recording at its own rate, and its total number of frames."""

    def __init__(self, beginning: Waveform, rate: int, frames: int) -> None:
        self.beginning, self.rate, self.frames = beginning[: _SECONDS * rate], rate, frames

    @classmethod
    def of(cls, audio: EncodedAudio) -> "Clip":
        return cls(audio.decode(min(audio.length, _SECONDS * audio.rate)), audio.rate, audio.length)

    def shown(self, name: str) -> Content:
        mono = self.beginning if self.beginning.ndim == 1 else self.beginning.mean(axis=1)
        mono = np.nan_to_num(mono).clip(-1, 1)
        text = f"{duration(self.frames / self.rate)} at {self.rate:,} Hz"
        text += f", of which {_SECONDS} s are shown" * (len(mono) < self.frames)
        if not len(mono):
            return field(name or "audio", text)
        label = f"{name or 'audio'}, {text}"
        drawing = tag(
            "svg",
            tag("polygon", points=_outline(mono)),
            viewBox=f"0 0 {_COLUMNS} {_HEIGHT}",
            preserveAspectRatio="none",
            role="img",
            aria_label=label,
        )
        player = tag("audio", controls="", src=_address(mono, self.rate), aria_label=label)
        return tag("div", drawing, player, class_="clip"), field(name or "audio", text)


def parts_of_file(reader: AudioReader, index: int) -> list[tuple[str, Any]]:
    """Return the parts of an `Audio` sample, of which only the beginning is decoded."""
    parts: list[tuple[str, Any]] = [("", Clip.of(reader.encoded(index)))]
    if reader.labels is not None and reader.classes != [""]:
        label = reader.labels[index]
        parts.append(("label", reader.classes[label] if reader.classes else label))
    return [*parts, ("file", os.path.basename(reader.files[index].path))]


def with_clips(parts: list[tuple[str, Any]], source: Reader) -> list[tuple[str, Any]]:
    """Wrap each audio part in a `Clip`. Arrays count only if `source` decodes audio at one rate."""
    rates = {leaf.rate for leaf in source.leaves() if isinstance(leaf, (AudioReader, TarReader))}
    rate = rates.pop() if len(rates) == 1 else None
    return [(name, _as_clip(value, rate) or value) for name, value in parts]


def _as_clip(value: Any, rate: int | None) -> Clip | None:
    if isinstance(value, EncodedAudio):
        return Clip.of(value)
    if isinstance(value, bytes) and value.startswith(_MAGIC):
        try:
            return Clip.of(EncodedAudio(value, rate="stored"))
        except (FormatError, ImportError):
            return None
    if rate and isinstance(value, np.ndarray) and value.dtype == np.float32:
        is_waveform = value.ndim == 1 or (value.ndim == 2 and value.shape[1] <= 2)
        return Clip(value, rate, len(value)) if is_waveform and len(value) >= _SHORTEST else None
    return None


def _outline(mono: Waveform) -> str:
    """Return the corners of a shape that spans the least and the greatest value of each column."""
    starts = np.arange(_COLUMNS + 1) * (len(mono) - 1) // _COLUMNS
    middle = _HEIGHT / 2
    # Half a unit more keeps silence visible.
    tops = middle * (1 - np.maximum.reduceat(mono, starts)) - 0.5
    bottoms = middle * (1 - np.minimum.reduceat(mono, starts)) + 0.5
    corners = [*enumerate(tops.tolist()), *reversed([*enumerate(bottoms.tolist())])]
    return " ".join(f"{x},{y:.1f}" for x, y in corners)


def _address(mono: Waveform, rate: int) -> str:
    """Return a `data:` address that holds the audio as FLAC."""
    stream = io.BytesIO()
    sndfile.soundfile().write(stream, decoding.resampled(mono, rate, _RATE), _RATE, format="FLAC")
    return f"data:audio/flac;base64,{base64.b64encode(stream.getvalue()).decode()}"
