"""Builds the index of a TFRecord file in one scan: its records, damage and features."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ladle.sources.blocks.extents import EXTENT, REMEDY, Extents
from ladle.sources.blocks.scan import Scan
from ladle.sources.formats.tfrecord import fallback, kernel
from ladle.sources.formats.tfrecord.fallback import FRAMING, HEADER
from ladle.sources.io.deflate import describe_start, starts_as
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index

KIND = "tfrecord-1"
MOST_FEATURES = 10_000
BAD_CHECKSUM = f"a record does not match its checksum. {REMEDY}"

Key = tuple[int, str]  # the section and name of a feature


class FeatureCounts(NamedTuple):
    """Counts of one feature's kinds and lengths over some records. See `fallback.TALLY`."""

    bytes_votes: int = 0
    float_votes: int = 0
    int_votes: int = 0
    kind: int = fallback.NO_KIND
    gaps: int = 0
    low: int = 2**63 - 1
    high: int = -1
    fewest_steps: int = 2**63 - 1
    most_steps: int = 0

    def plus(self, other: "FeatureCounts") -> "FeatureCounts":
        return FeatureCounts(*(join(pair) for join, *pair in zip(_JOINS, self, other, strict=True)))


_JOINS: tuple[Callable[[list[int]], int], ...] = (sum, sum, sum, max, sum, min, max, min, max)


class Survey:
    """The features of well-formed records, and how many of those there are."""

    def __init__(self) -> None:
        self.tallies: dict[Key, FeatureCounts] = {}
        self.records = 0

    def add(self, tallies: dict[Key, FeatureCounts], records: int) -> None:
        for key in self.tallies.keys() | tallies.keys():
            before = self.tallies.get(key) or _absent(key, self.records)
            self.tallies[key] = before.plus(tallies.get(key) or _absent(key, records))
        self.records += records

    @classmethod
    def of(cls, found: Iterable[Index]) -> "Survey":
        survey = cls()
        for index in found:
            listed = index.facts["features"]
            tallies = {(section, name): FeatureCounts(*rest) for section, name, *rest in listed}
            survey.add(tallies, index.facts["examples"])
        return survey

    def look(self, data: memoryview, extents: Extents) -> None:
        while len(extents) and len(self.tallies) <= MOST_FEATURES:
            wanted = tuple(
                (section, encoded(name), fallback.NO_KIND) for section, name in self.tallies
            )
            passed, good, packed = kernel.chosen.survey(data, extents, wanted)
            rows = np.frombuffer(packed, np.int64).reshape(-1, len(FeatureCounts._fields)).tolist()
            self.add(dict(zip(self.tallies, map(FeatureCounts._make, rows), strict=True)), good)
            extents = extents[passed:]
            if len(extents):
                start, size, _ = extents[0].item()
                with suppress(fallback.Fault):
                    for (section, name), _ in fallback.entries(
                        bytes(data[start:][HEADER : size - 4])
                    ):
                        key = section, name.decode(errors="surrogateescape")
                        self.tallies.setdefault(key, _absent(key, self.records))


def encoded(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def looks_like_tfrecord(file: File) -> bool:
    """Tell by content whether a file, plain or compressed, starts with a record."""
    return starts_as(file, _is_header)


def build(limit: int, verify: bool, file: File, advance: Callable[[int], None]) -> Index:
    """Index a file. Each stretch of damage takes the place of one record."""
    scan, survey = Scan(file, _is_header, advance), Survey()
    parts, rows = [np.empty(0, EXTENT)], 0
    damage: list[tuple[int, str]] = []
    start = bytes(scan.peek(16)[:16])
    while data := scan.peek(HEADER):
        length = int.from_bytes(data[:8], "little")
        framed = len(data) >= HEADER and (_is_header(data) or not verify)
        if framed and length <= limit:
            data = scan.peek(length + FRAMING)
        extents = np.frombuffer(kernel.chosen.scan(data, limit, verify), EXTENT).copy()
        if len(extents):
            survey.look(data, extents)
            extents["start"] += scan.place
            scan.skip(int(extents["size"].sum()))
        else:
            extents = np.array([(scan.place, 0, 0)], EXTENT)
            damage.append((rows, _pass_damage(scan, length, framed, limit)))
        parts.append(extents)
        rows += len(extents)
    if rows == len(damage) == 1 and len(start) >= HEADER and not _is_header(start):
        raise file.damage(
            0,
            f"this is not a TFRecord file. {describe_start(start)} Leave it out of the paths. "
            "If it was written without checksums, pass verify=False.",
        )
    if scan.broken and not (damage and damage[-1][0] == rows - 1):
        parts.append(np.array([(scan.place, 0, 0)], EXTENT))
        damage.append((rows, f"{scan.broken}. {REMEDY}"))
    features = [[*key, *tally] for key, tally in sorted(survey.tallies.items())]
    return scan.index(np.concatenate(parts), damage, features=features, examples=survey.records)


def _pass_damage(scan: Scan, length: int, framed: bool, limit: int) -> str:
    """Skip a damaged record, up to the next valid header. Return a description of the damage."""
    size = length + FRAMING
    left = len(scan.peek(size + HEADER if framed and length <= limit else HEADER))
    if left < HEADER:
        problem = f"{scan.broken or 'the file ends'} inside a record's header. {REMEDY}"
    elif not framed:
        problem = f"a record's header, with its length, does not match its checksum. {REMEDY}"
    elif length > limit:
        problem = (
            f"a record claims {length:,} bytes, and max_record_size is {limit:,}. "
            "If the file is sound, raise that limit."
        )
    elif left < size:
        ending = scan.broken or "the file ends"
        problem = f"{ending} after {left:,} of a record's {size:,} bytes. {REMEDY}"
    else:
        problem = BAD_CHECKSUM
        # Skip by the length. A search could find a record that is nested in this one.
        if left == size or _is_header(scan.peek(0)[size:]):
            scan.skip(size)
            return problem
    scan.skip(1)
    while len(data := scan.peek(HEADER)) >= HEADER:
        found = kernel.chosen.find_header(data)
        scan.skip(len(data) - HEADER + 1 if found < 0 else found)
        if found >= 0:
            return problem
    scan.skip(HEADER)
    return problem


def _is_header(data: bytes | memoryview) -> bool:
    return kernel.chosen.find_header(data[:HEADER]) == 0


def _absent(key: Key, records: int) -> FeatureCounts:
    if not records:
        return FeatureCounts()
    return (
        FeatureCounts(fewest_steps=0)
        if key[0] == fallback.SEQUENCE
        else FeatureCounts(gaps=records)
    )
