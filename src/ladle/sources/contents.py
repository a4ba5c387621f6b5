"""Computes the checksums by which a saved state, or another rank, recognises a loader's data."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import Any

from ladle._errors import StateError
from ladle.sources.parts import Part, combined
from ladle.sources.reader import Reader, fingerprint

# The most checksums in a state. With more parts than this, each checksum covers a run of parts.
_MOST_CHECKSUMS = 256


class Contents:
    """The checksums of one source, computed on first use and without reading any file.

    The `Fetcher` owns one. `save` gives the entries for a state, and `check` compares them when a
    state is loaded.
    """

    def __init__(self, source: Reader | None) -> None:
        """`source` is None for a stream, which cannot be recognised."""
        self._source = source

    @cached_property
    def checksum(self) -> int:
        """One checksum over everything that a state records about the data."""
        return combined([self._fingerprint or 0, *self._checksums])

    def save(self) -> dict[str, Any]:
        """Return the entries of a state's `data`, except for the number of samples."""
        return {
            "fingerprint": self._fingerprint,
            "part_count": len(self._parts),
            "parts": list(self._checksums),
        }

    def check(self, saved: Mapping[str, Any], label: str = "The source") -> None:
        """Raise `StateError` unless a state's `data` describes this source, of equal length."""
        if saved["fingerprint"] is None or self._source is None:
            return
        if saved["parts"] and self._parts:
            difference = self._difference(saved["part_count"], saved["parts"])
        else:
            # Compare samples, since one side lists no parts or the state is of version 1.
            same = saved["fingerprint"] == fingerprint(self._source)
            difference = "" if same else "has the same length, but other contents than"
        if difference:
            raise StateError(
                f"{label} {difference} when the state was saved. Build the loader as it was. "
                "If the change is deliberate, set state['data']['fingerprint'] = None."
            )

    @cached_property
    def _parts(self) -> list[Part]:
        return [] if self._source is None else self._source.listed_parts()

    @cached_property
    def _runs(self) -> list[list[Part]]:
        parts, count = self._parts, min(len(self._parts), _MOST_CHECKSUMS)
        cuts = [len(parts) * number // (count or 1) for number in range(count + 1)]
        return [parts[start:stop] for start, stop in pairwise(cuts)]

    @cached_property
    def _checksums(self) -> list[int]:
        return [combined(part.checksum for part in run) for run in self._runs]

    @cached_property
    def _fingerprint(self) -> int | None:
        if any(part.is_file for part in self._parts):
            return combined(self._checksums)
        return None if self._source is None else fingerprint(self._source)

    def _difference(self, count: int, checksums: list[int]) -> str:
        if count != len(self._parts):
            return f"has {len(self._parts)} files or parts, and had {count}"
        for run, own, saved in zip(self._runs, self._checksums, checksums, strict=True):
            if own != saved:
                where = run[0].name if len(run) == 1 else f"one of {run[0].name} to {run[-1].name}"
                return f"has the same length, but other contents in {where} than"
        return ""
