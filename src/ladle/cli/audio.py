"""Summarises audio files for `ladle inspect`, from their headers alone."""

import numpy as np

from ladle._keys import Ids
from ladle.cli.output import Output
from ladle.report.formatting import duration
from ladle.sources.formats.audio.source import AudioReader

_LISTED = 10


def describe_audio(reader: AudioReader, output: Output) -> None:
    frames, rates, channels = reader.headers[reader.headers[:, 1] > 0].T
    if not len(frames):
        output.facts |= {"rates": {}, "channels": {}, "seconds": None}
        return
    by_rate, by_channels = _counted(rates), _counted(channels)
    if len(by_rate) == 1:
        output.add("Rate", f"{rates[0]:,} Hz", rates=by_rate)
    else:
        output.add("Rates", "mixed", f"{_listed(by_rate, ' Hz')}: Audio needs rate=", rates=by_rate)
    if len(by_channels) == 1:
        output.add("Channels", f"{channels[0]:,}", channels=by_channels)
    else:
        output.add("Channels", "mixed", _listed(by_channels, ""), channels=by_channels)
    each = frames / rates
    seconds = {
        "total": float(each.sum()),
        "shortest": float(each.min()),
        "median": float(np.median(each)),
        "longest": float(each.max()),
    }
    total, shortest, median, longest = map(duration, seconds.values())
    working = f"clips of {shortest} to {longest}, with a median of {median}"
    output.add("Duration", total, working, seconds=seconds)


def _counted(values: Ids) -> dict[int, int]:
    """Return how many files have each value, with the commonest first."""
    distinct, counts = np.unique(values, return_counts=True)
    pairs = zip(distinct.tolist(), counts.tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _listed(counts: dict[int, int], unit: str) -> str:
    listed = [f"{value:,}{unit} ({files:,})" for value, files in counts.items()][:_LISTED]
    return ", ".join(listed + [f"and {len(counts) - _LISTED:,} more"] * (len(counts) > _LISTED))
