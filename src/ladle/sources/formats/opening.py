"""Picks the source that reads some files, for `ladle.open`."""

import os
import re
from collections.abc import Callable
from typing import Any

from ladle._errors import FormatError
from ladle._warnings import warn
from ladle.sources.formats import npy, npy_headers
from ladle.sources.formats.arrow import folders as arrow_folders
from ladle.sources.formats.arrow.messages import looks_like_arrow
from ladle.sources.formats.arrow.source import Arrow
from ladle.sources.formats.audio.listing import is_audio
from ladle.sources.formats.audio.source import Audio
from ladle.sources.formats.csv import Csv, is_csv
from ladle.sources.formats.images.source import HIDDEN, ImageFolder, is_image
from ladle.sources.formats.jsonl.source import Jsonl, is_jsonl, looks_like_jsonl
from ladle.sources.formats.parquet import source as parquet
from ladle.sources.formats.parquet.indexing import MAGIC as PARQUET_MAGIC
from ladle.sources.formats.tar.source import Tar, is_tar, looks_like_tar
from ladle.sources.formats.tfrecord import TFRecords, looks_like_tfrecord
from ladle.sources.formats.tokens.source import TokenFiles, UnknownTokens
from ladle.sources.io.files import File
from ladle.sources.io.held import holding
from ladle.sources.io.paths import Paths, find
from ladle.sources.io.remote_files import listing_once
from ladle.sources.reader import Source

Opener = Callable[..., Source[Any]]

_BY_NAME: dict[Opener, Callable[[str], Any]] = {
    parquet.Parquet: parquet.ENDING.search,
    Arrow: arrow_folders.ENDING.search,
    npy.Npy: npy.is_npy,
    Csv: is_csv,
    ImageFolder: is_image,
    Tar: is_tar,
    TFRecords: re.compile(r"\.(tfrec|(tf)?records?)(-\d+-of-\d+)?(\.\w+)?$", re.IGNORECASE).search,
}
_PLAIN_TEXT = (".txt", ".dat", ".data")
_ELSEWHERE = {
    (".h5", ".hdf5"): "h5py.File(path)",
    (".xls", ".xlsx", ".ods"): "pandas.read_excel(path)",
}
# If no name shows the format, the contents of up to this many files are examined.
_TRIED = 16
_LOOKED_AT_BYTES = 2**16


def open(paths: Paths, **options: Any) -> Any:
    """Open files with the reader that suits their contents and names, and return that source.

    The reader is one of `Parquet`, `Arrow`, `Csv`, `Jsonl`, `Npy`, `ImageFolder`, `Audio`, `Tar`,
    `TFRecords` and `TokenFiles`. Files of several formats raise `ValueError`: choose among them
    with a glob, or call the reader yourself.

    - `paths`: a path, glob, folder or URL, or a list of them.
    - `options`: keyword arguments for the reader, such as `columns`.
    """
    return opened(paths, options)


def opened(paths: Paths, options: dict[str, Any], audio_rate: str | None = None) -> Any:
    """Implement `open`. `audio_rate` is the rate for an `Audio` whose `options` give none."""
    if not isinstance(paths, (str, bytes, os.PathLike, set, frozenset)) and hasattr(
        paths, "__iter__"
    ):
        paths = list(paths)
    with listing_once():
        reader = _reader_of(paths, options)
        try:
            return reader(paths, **({"rate": audio_rate} if reader is Audio else {}) | options)
        except UnknownTokens as error:
            raise _unknown(error.file) from None


def _reader_of(paths: Paths, options: dict[str, Any]) -> Opener:
    files = find(paths, options.get("storage_options"), deep=True, hidden=HIDDEN, warn=False)
    if "eos" in options:
        return TokenFiles
    others = [file for file in files if not is_audio(_name(file))]
    if len(others) == len(files):
        return _reader_of_files(files)
    # Audio comes last, so that a folder of clips and a table opens as the table, as it always has.
    named = any(fits(_name(file)) for file in others for fits in (*_BY_NAME.values(), is_jsonl))
    if not (named or any(map(_by_content, sorted(others, key=lambda file: -file.size)[:_TRIED]))):
        return Audio
    reader = _reader_of_files(others)
    warn(
        f"ladle.open chose {reader.__name__}, and leaves out {len(files) - len(others):,} audio "
        f"files. Call ladle.Audio for those, or ladle.{reader.__name__} to avoid this warning."
    )
    return reader


def _reader_of_files(files: list[File]) -> Opener:
    named: dict[Opener, File] = {}
    for file in files:
        name = _name(file)
        if reader := next((one for one, fits in _BY_NAME.items() if fits(name)), None):
            named.setdefault(reader, file)
    if len(named) > 1:
        (first, one), (second, other), *_ = named.items()
        raise ValueError(
            f"{one.path} is for {first.__name__}, and {other.path} is for {second.__name__}. "
            f"Choose with a glob, or call the reader, as in ladle.{first.__name__}(path)."
        )
    for file in named.values() or sorted(files, key=lambda file: -file.size)[:_TRIED]:
        if reader := _by_content(file) or next(iter(named), None):
            return reader
    if arrow_folders.is_description(files[0]):
        return Arrow
    # Last, since folders of other formats often hold a "metadata.jsonl" too.
    if any(is_jsonl(_name(file)) for file in files) or looks_like_jsonl(files[0]):
        return Jsonl
    if any(_name(file).endswith((".bin", ".idx")) for file in files):
        return TokenFiles
    name = files[0].path
    if name.lower().endswith(".json"):
        raise ValueError(
            f"{name} does not hold one object in each line, as JSON Lines in UTF-8 does. If it is "
            "a JSON array or pretty-printed, give a Loader pandas.read_json(path)."
        )
    if name.lower().endswith(_PLAIN_TEXT):
        return Csv
    for endings, call in _ELSEWHERE.items():
        if name.lower().endswith(endings):
            raise ValueError(f"Ladle has no reader for {name}. Give a Loader {call}.")
    raise _unknown(files[0])


def _unknown(file: File) -> FormatError:
    return file.damage(
        0,
        "neither the name nor the contents are those of Parquet, Arrow, CSV, JSON Lines, .npy, "
        ".npz, images, audio, tar or TFRecord. If it is one of them, call its reader, as in "
        "ladle.Csv(path). For a flat file of tokens, give its type, as in dtype='uint16'.",
    )


def _name(file: File) -> str:
    # A signed URL ends in a query string.
    return file.path.partition("?")[0] if file.path.startswith("http") else file.path


def _by_content(file: File) -> Opener | None:
    file = holding(file, [(0, _LOOKED_AT_BYTES)])
    head = file.read(0, 256)
    if head.startswith(PARQUET_MAGIC):
        return parquet.Parquet
    if looks_like_arrow(file):
        return Arrow
    if head.startswith(npy_headers.MAGIC) or (
        head.startswith(npy_headers.ZIP_MAGIC) and b".npy" in head
    ):
        return npy.Npy
    if looks_like_tfrecord(file):
        return TFRecords
    return Tar if looks_like_tar(file) else None
