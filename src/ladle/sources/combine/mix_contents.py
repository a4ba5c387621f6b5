"""Lets a saved state recognise each source of a mix by its name."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from zlib import crc32

from ladle._errors import StateError
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.mix import MixSpec
from ladle.sources.contents import Contents
from ladle.sources.parts import combined
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream, stream_spec


class MixContents(Contents):
    """The checksums of each source of a mix that has names or streams.

    A state has a row for each source: its name, its kind, and what `Contents` saves of it. Only the
    names that both the state and the mix have are compared.
    """

    def __init__(self, spec: MixSpec) -> None:
        super().__init__(None)
        self._has_names = spec.names is not None
        self._sources = {
            # Wrap it in a `Concat`, which also checksums the samples of a library's dataset.
            name: (_kind(one), Contents(ConcatReader([one]) if isinstance(one, Reader) else None))
            for name, one in zip(spec.stored_names or (), spec.sources, strict=True)
        }

    @cached_property
    def checksum(self) -> int:
        return combined(
            crc32(ascii((name, kind, contents.checksum)).encode())
            for name, (kind, contents) in self._sources.items()
        )

    def save(self) -> dict[str, Any]:
        rows = [
            [name, kind, *contents.save().values()]
            for name, (kind, contents) in self._sources.items()
        ]
        return super().save() | {"fingerprint": self.checksum, "sources": rows}

    def check(self, saved: Mapping[str, Any], label: str = "The source") -> None:
        for name, was, fingerprint, part_count, parts in saved["sources"]:
            if name not in self._sources:
                continue
            kind, contents = self._sources[name]
            source = f"{label} {name!r}" if self._has_names else f"{label} number {name}"
            if was != kind:
                remedy = ", or give it a new name, and it starts from its beginning"
                raise StateError(
                    f"{source} was {was} when the state was saved, and is now {kind}. Build it as "
                    f"it was{remedy * self._has_names}."
                )
            if saved["fingerprint"] is not None:
                own = {"fingerprint": fingerprint, "part_count": part_count, "parts": parts}
                contents.check(own, source)


def _kind(source: Reader | Stream) -> str:
    """Describe a source's length or parts, which must not change at a resume. States store this."""
    if isinstance(source, Reader):
        return f"{len(source)} samples"
    parts = stream_spec(source).parts
    return "a stream" if parts is None else f"a stream in {parts} parts"
