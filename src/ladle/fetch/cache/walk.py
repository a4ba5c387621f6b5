"""Traverses an object graph to compute a cache's key. `key.py` explains the two rounds.

Any string in the graph may be a path, so the walk also digests the size and times of the files that
strings name.
"""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import filterfalse
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ladle._cache import BLOCKS_FOLDER
from ladle.fetch.cache import code as cache_code
from ladle.fetch.cache import objects as cache_objects
from ladle.fetch.cache.code import is_users, is_users_class
from ladle.fetch.cache.stored_names import DIGESTED
from ladle.sources.reader import Reader, Source, reader_of

_LONGEST_PATH = 4096
_DEEPEST_SET = 50
# Folders whose files come and go, and decide no sample.
_HOLDS_COPIES = re.compile(rf"__pycache__|{BLOCKS_FOLDER}[0-9]+")


class Key(NamedTuple):
    """The digests that may name a cache."""

    digest: str
    # The first round's digest, or None if that round missed an input.
    older: str | None


class UnknownContentError(Exception):
    """An input cannot be digested. The message names it."""


class Trust(IntEnum):
    """Says why the walk may skip an object that it cannot digest. With `NONE` it must raise."""

    NONE = 0
    # The user has given a `cache_key`, which stands in for whatever cannot be digested.
    VOUCHED = 1
    # The object belongs to a library, whose version stands in for its globals.
    LIBRARY = 2


class Trusted(NamedTuple):
    """Wraps parts that are to be walked with a higher `Trust` than the object that holds them."""

    trust: Trust
    parts: Iterable[Any]


class LookedUp(NamedTuple):
    """Wraps a module of which a function reads only known attributes. The others do not count."""

    module: ModuleType


class WalkContext:
    """The state that a walk shares with its nested walks. Each member of a set gets one."""

    def __init__(self, ignored: str, *, enters_libraries: bool) -> None:
        """With `enters_libraries`, walk into libraries in unusual folders, such as `~/.local`."""
        self.ignored, self.enters_libraries = ignored, enters_libraries
        self.met_library_elsewhere = False
        self.environment = dict(os.environ)
        self.variables: set[str] = set()  # those that some text names
        self.reads_environment = False
        self.versions: dict[str, str] = {}
        self.classes: dict[int, tuple[type, bool]] = {}

    def is_users(self, kind: type) -> bool:
        if id(kind) not in self.classes:
            self.classes[id(kind)] = kind, is_users_class(kind)
        return self.classes[id(kind)][1]

    def version(self, package: str) -> str:
        if package not in self.versions:
            self.versions[package] = cache_code.installed_version(package)
        return self.versions[package]


class Walk(ABC):
    """One traversal of an object graph, which feeds all that it reaches into a digest."""

    def __init__(self, context: WalkContext, sets: tuple[int, ...]) -> None:
        """`sets` holds the ids of the sets that this walk is within, the innermost last."""
        self._digest = hashlib.sha256()
        self._context, self._sets = context, sets
        self._seen: dict[int, tuple[int, object]] = {}
        self._paths: set[str] = set()
        self._walked: set[str] = set()
        self._inodes: set[tuple[int, int]] = set()
        self._trust = Trust.NONE
        self._stack: list[tuple[Iterator[Any], Trust, Any]] = []
        self._unknown: dict[int, str] = {}  # what was vouched for, by the ids of its holders
        # For the second round.
        self._inputs: deque[tuple[Any, Trust]] = deque()
        self._files: list[str] = []
        self._opened_up: dict[int, object] = {}
        self._details: list[object] = []  # minor inputs, which keep an older cache valid
        self._missed = False

    def key(self, root: object, trust: Trust) -> Key:
        self._add(root, trust)
        older = self._digest.hexdigest()[:32]
        while self._inputs:
            value, trust = self._inputs.popleft()
            self._missed |= id(value) not in self._seen
            self._add(value, trust)
        for path in self._files:
            with suppress(OSError):
                status = os.stat(path)
                if (status.st_dev, status.st_ino) not in self._inodes:
                    self._missed = True
                    self._add_file(path)
        if self._context.reads_environment and not self._sets:
            self._missed, environment = True, self._context.environment
            self._note([(name, environment[name]) for name in sorted(self._context.variables)])
        if self._details:
            self._note(self._details)
        return Key(self._digest.hexdigest()[:32], None if self._missed else older)

    def _add(self, root: object, trust: Trust) -> None:
        # Not by recursion, since a user's objects may be nested to any depth.
        stack = self._stack = [(iter([root]), trust, None)]
        while stack:
            parts, self._trust, _ = stack[-1]
            for value in parts:
                if type(value) is Trusted:
                    stack.append((iter(value.parts), max(self._trust, value.trust), None))
                    break
                if inner := self._visit(value):
                    stack.append((iter(inner), self._trust, value))
                    break
            else:
                stack.pop()

    def _note(self, *facts: object) -> None:
        self._digest.update(ascii(facts).encode())

    def _set_aside(self, values: Iterable[Any]) -> None:
        """Keep inputs for the second round."""
        if self._trust < Trust.LIBRARY:
            self._inputs.extend((value, self._trust) for value in values)

    def _cannot_see(self, what: str) -> None:
        if self._trust:
            # Remember which objects hold the unknown one. If code without a `cache_key` reaches
            # them later, that must still raise.
            for _, trust, holder in reversed(self._stack):
                if not trust or id(holder) in self._unknown or has_cache_key(holder):
                    break
                if holder is not None:
                    self._unknown[id(holder)] = what
            return
        for _, _, owner in reversed(self._stack):
            if isinstance(owner, FunctionType) or self._context.is_users(type(owner)):
                named = owner if isinstance(owner, FunctionType) else type(owner)
                raise UnknownContentError(f"{what}, which {named.__qualname__} uses")
        raise UnknownContentError(what)

    def _visit(self, value: Any) -> Any:
        """Digest the value itself, and return the objects within it that are still to visit."""
        kind = type(value)
        if value is None or kind in (bool, int, float, complex):
            try:
                self._note(value)
            except ValueError:  # Python refuses to print an int of thousands of digits.
                self._note("int", hex(value))
        elif kind in (bytes, bytearray):
            self._note(len(value))
            self._digest.update(value)
        elif kind is str:
            self._add_text(value)
        elif issubclass(kind, os.PathLike):
            self._add_text(os.fsdecode(value))
            if self._context.is_users(kind):
                self._set_aside_once(value)
        elif kind is tuple:
            self._note("tuple", len(value))
            return value
        elif kind is LookedUp:
            return self._visit_once(value.module)
        else:
            if isinstance(value, ModuleType) and is_users(vars(value)):
                self._set_aside_once(value)
            return self._visit_once(value)
        return ()

    def _set_aside_once(self, value: Any) -> None:
        """Set aside all the attributes of an object that the first round knows only by a name."""
        if id(value) not in self._opened_up and self._trust < Trust.LIBRARY:
            self._opened_up[id(value)] = value
            own = cache_objects.attributes(value) if isinstance(value, os.PathLike) else vars(value)
            names = sorted(name for name in own if name == "__getattr__" or name[:2] != "__")
            self._set_aside([type(value), *named_items({name: own[name] for name in names})])

    def _visit_once(self, value: Any) -> Any:
        if issubclass(type(value), Source):
            value = reader_of(value)
        if id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
            if id(value) in self._unknown:
                self._cannot_see(self._unknown[id(value)])
            return ()
        self._seen[id(value)] = (len(self._seen), value)
        kind = type(value)
        named = value.stored_name if issubclass(kind, Reader) else None
        self._note(named or stored_name(kind) or kind.__name__)
        return self._parts(value)

    @abstractmethod
    def _parts(self, value: Any) -> Any:
        """Digest an object's direct data, and return the objects that it consists of."""

    def _set_parts(self, members: Any) -> list[str]:
        """Digest each member apart from the others, since their order differs between runs."""
        if self._sets[-1:] == (id(members),):
            return []
        if id(members) in self._sets or len(self._sets) >= _DEEPEST_SET:
            raise UnknownContentError(
                f"sets that hold each other, or that lie over {_DEEPEST_SET} deep within each other"
            )
        sets = (*self._sets, id(members))
        keys = [type(self)(self._context, sets).key(member, self._trust) for member in members]
        if any(key.older != key.digest for key in keys):
            self._details.append(sorted(key.digest for key in keys))
        self._missed |= any(key.older is None for key in keys)
        return sorted(key.older or key.digest for key in keys)

    def _add_text(self, text: str) -> None:
        self._note(text)
        if text in self._context.environment:
            self._context.variables.add(text)
        # Ignore text such as "/" or ".", which is far more often a separator than a folder's name.
        if not text.strip("./\\") or len(text) > _LONGEST_PATH or text in self._paths:
            return
        if os.path.isdir(text):
            self._paths.add(text)
            for folder, folders, files in os.walk(text, followlinks=True):
                real = os.path.realpath(folder)
                if real == os.path.realpath(self._context.ignored) or real in self._walked:
                    folders.clear()
                    continue
                self._walked.add(real)
                folders[:] = sorted(filterfalse(_HOLDS_COPIES.fullmatch, folders))
                for name in sorted(files):
                    self._add_file(os.path.join(folder, name))
        else:
            self._add_file(text)
            if text[:2] == "~/" and text.strip("~/.") and os.path.exists(os.path.expanduser(text)):
                self._set_aside([os.path.expanduser(text)])

    def _add_file(self, path: str) -> None:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            self._inodes.add((status.st_dev, status.st_ino))
            self._note(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def has_cache_key(value: Any) -> bool:
    return hasattr(value if type(value) is FunctionType else type(value), "cache_key")


def stored_name(kind: type) -> str | None:
    # Only Ladle's classes are looked up, since a user's metaclass may have no hash.
    return DIGESTED.get(kind) if str(kind.__module__).startswith("ladle.") else None


def named_items(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    # Encode the keys, so that a key such as "data" is not taken for a folder of that name.
    for key, value in mapping.items():
        yield key.encode() if isinstance(key, str) and key.isidentifier() else key, value
