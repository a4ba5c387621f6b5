"""A digest of all that decides a prepared sample, so that a disk cache is never stale.

When in doubt it errs towards a new digest, which costs only a cold cache.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle.fetch.shipping import file_behind
from ladle.sources.base import Source

_BLOCK_BYTES = 2**24
_LONGEST_PATH = 4096
_CLASS_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__doc__", "__slotnames__"}) | {
    "__firstlineno__",
    "__static_attributes__",
    "_abc_impl",
    "__dataclass_fields__",
    "__annotations__",
    "__dataclass_params__",
}


def content_key(value: object, ignored: str) -> str:
    """Digest values, code and the files that they name, but for the folder `ignored`."""
    walk = _Walk(ignored)
    walk.add(value)
    return walk.digest.hexdigest()[:32]


class _Walk:
    def __init__(self, ignored: str) -> None:
        self.digest = hashlib.sha256()
        self._ignored = ignored
        self._seen: dict[int, tuple[int, object]] = {}
        self._paths: set[str] = set()
        self._walked: set[str] = set()
        self._libraries = tuple(
            os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")
        )

    def add(self, root: object) -> None:
        # Not by recursion, since a user's objects may be nested to any depth.
        stack = [iter([root])]
        while stack:
            for value in stack[-1]:
                stack.append(iter(self._visit(value)))
                break
            else:
                stack.pop()

    def _note(self, *facts: object) -> None:
        self.digest.update(ascii(facts).encode())

    def _visit(self, value: Any) -> Any:
        """Digest what is the value's own, and return its parts."""
        kind = type(value)
        if value is None or kind in (bool, int, float, complex):
            self._note(value)
        elif kind in (bytes, bytearray):
            self._note(len(value))
            self.digest.update(value)
        elif kind is str or isinstance(value, os.PathLike):
            self._add_text(os.fsdecode(value))
        elif kind is tuple:
            self._note("tuple", len(value))
            return value
        elif id(value) in self._seen:
            self._note("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._note(kind.__name__)
            return self._parts(value)
        return ()

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Source):
            return [value._made_of()]
        if kind is list:
            return [len(value), *value]
        if kind is dict:
            return [len(value), *_items(value)]
        if kind in (set, frozenset):
            return sorted(content_key(item, self._ignored) for item in value)
        if isinstance(value, np.ndarray) or backends.is_tensor(value):
            with suppress(TypeError, ValueError):
                return self._array_parts(value)
        if isinstance(value, ModuleType):
            return self._library(value.__name__) or [value.__name__, getattr(value, "__file__", 0)]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            if library := self._library(value.__module__):
                return [value.__qualname__, *library]
            members = {
                key: own for key, own in vars(value).items() if key not in _CLASS_BOOKKEEPING
            }
            return [value.__qualname__, value.__bases__, *_items(members)]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, repr(value.co_names)]
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if hasattr(kind, "cache_key"):
            return [kind, value.cache_key()]
        return [kind, getattr(value, "__dict__", {}).get("__wrapped__"), *_state_of(value)]

    def _add_text(self, text: str) -> None:
        self._note(text)
        # Separators are far more often used to split and join than to name a folder.
        if not text.strip("./\\") or len(text) > _LONGEST_PATH or text in self._paths:
            return
        if os.path.isdir(text):
            self._paths.add(text)
            for folder, folders, files in os.walk(text, followlinks=True):
                real = os.path.realpath(folder)
                if real == os.path.realpath(self._ignored) or real in self._walked:
                    folders.clear()
                    continue
                self._walked.add(real)
                folders[:] = sorted(name for name in folders if name != "__pycache__")
                for name in sorted(files):
                    self._add_file(os.path.join(folder, name))
        else:
            self._add_file(text)

    def _add_file(self, path: str) -> None:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            self._note(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _array_parts(self, value: Any) -> Any:
        array: NDArray[Any] = value if isinstance(value, np.ndarray) else backends.to_numpy(value)
        self._note(str(array.dtype), array.shape)
        if (behind := file_behind(array)) is not None:
            return [behind, array.strides]
        if array.dtype.hasobject or array.dtype.kind in "US":
            return array.ravel().tolist()
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_BYTES // max(1, rows[:1].nbytes))
        for start in range(0, len(rows), step):
            self.digest.update(rows[start : start + step].tobytes())
        return ()

    def _function_parts(self, function: FunctionType) -> Any:
        closure = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                closure.append(cell.cell_contents)
        if library := self._library(function.__module__):
            return [function.__qualname__, *library, *closure]
        names = sorted(set(_names(function.__code__)))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        # Of a user's own module, whatever this function may look up in it.
        for module in [value for value in (*used, *closure) if isinstance(value, ModuleType)]:
            if not self._library(module.__name__):
                used += [vars(module)[name] for name in names if name in vars(module)]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, *closure, *used]

    def _library(self, module: str | None) -> list[str]:
        """Return the name and version of an installed module, or nothing for a user's own."""
        package = (module or "__main__").partition(".")[0]
        if package == "ladle":
            return [package]
        file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
        if package == "__main__" or not (
            package in sys.stdlib_module_names or file.startswith(self._libraries)
        ):
            return []
        return [repr((module, str(getattr(sys.modules.get(package), "__version__", ""))))]


def _items(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    # As bytes, a key like "data" is not taken for the folder of that name.
    for key, value in mapping.items():
        yield key.encode() if isinstance(key, str) and key.isidentifier() else key, value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _state_of(value: Any) -> list[Any]:
    """Return what pickling would save of an object, or what can be seen of one that refuses."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        # A handle, such as an open file, is known by its name.
        names = [getattr(value, name, None) for name in ("name", "filename")]
        names.append(getattr(getattr(value, "file", None), "filename", None))
        return [*(name for name in names if isinstance(name, str)), getattr(value, "__dict__", 0)]
    if isinstance(reduced, str):
        return [repr(reduced)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
