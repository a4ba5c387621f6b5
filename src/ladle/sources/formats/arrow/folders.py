"""Finds the Arrow files of the folders that Hugging Face's `datasets` writes, in its order.

Such a folder also holds the results of each `map` and `filter`, which are no part of the dataset.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ladle._warnings import warn
from ladle.sources.formats.storage import Storage
from ladle.sources.io.files import File
from ladle.sources.io.paths import Paths
from ladle.sources.schema.whole_column import listed

ENDING = re.compile(r"\.(arrows?|feather|ipc)$", re.IGNORECASE)

_STATE, _SPLITS, _INFO = "state.json", "dataset_dict.json", "dataset_info.json"
_MOST_JSON_BYTES = 2**26
_RESULT = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")
_SPLIT_IN_CACHE = re.compile(r".*?-([\w.]+)(-\d+-of-\d+)?\.arrow")


def arrow_files(paths: Paths, storage: Storage) -> list[File]:
    """Return the files to read. Those that no JSON description lists keep the order found."""
    found = storage.find(paths, wanted=_is_wanted, deep=True, what="Arrow files")
    files = list(_Folders(found, storage).files())
    if not files:
        raise FileNotFoundError(
            f"No Arrow files were found beside {found[0].path}. Check the path."
        )
    return files


def is_description(file: File) -> bool:
    """Tell by its name whether a file is a JSON description of a saved dataset."""
    return _parts(file)[1] in (_STATE, _SPLITS)


def _is_wanted(name: str) -> bool:
    return name in (_STATE, _SPLITS, _INFO) or ENDING.search(name) is not None


def _parts(file: File) -> tuple[str, str]:
    """Return a file's folder, with its last slash, and its name."""
    name = re.split(r"[/\\]", file.path)[-1]
    return file.path.removesuffix(name), name


def _described(files: list[File], name: str, key: str) -> dict[str, Any]:
    """Parse the JSON files called `name`, by folder. Skip those without a list under `key`."""
    described = {}
    for file in files:
        if _parts(file)[1] == name and file.size <= _MOST_JSON_BYTES:
            try:
                value = json.loads(file.uncached().read())
            except (ValueError, RecursionError) as error:
                problem = f"this is not valid JSON ({error}). Save the dataset again."
                raise file.damage(None, problem) from None
            if isinstance(value, dict) and isinstance(value.get(key), list):
                described[_parts(file)[0]] = value
    return described


class _Folders:
    """Selects and orders the data files of a listing, following its JSON descriptions."""

    def __init__(self, found: list[File], storage: Storage) -> None:
        self._found, self._storage = found, storage
        self._by_name = {_parts(file): file for file in found}
        self._states = _described(found, _STATE, "_data_files")
        self._splits = _described(found, _SPLITS, "splits")

    def files(self) -> Iterator[File]:
        cached: dict[str, dict[str, None]] = {}  # the splits in each folder of the cache
        for file in self._found:
            folder, name = _parts(file)
            if name == _SPLITS and folder in self._splits:
                yield from self._of_splits(file)
            elif re.sub(r"[^/\\]+[/\\]$", "", folder) in self._splits and folder in self._states:
                continue
            elif folder in self._states:
                yield from self._of_dataset(file) if name == _STATE else ()
            elif name in (_STATE, _SPLITS, _INFO):
                continue
            elif (folder, _INFO) not in self._by_name:
                yield file
            elif not _RESULT.fullmatch(name):
                if split := _SPLIT_IN_CACHE.fullmatch(name):
                    cached.setdefault(folder, {})[split[1]] = None
                yield file
        for folder, splits in cached.items():
            _warn_of_splits(folder, list(splits), f"*-{next(iter(splits))}*.arrow")

    def _of_splits(self, description: File) -> Iterator[File]:
        folder = _parts(description)[0]
        splits = self._splits[folder]["splits"]
        for split in splits:
            state = self._beside(description, split, _STATE)
            yield from self._of_dataset(state)
        _warn_of_splits(folder, splits, splits[0] if splits else "")

    def _of_dataset(self, state: File) -> Iterator[File]:
        folder = _parts(state)[0]
        if folder not in self._states:
            # The search has not reached it.
            self._states |= _described([state], _STATE, "_data_files")
        if folder not in self._states:
            raise state.damage(None, "this lists no files. Save the dataset again.")
        if self._states[folder].get("_indices_data_files"):
            raise state.damage(
                None,
                "the dataset keeps its choice of rows in a file of its own, as early versions of "
                "`datasets` did. Load it with that library, and save it again.",
            )
        for entry in self._states[folder]["_data_files"]:
            yield self._beside(state, entry.get("filename") if isinstance(entry, dict) else entry)

    def _beside(self, description: File, *names: Any) -> File:
        """Return a file that a description names, which must lie in or under its folder."""
        if not all(isinstance(own, str) and re.fullmatch(r"\w[\w.= -]*", own) for own in names):
            problem = f"{names[0]!r:.80} is not the name of a file. Save the dataset again."
            raise description.damage(None, problem)
        above = _parts(description)[0]
        folder = above + "".join(name + above[-1] for name in names[:-1])
        if (file := self._by_name.get((folder, names[-1]))) is not None:
            return file
        try:
            # A web server may list no folders, so the description may have been given alone.
            return self._storage.find(folder + names[-1])[0]
        except FileNotFoundError:
            problem = f"it names {'/'.join(names)}, which is not there. Copy the folder again."
            raise description.damage(None, problem) from None


def _warn_of_splits(folder: str, splits: list[str], first: str) -> None:
    if len(splits) > 1:
        warn(
            f"{folder} holds the splits {listed(splits)}, and they are all read, end to end. For "
            f"one of them, give its own path, as in {folder + first!r}. For several with no "
            "warning, give a list of those."
        )
