"""The source that reads one audio file for each sample."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ladle._cache import Cache
from ladle._checks import flag
from ladle._errors import FormatError
from ladle._keys import Ids
from ladle.sources.formats.audio import decoding, indexing, listing
from ladle.sources.formats.audio.data import Data
from ladle.sources.formats.audio.decoding import MAX_SECONDS, STORED, Output
from ladle.sources.formats.audio.encoded import EncodedAudio, damage, encoded_file
from ladle.sources.formats.audio.track import AudioError, Header, Waveform
from ladle.sources.formats.file_reader import Field, FileReader, FileSource
from ladle.sources.formats.images.class_folders import class_names
from ladle.sources.formats.media.file_list import FileList
from ladle.sources.formats.media.labels import label_array, label_checksum
from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File
from ladle.sources.io.paths import Options, Path, Paths
from ladle.sources.parts import Part, combined
from ladle.sources.reader import Location, cores
from ladle.sources.traits import Traits

_MOST_THREADS = 32


class Audio(FileSource["AudioReader"]):
    """A source of WAV, FLAC, Ogg and MP3 files, with one sample for each file.

    A sample is `(waveform, label)`, or only the waveform if there are no labels. A waveform is a
    float32 array with time on its first axis. The first use reads each file's header, and stores
    the headers in an index. Needs the extra `audio`.

    - `files`: a folder, whose subfolders are the classes. Or a path, glob or URL, a list of them,
      or a table's column of them.
    - `labels`: one label for each file, such as a number, an array or a transcript.
    - `rate`: the rate to resample to, in Hz, or `"stored"` to keep each file's own. With None, all
      files must have the same rate.
    - `channels`: 1 averages each file's channels, and gives the shape `(frames,)`. A larger number,
      or `"stored"` for each file's own channels, gives `(frames, channels)`.
    - `classes`: the class names, in the order of their labels. Subfolders, or `labels` that are
      names, are numbered by this list.
    - `decode`: False gives an `EncodedAudio` in place of each waveform, so that `augment` can
      decode just an excerpt.
    - `max_seconds`: a longer file raises `FormatError` when it is read.
    - `storage_options`: options for fsspec, such as credentials.
    - `index_dir`: a folder or URL in which to look for indexes first, and to store them.
    - `local_cache`: a `Cache` with a path, which keeps remote files on a local disk.

    Attributes:

    - `classes`: the list that was given, or the sorted names of the subfolders, or else None.
    - `rate`: the rate of all the waveforms in Hz, or None if they have different rates.
    """

    def __init__(
        self,
        files: Paths,
        labels: Any = None,
        *,
        rate: int | Literal["stored"] | None = None,
        channels: int | Literal["stored"] = 1,
        classes: Sequence[str] | None = None,
        decode: bool = True,
        max_seconds: float = MAX_SECONDS,
        storage_options: Options = None,
        index_dir: Path | None = None,
        local_cache: Cache | None = None,
    ) -> None:
        output = Output.checked(STORED if rate is None else rate, channels, max_seconds)
        storage = Storage(storage_options, index_dir, local_cache)
        super().__init__(AudioReader(files, labels, classes, output, rate is None, decode, storage))
        self.classes, self.rate = self._reader.classes, self._reader.rate

    @property
    def labels(self) -> NDArray[Any] | None:
        """The label of each sample, as a new array, or None if there are no labels."""
        return None if self._reader.labels is None else self._reader.labels.copy()

    @property
    def lengths(self) -> Ids:
        """The number of frames in each waveform after resampling, as a new array.

        A file that is known to be damaged has the length 0.
        """
        return self._reader.lengths.copy()

    @property
    def rates(self) -> Ids:
        """The rate at which each file is stored, in Hz, as a new array. It is 0 where unknown."""
        return self._reader.headers[:, 1].copy()

    def path(self, index: int) -> str:
        """Return the path or URL of a sample's file.

        - `index`: the sample's id.
        """
        return self._reader.files[range(len(self))[index]].path


class AudioReader(FileReader):
    """The reader behind `Audio`.

    Attributes:
        headers: a row for each file, with the fields of `Header`. All 0 if the header is damaged.
        infers_rate: True if the user gave no rate, so that `rate` comes from the files.
    """

    def __init__(
        self,
        paths: Paths,
        labels: Any,
        classes: Sequence[str] | None,
        output: Output,
        infers_rate: bool,
        decode: bool,
        storage: Storage,
    ) -> None:
        decoding.libraries()
        self._output, self._decodes, self.infers_rate = output, flag("decode", decode), infers_rate
        self.classes = None if classes is None else class_names(classes)
        self.labels: NDArray[Any] | None = None
        files = listing.audio_files(paths, storage, warns_of_order=labels is not None)
        if labels is not None:
            self.labels = label_array(labels, len(files), self.classes)
        elif listing.is_folder(paths, files[0]):
            files, self.classes, self.labels = listing.by_class_folder(paths, files, self.classes)
        elif classes is not None:
            raise ValueError("classes is given, and there are no labels. Give labels, or a folder.")
        self.files = FileList(files)
        self._checksum = combined([self.files.checksum, label_checksum(self.labels)])
        self.headers, self._damage, self._indexed = indexing.headers(
            files, output.max_seconds, storage
        )
        self.lengths = np.fromiter(map(self._length, range(len(files))), np.int64, len(files))
        self.rate = output.rate or self._common_rate()
        threads = _MOST_THREADS if any(self.files.remotes) else min(_MOST_THREADS, cores())
        self.traits = Traits(threads=threads)

    def _length(self, index: int) -> int:
        """Return a waveform's length. If it cannot be decoded, record the reason and return 0."""
        if index in self._damage:
            return 0
        header = self._header(index)
        try:
            self._output.check(header)
            if self._decodes:
                decoding.check_size(self._output.values(header))
        except AudioError as error:
            self._damage[index] = str(error)
            return 0
        return self._output.length(header)

    def _common_rate(self) -> int | None:
        rates, firsts, counts = np.unique(self.headers[:, 1], return_index=True, return_counts=True)
        known = [place for place in np.argsort(-counts, kind="stable") if rates[place]]
        if len(known) > 1 and self.infers_rate:
            found = "; ".join(
                f"{counts[at]:,} at {rates[at]:,} Hz, such as {self.files[firsts[at]].path}"
                for at in known[:3]
            )
            raise ValueError(
                f"The files have {len(known)} different rates: {found}. Pass a rate to resample "
                'them, as in rate=16_000, or rate="stored" to keep each file\'s own.'
            )
        return int(rates[known[0]]) if len(known) == 1 else None

    def __len__(self) -> int:
        return len(self.files)

    def _header(self, index: int) -> Header:
        return Header(*self.headers[index].tolist())

    def read(self, index: int) -> Any:
        audio = self._decoded(index) if self._decodes else self.encoded(index)
        if self.labels is None:
            return audio
        label = self.labels[index]
        return audio, int(label) if type(label) is np.int64 else label

    def encoded(self, index: int) -> EncodedAudio:
        return encoded_file(self._sound_file(index), self._header(index), self._output)

    def _decoded(self, index: int) -> Waveform:
        file, header = self._sound_file(index), self._header(index)
        try:
            track = decoding.track_of(Data(file.read()))
            return decoding.decode(track, header, self._output, 0, self.lengths.item(index))
        except AudioError as error:
            raise damage(file.path, error) from error.__cause__

    def _sound_file(self, index: int) -> File:
        """Return a sample's file, or raise if it is known to be damaged."""
        file = self.files[index]
        if index in self._damage:
            raise damage(file.path, self._damage[index])
        return file

    def all_files(self) -> Iterable[File]:
        return map(self.files.__getitem__, range(len(self)))

    def files_indexed(self, indexes: int) -> int:
        return self._indexed

    def locate(self, ids: Ids) -> Location:
        # The default would list all the files, of which there may be millions.
        paths = [self.files[index].path for index in ids.tolist()]
        return Location(np.array(paths, object), np.zeros_like(ids))

    def schema(self) -> Mapping[str, Field | None]:
        if not self._decodes:
            return {}
        shape = (None,) if self._output.channels == 1 else (None, self._output.channels)
        labels = {} if self.labels is None else {"label": None}
        return {"audio": Field("audio", "float32", shape), **labels}

    def named(self, sample: Any) -> dict[str, Any]:
        if self.labels is None:
            return {"audio": sample}
        return dict(zip(("audio", "label"), sample, strict=True))

    def known_damage(self) -> dict[int, FormatError]:
        return {index: damage(self.files[index].path, own) for index, own in self._damage.items()}

    def cache_identity(self) -> list[Any]:
        return [self.files.versions(), self.labels, tuple(self._output), self._decodes]

    def probe(self, index: int) -> bytes:
        return b"%s:%d" % (os.fsencode(self.files.name(index)), self.files[index].size)

    def listed_parts(self) -> list[Part]:
        # A single `Part` covers all the files, since there may be millions.
        return [Part("the names, sizes or labels of the audio files", self._checksum, is_file=True)]

    def __repr__(self) -> str:
        rate = f"{self.rate:,} Hz" if self.rate else "at their stored rates"
        count = len(self.classes or ())
        classes = f", {count} classes" * (count > 1)
        return f"Audio({len(self)} files, {rate}{classes})"
