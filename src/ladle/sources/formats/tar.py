"""The source that reads WebDataset shards."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ladle._checks import flag, whole
from ladle.sources.base import Source
from ladle.sources.blocked import WINDOW
from ladle.sources.formats import images, tar_index
from ladle.sources.formats.deflate import starts_as
from ladle.sources.formats.files import File
from ladle.sources.formats.indexes import indexes
from ladle.sources.formats.paths import Options, Paths, find
from ladle.sources.formats.shards import MEND, MOVED, Shards, size_limit
from ladle.sources.formats.tar_members import BytesReader, Member, is_header, members

_KEY = "__key__"
_NAMES = (".tar", ".tar.gz", ".tgz")
_IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm")
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), int),
    **dict.fromkeys(("txt", "text", "transcript"), bytes.decode),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
}


class Tar(Source):
    """WebDataset shards: tar files, plain or gzip, in which files of one name make a sample.

        ladle.Tar("train-{000..099}.tar", {"image": "jpg;png", "label": "cls"})

    "a/b.jpg" and "a/b.cls" give `{"__key__": "a/b", "jpg": ..., "cls": ...}`. The shards are
    read once for an index, which is kept.

    Args:
        paths: a path, glob, folder or URL, or a list of them.
        fields: None for all; a list of extensions; or a dict of them by the name that each is to
            get. "jpg;png" is the first of those that a sample has.
        decode: whether to decode images, numbers, text, JSON and arrays. All else stays bytes.
        channels: of images: 1, 3 or 4, or None for each image's own.
        max_sample_size: a larger sample counts as damage, and is never loaded.
        max_pixels: likewise for an image.
        shuffle_window: the bytes of compressed or remote shards that `shuffle=True` mixes at once.
        storage_options: passed to fsspec.
    """

    def __init__(
        self,
        paths: Paths,
        fields: Sequence[str] | Mapping[str, str] | None = None,
        *,
        decode: bool = True,
        channels: int | None = 3,
        max_sample_size: int | str = "256MiB",
        max_pixels: int = images.MAX_PIXELS,
        shuffle_window: int | str = WINDOW,
        storage_options: Options = None,
    ) -> None:
        self._fields, self._decodes = _choices(fields), flag("decode", decode)
        if channels not in (1, 3, 4, None):
            raise ValueError(f"channels is {channels!r}. Use 1, 3, 4 or None.")
        self._channels, self._max_pixels = channels, whole("max_pixels", max_pixels)
        self._limit = size_limit("max_sample_size", max_sample_size)
        files = find(paths, storage_options, wanted=is_tar, what="tar files")
        found = indexes(files, tar_index.KIND, partial(tar_index.build, self._limit), self._limit)
        self._shards = Shards(files, found, shuffle_window)
        held = {field for index in found for field in index.facts["fields"]}
        for choices in (self._fields or {}).values():
            if held and not {_KEY, *held}.intersection(choices):
                raise ValueError(
                    f"No sample has the field {';'.join(choices)!r}. Use one of {sorted(held)}."
                )
        used = held if self._fields is None else held & set().union(*self._fields.values())
        has_images = decode and any(_extension(field) in _IMAGES for field in used)
        if has_images:
            images.libraries()
        self._blocks, self._threads = self._shards.blocks, self._shards.threads(decodes=has_images)
        self._bulk = self._blocks is not None

    def __len__(self) -> int:
        return len(self._shards.extents)

    def _sample(self, index: int) -> Any:
        return self._samples([index])[0]

    def _samples(self, ids: list[int]) -> Sequence[Any]:
        return list(map(self._unpacked, ids, self._shards.read(np.array(ids, np.int64))))

    def _unpacked(self, index: int, data: bytes) -> dict[str, Any]:
        reader, mark, raw = BytesReader(data), 0, dict[str, Any]()
        for member in members(reader):
            if isinstance(member, Member) and (parts := tar_index.key_and_field(member.name)):
                raw[_KEY], field = parts
                raw[field] = data[reader.place : reader.place + member.size]
                mark = tar_index.marked(mark, member, raw[field][-tar_index.TAIL :])
        if not raw or mark != self._shards.extents["mark"][index]:
            raise self._shards.error(index, MOVED)
        sample = {}
        for name, choices in (self._fields or {field: (field,) for field in raw}).items():
            field = next(filter(raw.__contains__, choices), "")
            if field not in raw:
                problem = f"the sample {raw[_KEY]} has no field {';'.join(choices)!r}. {MEND}"
                raise self._shards.error(index, problem)
            try:
                sample[name] = self._decoded(_extension(field), raw[field])
            except Exception as error:
                problem = f"{raw[_KEY]}.{field} cannot be decoded: {error}. {MEND}"
                raise self._shards.error(index, problem) from error
        return sample

    def _decoded(self, extension: str, data: bytes) -> Any:
        if self._decodes and extension in _IMAGES:
            return images.decode_image(data, max_pixels=self._max_pixels, channels=self._channels)
        return _DECODERS[extension](data) if self._decodes and extension in _DECODERS else data

    def _made_of(self) -> list[Any]:
        options = self._fields, self._decodes, self._channels, self._limit, self._max_pixels
        return ["Tar", self._shards.made_of(), options]

    def _probe(self, index: int) -> bytes:
        return self._shards.probe(index)

    def __repr__(self) -> str:
        return f"Tar({self._shards})"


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
