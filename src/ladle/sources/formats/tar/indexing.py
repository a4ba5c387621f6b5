"""Groups the members of a tar shard into samples, as WebDataset does."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ladle.sources.blocks.extents import EXTENT, REMEDY
from ladle.sources.blocks.scan import Scan
from ladle.sources.formats.tar.members import BLOCK, Damage, Member, is_header, members
from ladle.sources.io.deflate import describe_start
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index

KIND = "tar-1"
# A sample's mark is a checksum of each member's name, size and last `TAIL` bytes.
TAIL = 64
# Names are limited, since indexing keeps all keys in memory and gzip can hide huge ones.
_LONGEST_NAME = 4096


@dataclass(slots=True)
class _Entry:
    """One sample found by the scan. An entry without a key is a damaged region."""

    start: int
    fields: set[str]
    key: str | None = None
    end: int = 0
    mark: int = 0
    problem: str = ""


def key_and_field(name: str) -> tuple[str, str] | None:
    """Split "a/b.seg.PNG" into "a/b" and "seg.png". Return None for a file of no sample."""
    base = name.rpartition("/")[2]
    stem, dot, field = base.partition(".")
    top = name.removeprefix("./").partition("/")[0]
    if not (stem and dot) or (top.startswith("__") and top.endswith("__")):
        return None
    return name[: len(name) - len(field) - 1], field.lower()


def marked(mark: int, member: Member, tail: bytes | memoryview) -> int:
    """Add a member's name, size and last bytes to its sample's checksum, `mark`."""
    name = f"{member.name}:{member.size}".encode(errors="surrogateescape")
    return zlib.crc32(tail, zlib.crc32(name, mark))


def build(limit: int, file: File, advance: Callable[[int], None]) -> Index:
    """Index a shard. A damaged region counts as one sample, in place of any that it has broken."""
    scan, entries = Scan(file, is_header, advance), list[_Entry]()
    head, sound = bytes(scan.peek(BLOCK)[:BLOCK]), False
    for member in members(scan):
        if isinstance(member, Damage):
            ending = f"{scan.broken or 'the file ends'} " * member.cut
            if member.cut and entries and entries[-1].end > scan.place:
                entries[-1].problem = f"{ending}{member.problem}. {REMEDY}"
            else:
                entries.append(_damage(member.start, f"{ending}{member.problem}"))
            scan.broken *= not member.cut
            continue
        sound = True
        if member.overlong or len(member.name) > _LONGEST_NAME:
            raise file.damage(
                member.start,
                f"the member {member.name[:60]!r} has a name of over {_LONGEST_NAME:,} characters, "
                "or over 1 MiB of extended headers. Pack the shard again with shorter ones.",
            )
        if parts := key_and_field(member.name):
            _add(entries, member, *parts, scan, limit)
    if not sound and entries and not is_header(head):
        raise file.damage(0, f"this is not a tar file. {describe_start(head)} Leave it out.")
    if scan.broken:
        entries.append(_damage(scan.place, scan.broken))
    kinds = Counter(frozenset(entry.fields) for entry in entries if not entry.problem)
    entries = _without_remnants(entries, kinds.most_common(1)[0][0] if kinds else frozenset())
    _check_order(entries, file)
    extents = [
        (own.start, 0, 0) if own.problem else (own.start, own.end - own.start, own.mark)
        for own in entries
    ]
    damage = [(row, entry.problem) for row, entry in enumerate(entries) if entry.problem]
    return scan.index(np.array(extents, EXTENT), damage, fields=sorted(frozenset().union(*kinds)))


def _damage(start: int, problem: str) -> _Entry:
    return _Entry(start, set(), problem=f"{problem}. {REMEDY}")


def _add(
    entries: list[_Entry], member: Member, key: str, field: str, scan: Scan, limit: int
) -> None:
    if not entries or entries[-1].key != key or field in entries[-1].fields:
        entries.append(_Entry(member.start, set(), key))
    entry = entries[-1]
    entry.fields.add(field)
    entry.end = scan.place + member.size
    scan.skip(max(0, member.size - TAIL))
    tail = min(member.size, TAIL)
    entry.mark = marked(entry.mark, member, scan.peek(tail)[:tail])
    if not member.regular:
        entry.problem = (
            f"{member.name} is a link, or not a plain file. Pack the shard again with "
            "tar --dereference --hard-dereference, and without --sparse."
        )
    elif entry.end - entry.start > limit:
        entry.problem = (
            f"the sample {key} has {entry.end - entry.start:,} bytes, and max_sample_size is "
            f"{limit:,}. If the file is sound, raise that limit."
        )


def _without_remnants(entries: list[_Entry], usual: frozenset[str]) -> list[_Entry]:
    """Drop the samples next to a damaged region that lack some of the usual fields.

    They are the remains of broken samples, which the damaged entry already accounts for.
    """

    def is_remnant(row: int) -> bool:
        around = entries[max(0, row - 1) : row + 2]
        return any(entry.key is None for entry in around) and entries[row].fields < usual

    return [own for row, own in enumerate(entries) if own.key is None or not is_remnant(row)]


def _check_order(entries: list[_Entry], file: File) -> None:
    seen: dict[str, set[str]] = {}
    for entry in entries:
        if entry.key is None:
            seen.clear()
        elif not seen.setdefault(entry.key, entry.fields) & entry.fields:
            raise file.damage(
                entry.start,
                f"the files of the sample {entry.key} do not follow one another. "
                "Pack the shard again with tar --sort=name.",
            )
