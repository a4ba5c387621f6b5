"""Computes a disk cache's key: a digest of all the data and code that decide a prepared sample.

A cache must never be stale, so when in doubt the digest changes, which costs only a cold cache.

The digest is taken in two rounds. The first is all that Ladle 0.1.0 took, and must never change,
since stored caches are named after it. It sets aside the inputs that it passes over, and the second
round adds those. A file with the first round's name is good only if nothing was set aside.
"""

import hashlib
import io
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle.fetch.cache import code as cache_code
from ladle.fetch.cache import objects as cache_objects
from ladle.fetch.cache.code import is_in_main_folders, is_users, is_users_class
from ladle.fetch.cache.stored_names import DIGESTED
from ladle.fetch.transport.basics import file_behind
from ladle.sources.reader import Reader, Source, reader_of

_BLOCK_BYTES = 2**24
_LONGEST_PATH = 4096
_DEEPEST_SET = 50
_CLASS_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__doc__", "__slotnames__"}) | {
    "__firstlineno__",
    "__static_attributes__",
    "_abc_impl",
    "__dataclass_fields__",
    "__annotations__",
    "__dataclass_params__",
    # Pydantic derives these from the rest of a class, and writes its address into them.
    "__pydantic_core_schema__",
    "__pydantic_decorators__",
    "__pydantic_parent_namespace__",
    "__pydantic_serializer__",
    "__pydantic_validator__",
}


class Key(NamedTuple):
    """The digests that may name a cache."""

    digest: str
    # The first round's, if that saw every input.
    older: str | None


class UnknownContentError(Exception):
    """An input cannot be digested. The message names it."""


def content_key(value: object, ignored: str) -> str:
    """Return the digest after which a new cache is named."""
    return content_keys(value, ignored).digest


def content_keys(value: object, ignored: str) -> Key:
    """Digest values, code and the files that they name, but for the folder `ignored`."""
    context = _Context(ignored, enters_libraries=False)
    key = _Walk(context, ()).key(value, _Trust.NONE)
    if key.older and context.met_library_elsewhere:
        # Ladle 0.1.0 took such a library for the user's code, and stored nothing if that failed.
        with suppress(Exception):
            walk = _Walk(_Context(ignored, enters_libraries=True), ())
            return key._replace(older=walk.key(value, _Trust.LIBRARY).older)
        return key._replace(older=None)
    return key


class _Trust(IntEnum):
    """How far the walk may pass over objects that it cannot digest."""

    NONE = 0
    # The user has given a `cache_key`, which answers for whatever cannot be digested.
    VOUCHED = 1
    # A library's version answers for the globals of its code.
    LIBRARY = 2


class _Trusted(NamedTuple):
    """Parts that are walked under more trust than their owner."""

    trust: _Trust
    parts: Iterable[Any]


class _LookedUp(NamedTuple):
    """A module of which a function reads known attributes, so that the others do not count."""

    module: ModuleType


class _Context:
    """What a walk shares with the walks of the members of its sets."""

    def __init__(self, ignored: str, *, enters_libraries: bool) -> None:
        """`enters_libraries` is for those outside the main folders, such as in `~/.local`."""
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


class _Walk:
    """One traversal of an object graph, which feeds all that it reaches into a digest."""

    def __init__(self, context: _Context, sets: tuple[int, ...]) -> None:
        """`sets` holds the ids of the sets that this walk is within, the innermost last."""
        self._digest = hashlib.sha256()
        self._context, self._sets = context, sets
        self._seen: dict[int, tuple[int, object]] = {}
        self._paths: set[str] = set()
        self._walked: set[str] = set()
        self._inodes: set[tuple[int, int]] = set()
        self._trust = _Trust.NONE
        self._stack: list[tuple[Iterator[Any], _Trust, Any]] = []
        self._unknown: dict[int, str] = {}  # what was vouched for, by the ids of its holders
        # For the second round.
        self._inputs: deque[tuple[Any, _Trust]] = deque()
        self._files: list[str] = []
        self._opened_up: dict[int, object] = {}
        self._details: list[object] = []  # too slight to disqualify a stored cache
        self._missed = False

    def key(self, root: object, trust: _Trust) -> Key:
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

    def _add(self, root: object, trust: _Trust) -> None:
        # Not by recursion, since a user's objects may be nested to any depth.
        stack = self._stack = [(iter([root]), trust, None)]
        while stack:
            parts, self._trust, _ = stack[-1]
            for value in parts:
                if type(value) is _Trusted:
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
        if self._trust < _Trust.LIBRARY:
            self._inputs.extend((value, self._trust) for value in values)

    def _cannot_see(self, what: str) -> None:
        if self._trust:
            # Code that nobody has vouched for may come upon the same objects later.
            for _, trust, holder in reversed(self._stack):
                if not trust or id(holder) in self._unknown or _has_cache_key(holder):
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
        """Digest what is the value's own, and return its parts."""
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
        elif kind is _LookedUp:
            return self._visit_once(value.module)
        else:
            if isinstance(value, ModuleType) and is_users(vars(value)):
                self._set_aside_once(value)
            return self._visit_once(value)
        return ()

    def _set_aside_once(self, value: Any) -> None:
        """Set aside all the attributes of an object that the first round knows only by a name."""
        if id(value) not in self._opened_up and self._trust < _Trust.LIBRARY:
            self._opened_up[id(value)] = value
            own = cache_objects.attributes(value) if isinstance(value, os.PathLike) else vars(value)
            names = sorted(name for name in own if name == "__getattr__" or name[:2] != "__")
            self._set_aside([type(value), *_items({name: own[name] for name in names})])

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
        self._note(named or _stored_name(kind) or kind.__name__)
        return self._parts(value)

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return [len(value), *value]
        if kind is dict:
            return [len(value), *_items(value)]
        if kind in (set, frozenset):
            return self._set_parts(value)
        if isinstance(value, ModuleType):
            return self._library(value.__name__) or [value.__name__, getattr(value, "__file__", 0)]
        if isinstance(value, FunctionType):
            if kind is not FunctionType:
                self._cannot_see(f"{_describe(value)} around {value.__qualname__}")
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, CodeType):
            arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            self._details.append((arguments, value.co_flags, value.co_exceptiontable))
            return [value.co_code, value.co_consts, repr(value.co_names)]
        if (parts := self._known_parts(value)) is not None:
            if self._context.is_users(kind):
                # A user's subclass has code and attributes that its base knows nothing of.
                self._set_aside([kind, *_items(cache_objects.attributes(value))])
            return parts
        if hasattr(kind, "cache_key"):
            return [_Trusted(_Trust.VOUCHED, [kind, value.cache_key()])]
        if cache_objects.is_progress_bar(value):
            return [kind]
        parts = [kind, getattr(value, "__dict__", {}).get("__wrapped__"), *self._state_of(value)]
        # A file's name answers for what lies within its object, such as a decompressor.
        file = issubclass(kind, io.IOBase) and cache_objects.files_behind(value)
        return (
            [_Trusted(_Trust.VOUCHED, parts)] if file or cache_objects.is_plumbing(kind) else parts
        )

    def _known_parts(self, value: Any) -> Any:
        """Return the parts of a kind that is not taken apart as pickling would, or else None."""
        if issubclass(type(value), Reader):
            return [value.cache_identity()]
        if isinstance(value, np.ndarray) or backends.is_tensor(value):
            with suppress(TypeError, ValueError, RuntimeError):
                return self._array_parts(value)
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            owner = getattr(value, "__self__", None)
            trust = _Trust.VOUCHED if _has_cache_key(owner) else _Trust.NONE
            return [_Trusted(trust, [value.__func__]), owner]
        if isinstance(value, property):
            if isinstance(value.fset, FunctionType) and is_users(value.fset.__globals__):
                self._set_aside([value.fset])
            return [value.fget]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        return None

    def _set_parts(self, members: Any) -> list[str]:
        """Digest each member apart from the others, since their order differs between runs."""
        if self._sets[-1:] == (id(members),):
            return []
        if id(members) in self._sets or len(self._sets) >= _DEEPEST_SET:
            raise UnknownContentError(
                f"sets that hold each other, or that lie over {_DEEPEST_SET} deep within each other"
            )
        sets = (*self._sets, id(members))
        keys = [_Walk(self._context, sets).key(member, self._trust) for member in members]
        if any(key.older != key.digest for key in keys):
            self._details.append(sorted(key.digest for key in keys))
        self._missed |= any(key.older is None for key in keys)
        return sorted(key.older or key.digest for key in keys)

    def _add_text(self, text: str) -> None:
        self._note(text)
        if text in self._context.environment:
            self._context.variables.add(text)
        # Separators are far more often used to split and join than to name a folder.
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
                folders[:] = sorted(name for name in folders if name != "__pycache__")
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

    def _array_parts(self, value: Any) -> Any:
        array: NDArray[Any] = value if isinstance(value, np.ndarray) else backends.to_host(value)
        self._note(str(array.dtype), array.shape)
        if type(array) not in (np.ndarray, np.memmap) and getattr(array, "__dict__", None):
            # A subclass may hold more than its values, such as a mask or a unit.
            self._set_aside([array.view(np.ndarray), vars(array)])
        if (behind := file_behind(array)) is not None:
            return [behind, array.strides]
        if array.dtype.hasobject or array.dtype.kind in "US":
            return array.ravel().tolist()
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            self._digest.update(rows[start : start + step].tobytes())
        return ()

    def _class_parts(self, kind: type) -> Any:
        library, users = self._library(kind.__module__), self._context.is_users(kind)
        name = _stored_name(kind) or kind.__qualname__
        if library and not users:
            return [name, *library]
        members = {key: own for key, own in vars(kind).items() if key not in _CLASS_BOOKKEEPING}
        parts = [name, kind.__bases__, *_items(members)]
        if self._context.is_users(type(kind)):
            self._set_aside([type(kind)])
        if library:
            self._set_aside(parts)
            return [name, *library]
        return parts if users else [_Trusted(_Trust.LIBRARY, parts)]

    def _function_parts(self, function: FunctionType) -> Any:
        code, scope, users = function.__code__, function.__globals__, is_users(function.__globals__)
        closure = list(cache_code.closure_of(function).values())
        library = self._library(function.__module__)
        if library and not users:
            return [function.__qualname__, *library, *map(_looked_up, closure)]
        if _has_cache_key(function):
            # The walk of this function's parts inherits the trust.
            self._trust = max(self._trust, _Trust.VOUCHED)
            given = vars(function)["cache_key"]
            self._set_aside([given() if callable(given) else given])
        names = sorted({name for inner in cache_code.codes(code) for name in inner.co_names})
        used = [scope[name] for name in names if name in scope]
        found = list(map(_looked_up, used))
        if users:
            loaded = self._set_aside_reads(function)
            # Most of these names are of attributes, so a global may share one by chance.
            found = [
                _Trusted(
                    _Trust.NONE if name in loaded else _Trust.VOUCHED, [_looked_up(scope[name])]
                )
                for name in names
                if name in scope
            ]
        # Of a user's own module, whatever this function may look up in it.
        for module in [value for value in (*used, *closure) if isinstance(value, ModuleType)]:
            if not self._library(module.__name__):
                found += [_looked_up(vars(module)[name]) for name in names if name in vars(module)]
        closure = list(map(_looked_up, closure))
        parts = [code, function.__defaults__, function.__kwdefaults__, *closure]
        parts.append(_Trusted(_Trust.NONE if users else _Trust.LIBRARY, found))
        if library:
            # `functools.wraps` has given a user's function the name of a library's.
            self._set_aside(parts)
            return [function.__qualname__, *library, *closure]
        return parts

    def _set_aside_reads(self, function: FunctionType) -> set[str]:
        """Set aside what a function reads by other routes. Return the names that it loads."""
        reads = cache_code.Reads(function)
        self._set_aside(reads.values)
        self._details += [(name, self._context.version(name)) for name in reads.libraries]
        self._context.reads_environment |= reads.environment and self._trust < _Trust.LIBRARY
        if reads.any_global:
            self._cannot_see(f"what {function.__qualname__} reads through globals()")
        # `functools.wraps` copies the attributes of the function within, which is walked itself.
        copied = getattr(vars(function).get("__wrapped__"), "__dict__", {})
        for name, held in vars(function).items():
            if not name.startswith("__") and not (name in copied and copied[name] is held):
                self._details.append(name)
                self._set_aside([held])
        return reads.loaded

    def _library(self, module: object) -> list[str]:
        """Return the name and version of an installed module, or nothing for a user's own."""
        name, context = str(module or "__main__"), self._context
        if not is_in_main_folders(name):
            if context.enters_libraries or cache_code.is_users_module(name):
                return []
            context.met_library_elsewhere = True
        label, package = cache_code.library_label(name), name.partition(".")[0]
        # Not every library has a `__version__`.
        if label.endswith("'')") and (version := context.version(package)):
            self._details.append((package, version))
        return [label]

    def _state_of(self, value: Any) -> list[Any]:
        """Return what pickling would save of an object, and set aside what it would not."""
        kind = type(value)
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:
            return self._unpicklable_parts(value)
        if isinstance(reduced, str):
            parts: list[Any] = [repr(reduced)]
            if kind is BuiltinFunctionType:
                self._details.append(value.__module__)
            elif kind is np.ufunc:
                self._set_aside(cache_objects.contents(value) or ())
        else:
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
            if isinstance(value, (set, frozenset)) and len(value) > 1:
                parts[0] = frozenset(value)
            if isinstance(reduced[0], FunctionType) and is_users(reduced[0].__globals__):
                self._set_aside([reduced[0]])
        if self._context.is_users(kind) and not _pickles_by_default(kind):
            self._set_aside(_items(dict(cache_objects.left_out(value, parts))))
        return parts

    def _unpicklable_parts(self, value: Any) -> list[Any]:
        parts = [*cache_objects.names_of(value), getattr(value, "__dict__", 0)]
        contents = cache_objects.contents(value)
        self._set_aside(contents or ())
        users = self._context.is_users(type(value))
        if not users and (files := cache_objects.files_behind(value)):
            self._files += files
            if type(value).__module__.startswith("h5py."):
                return parts[:-1]  # Its attributes hold addresses, which differ between runs.
            return [_Trusted(_Trust.LIBRARY, parts)]
        if contents is None:
            self._unknown[id(value)] = _describe(value)
            self._cannot_see(_describe(value))
        return parts


def _has_cache_key(value: Any) -> bool:
    return hasattr(value if type(value) is FunctionType else type(value), "cache_key")


def _looked_up(value: Any) -> Any:
    return _LookedUp(value) if isinstance(value, ModuleType) else value


def _stored_name(kind: type) -> str | None:
    # Only Ladle's classes are looked up, since a user's metaclass may have no hash.
    return DIGESTED.get(kind) if str(kind.__module__).startswith("ladle.") else None


def _pickles_by_default(kind: type) -> bool:
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    return all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)


def _describe(value: Any) -> str:
    kind = type(value)
    return f"an object of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


def _items(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    # As bytes, a key like "data" is not taken for the folder of that name.
    for key, value in mapping.items():
        yield key.encode() if isinstance(key, str) and key.isidentifier() else key, value
