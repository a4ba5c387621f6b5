"""The base of the readers whose samples are ranges of bytes."""

from collections.abc import Iterable

from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.orders.blocks import Blocks
from ladle.sources.block_store import BlockRead, BlockStore
from ladle.sources.blocks.record_files import RecordFiles
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.io.files import File
from ladle.sources.parts import Part
from ladle.sources.upcoming import Reply, Upcoming


class RecordReader(FileReader):
    """The base of the tar, TFRecord and JSON Lines readers.

    It delegates to `RecordFiles` everything that does not depend on a record's contents.
    """

    shards: RecordFiles

    def __len__(self) -> int:
        return len(self.shards.extents)

    def expect(self, upcoming: Upcoming) -> Reply:
        return self.shards.expect(upcoming)

    def stored_blocks(self) -> Blocks | None:
        return self.shards.stored_blocks()

    def stored_bytes(self) -> Ids:
        return self.shards.stored_bytes() if self.shards.blocks else super().stored_bytes()

    def block_stores(self) -> Iterable[BlockStore]:
        return self.shards.block_stores()

    def block_reads(self, ids: Ids) -> Iterable[BlockRead]:
        return self.shards.block_reads(ids)

    def all_files(self) -> Iterable[File]:
        return self.shards.files

    def file_starts(self) -> Ids:
        return self.shards.firsts

    def known_damage(self) -> dict[int, FormatError]:
        return self.shards.errors()

    def probe(self, index: int) -> bytes:
        return self.shards.probe(index)

    def listed_parts(self) -> list[Part]:
        return self.shards.parts()
