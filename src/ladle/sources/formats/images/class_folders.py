"""Lists class folders, checks the argument `classes`, and numbers the folders by it."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from ladle.sources.remote.file_system import Remote

_SHOWN = 5


def class_names(classes: Any) -> list[str]:
    """Validate the argument `classes`, and return it as a new list."""
    if isinstance(classes, (str, bytes, Set, Mapping)) or not isinstance(classes, Iterable):
        raise TypeError(
            f"classes is {classes!r:.80}. Give a list of folder names in the order of their "
            "labels, such as the training set's classes."
        )
    names = list(classes)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"classes holds {name!r:.80}. Give each folder's name as a str.")
    if not names:
        raise ValueError("classes is empty. Name the folders, or leave it out to take them all.")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"classes repeats {listed(repeated)}. Name each class once.")
    return list(map(str, names))


def places(found: Sequence[str], classes: Sequence[str], root: str) -> list[int]:
    """Return the label that `classes` gives to each folder in `found`."""
    labels = {name: label for label, name in enumerate(classes)}
    unknown = [name for name in found if name not in labels]
    if unknown == [""]:
        raise ValueError(
            f"The files in {root} are in no class's folder. Give the folder that holds the "
            "classes, or leave classes out."
        )
    if unknown:
        raise ValueError(
            f"{root} has files in {listed(unknown)}, which classes does not name. Correct the "
            "list or add to its end. To use only some classes, take a subset by the labels."
        )
    return [labels[name] for name in found]


def subfolders(folder: str, remote: Remote | None) -> list[str]:
    """Return the names of the folders in `folder`, which is a key if it is remote."""
    if remote is None:
        with os.scandir(folder) as scan:
            return sorted(entry.name for entry in scan if entry.is_dir())
    entries = remote.call(lambda system: system.ls(folder, detail=True))
    paths = (entry["name"].strip("/") for entry in entries if entry["type"] == "directory")
    # Some stores list a folder among its own entries.
    return sorted(path.rpartition("/")[2] for path in paths if path != folder.strip("/"))


def listed(names: Sequence[str]) -> str:
    """Quote the first few of `names`, for a message."""
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more
