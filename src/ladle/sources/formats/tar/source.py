"""The source that reads WebDataset shards."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from ladle._cache import Cache
from ladle._checks import flag, whole
from ladle._warnings import warn
from ladle.sources.block_layout import WINDOW
from ladle.sources.blocks.extents import REMEDY
from ladle.sources.blocks.record_files import MOVED, RecordFiles, size_limit
from ladle.sources.formats.audio import decoding as audio
from ladle.sources.formats.audio.track import AudioError
from ladle.sources.formats.file_reader import FileSource
from ladle.sources.formats.images import crops
from ladle.sources.formats.images import decoding as images
from ladle.sources.formats.images.fields import Role, role_of
from ladle.sources.formats.images.losses import reset_warnings, warn_once
from ladle.sources.formats.record_reader import RecordReader
from ladle.sources.formats.storage import Storage
from ladle.sources.formats.tar import indexing as tar_index
from ladle.sources.formats.tar.fields import IMAGES, FieldDecoder, LimitError
from ladle.sources.formats.tar.members import BytesReader, Member, is_header, members
from ladle.sources.io.deflate import starts_as
from ladle.sources.io.files import File
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.traits import Traits

_KEY = "__key__"
_NAMES = (".tar", ".tar.gz", ".tgz")
_PALETTE_FORMATS = ("png", "gif", "bmp", "tif", "tiff")


class Tar(FileSource["TarReader"]):
    """A source of WebDataset shards: plain or gzip tar files, in which neighbours form samples.

    Consecutive files with the same name make one sample: `a/b.jpg` and `a/b.cls` give
    `{"__key__": "a/b", "jpg": ..., "cls": ...}`. The first use reads each shard once, and stores an
    index of its samples.

    - `paths`: a path, glob, folder or URL, or a list of them. `{000..099}` expands to a range.
    - `fields`: None for all fields, a list of extensions, or a dict from new names to extensions.
      `"jpg;png"` takes the first of these that a sample has.
    - `decode`: True decodes images, integers, text, JSON and NumPy arrays, by their extensions.
      Other fields stay bytes. False leaves every field as bytes.
    - `decompress`: True unpacks fields such as `txt.gz` before decoding them, as WebDataset does.
      False leaves them compressed. None leaves them compressed, and warns.
    - `channels`: the channels of decoded images: 1, 3, 4, or None for each image's own, all as
      uint8. `"stored"` also keeps each image's type and values, such as 16-bit depths.
    - `rate`: the rate in Hz at which to decode audio fields, to mono float32. With None, they stay
      bytes.
    - `max_sample_size`: a sample that is larger, or unpacks to more, raises `FormatError`.
    - `max_pixels`: an image with more pixels raises `FormatError`.
    - `shuffle_window`: how many bytes of compressed or remote shards `shuffle=True` mixes at once.
    - `storage_options`: options for fsspec, such as credentials.
    - `index_dir`: a folder or URL in which to look for indexes first, and to store them.
    - `local_cache`: a `Cache` with a path, which keeps remote blocks on a local disk.
    """

    def __init__(
        self,
        paths: Paths,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        *,
        decode: bool = True,
        decompress: bool | None = None,
        channels: images.Channels = 3,
        rate: int | None = None,
        max_sample_size: int | str = "256MiB",
        max_pixels: int = images.MAX_PIXELS,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(
            TarReader(
                paths,
                fields,
                decode,
                decompress,
                channels,
                rate,
                max_sample_size,
                max_pixels,
                shuffle_window,
                storage,
            )
        )


class TarReader(RecordReader):
    """The reader behind `Tar`. It gets a sample's bytes from `RecordFiles`, and decodes them."""

    _to_crop: frozenset[str] = frozenset()  # the names of the images that are left encoded

    def __init__(
        self,
        paths: Paths,
        fields: Sequence[str] | Mapping[str, str] | None,
        decode: bool,
        decompress: bool | None,
        channels: images.Channels,
        rate: int | None,
        max_sample_size: int | str,
        max_pixels: int,
        shuffle_window: int | str,
        storage: Storage,
    ) -> None:
        self._fields, self._decodes = _choices(fields), flag("decode", decode)
        self._decompresses = decompress is not None and flag("decompress", decompress)
        if channels not in (1, 3, 4, None, images.STORED):
            raise ValueError(f'channels is {channels!r}. Use 1, 3, 4, None or "stored".')
        self._channels, self._max_pixels = channels, whole("max_pixels", max_pixels)
        self.rate = None if rate is None else whole("rate", rate, most=audio.MAX_RATE)
        if self.rate and not decode:
            raise ValueError("With decode=False, give the rate to ladle.EncodedAudio instead.")
        self._limit = size_limit("max_sample_size", max_sample_size)
        files = storage.find(paths, wanted=is_tar, what="tar files")
        found = storage.indexes(
            files, tar_index.KIND, partial(tar_index.build, self._limit), self._limit
        )
        self.shards = RecordFiles(files, found, shuffle_window)
        held = {field for index in found for field in index.facts["fields"]}
        for choices in (self._fields or {}).values():
            if held and _KEY not in choices and held.isdisjoint(choices):
                raise ValueError(
                    f"No sample has the field {';'.join(choices)!r}. "
                    f"Use one of {sorted(held)[:100]}."
                )
        used = held if self._fields is None else held & set().union(*self._fields.values())
        packed = sorted(field for field in used if _extension(field) == "gz")
        if packed and decode and decompress is None:
            warn(
                f"The field {packed[0]!r} is left as compressed bytes. Pass decompress=True to "
                "unpack and decode such fields as WebDataset does, or decompress=False to keep "
                "the bytes without this warning."
            )
        self._decompresses = self._decompresses and bool(packed)
        self._extensions = {self._content(field) for field in used} if decode else set()
        self._used = used if decode else set()
        reset_warnings(files[0].path)
        has_images = not self._extensions.isdisjoint(IMAGES)
        if has_images:
            images.libraries()
        if self.rate:
            audio.libraries()
            if held and self._extensions.isdisjoint(audio.EXTENSIONS):
                raise ValueError(
                    f"rate is {rate}, and none of the fields {sorted(used)[:100]} is audio that "
                    f"Ladle decodes: {', '.join(audio.EXTENSIONS)}. Leave rate out."
                )
        blocks = self.shards.blocks
        threads = self.shards.threads(decodes=has_images or bool(self.rate))
        self.traits = Traits(
            bulk=blocks is not None, threads=threads, blocks=blocks, lookahead=self.shards.lookahead
        )

    def undecoded(self) -> Self:
        """Return a reader that leaves pictures encoded for `RandomCrop`, but decodes the masks."""
        fields = self._fields or {field: (field,) for field in self._used}
        holds = {
            name: set(map(self._content, self._used.intersection(own)))
            for name, own in fields.items()
        }
        names = {name for name, own in holds.items() if not own.isdisjoint(IMAGES)}
        if len(names) > 1 or not self._extensions.isdisjoint(("npy", "npz")):
            names = {name for name in names if role_of(str(name)) is Role.PICTURE}
        reader = copy.copy(self)
        reader._to_crop = frozenset(names)  # noqa: SLF001
        return reader

    def read(self, index: int) -> Any:
        return self.read_many([index])[0]

    def read_many(self, ids: list[int]) -> Sequence[Any]:
        return list(map(self._unpacked, ids, self.shards.read(np.array(ids, np.int64))))

    def _unpacked(self, index: int, data: bytes) -> dict[str, Any]:
        reader, mark, raw = BytesReader(data), 0, dict[str, Any]()
        for member in members(reader):
            if isinstance(member, Member) and (parts := tar_index.key_and_field(member.name)):
                raw[_KEY], field = parts
                raw[field] = data[reader.place : reader.place + member.size]
                mark = tar_index.marked(mark, member, raw[field][-tar_index.TAIL :])
        if not raw or mark != self.shards.extents["mark"][index]:
            raise self.shards.error(index, MOVED)
        sample = {}
        decoder = FieldDecoder(len(data), self._limit, self._channels, self._max_pixels, self.rate)
        for name, choices in (self._fields or {field: (field,) for field in raw}).items():
            field = next(filter(raw.__contains__, choices), "")
            if field not in raw:
                problem = f"the sample {raw[_KEY]} has no field {';'.join(choices)!r}. {REMEDY}"
                raise self.shards.error(index, problem)
            try:
                value = raw[field]
                if self._decompresses and _extension(field) == "gz":
                    value = decoder.gunzip(value)
                if name in self._to_crop and self._content(field) in IMAGES:
                    value = self._placed(decoder.encoded(value), f"{raw[_KEY]}.{field}", index)
                elif self._decodes:
                    value = decoder.decode(self._content(field), value)
                sample[name] = value
            except (LimitError, AudioError) as error:
                raise self.shards.error(index, f"at {raw[_KEY]}.{field}, {error}") from None
            except Exception as error:
                problem = f"{raw[_KEY]}.{field} cannot be decoded: {error}. {REMEDY}"
                raise self.shards.error(index, problem) from error
            if decoder.losses:
                warn_once(self.shards.files[0].path, f"{raw[_KEY]}.{field}", decoder.losses)
                decoder.losses.clear()
        return sample

    def _placed(self, image: Any, name: str, index: int) -> Any:
        """Record an encoded image's shard and offset, in case the crop finds the image damaged."""
        if not isinstance(image, crops.EncodedImage):
            return image
        files, offset = self.shards.files, int(self.shards.extents["start"][index])
        shard = files[self.shards.runs.locate(index)[0]]
        return crops.in_shard(image, name, files[0].path, shard.path, offset)

    def _content(self, field: str) -> str:
        """Return the extension that decides how a field is decoded."""
        return (field.removesuffix(".gz") if self._decompresses else field).rpartition(".")[2]

    def cache_identity(self) -> list[Any]:
        options = self._fields, self._decodes, self._channels, self._limit, self._max_pixels
        parts: list[Any] = ["Tar", self.shards.made_of(), options]
        if self._decompresses:
            parts.append("decompressed")
        if self.rate:
            parts.append(("rate", self.rate))
        if self._to_crop:
            parts.append("encoded images")
        if self._channels is None and not self._extensions.isdisjoint(_PALETTE_FORMATS):
            # A disk cache whose key lacks this part holds a palette's colours, and must not be
            # reused.
            parts.append("class numbers")
        return parts

    def __repr__(self) -> str:
        return f"Tar({self.shards})"


def looks_like_tar(file: File) -> bool:
    """Tell by content whether a file, plain or compressed, is a tar archive."""
    return starts_as(file, is_header)


def _choices(fields: Any) -> dict[str, tuple[str, ...]] | None:
    if fields is None:
        return None
    texts = fields.values() if isinstance(fields, Mapping) else fields
    if not isinstance(fields, (list, tuple, Mapping)) or not all(type(own) is str for own in texts):
        raise TypeError(
            f"fields is {fields!r}. Give a list of extensions, or a dict like {{'image': 'jpg'}}."
        )
    if not fields:
        raise ValueError("fields is empty. Name a field, or leave it out to get all.")
    return {
        name: tuple(own.lstrip(".") for own in text.lower().split(";"))
        for name, text in zip(fields, texts, strict=True)
    }


def _extension(field: str) -> str:
    return field.rpartition(".")[2]


def is_tar(name: str) -> bool:
    return name.lower().endswith(_NAMES)
