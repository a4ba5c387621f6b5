"""Splits containers, arrays, classes and functions into the parts that a cache's key digests."""

import io
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle import backends
from ladle.fetch.cache import code as cache_code
from ladle.fetch.cache import objects as cache_objects
from ladle.fetch.cache.code import is_in_main_folders, is_users
from ladle.fetch.cache.walk import (
    LookedUp,
    Trust,
    Trusted,
    Walk,
    has_cache_key,
    named_items,
    stored_name,
)
from ladle.fetch.transport.basics import file_behind
from ladle.sources.reader import Reader

_BLOCK_BYTES = 2**24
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


class ObjectWalk(Walk):
    """A `Walk` that knows how to split each kind of Python object into parts."""

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is list:
            return [len(value), *value]
        if kind is dict:
            return [len(value), *named_items(value)]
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
                self._set_aside([kind, *named_items(cache_objects.attributes(value))])
            return parts
        if hasattr(kind, "cache_key"):
            return [Trusted(Trust.VOUCHED, [kind, value.cache_key()])]
        if cache_objects.is_progress_bar(value):
            return [kind]
        parts = [kind, getattr(value, "__dict__", {}).get("__wrapped__"), *self._state_of(value)]
        # The file on disk represents everything in an open file object, such as a decompressor.
        file = issubclass(kind, io.IOBase) and cache_objects.files_behind(value)
        return [Trusted(Trust.VOUCHED, parts)] if file or cache_objects.is_plumbing(kind) else parts

    def _known_parts(self, value: Any) -> Any:
        """Return the parts of a reader, array, method, property or partial. Otherwise None."""
        if issubclass(type(value), Reader):
            return [value.cache_identity()]
        if isinstance(value, np.ndarray) or backends.is_tensor(value):
            with suppress(TypeError, ValueError, RuntimeError):
                return self._array_parts(value)
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            owner = getattr(value, "__self__", None)
            trust = Trust.VOUCHED if has_cache_key(owner) else Trust.NONE
            return [Trusted(trust, [value.__func__]), owner]
        if isinstance(value, property):
            if isinstance(value.fset, FunctionType) and is_users(value.fset.__globals__):
                self._set_aside([value.fset])
            return [value.fget]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        return None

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
        name = stored_name(kind) or kind.__qualname__
        if library and not users:
            return [name, *library]
        members = {key: own for key, own in vars(kind).items() if key not in _CLASS_BOOKKEEPING}
        parts = [name, kind.__bases__, *named_items(members)]
        if self._context.is_users(type(kind)):
            self._set_aside([type(kind)])
        if library:
            self._set_aside(parts)
            return [name, *library]
        return parts if users else [Trusted(Trust.LIBRARY, parts)]

    def _function_parts(self, function: FunctionType) -> Any:
        code, scope, users = function.__code__, function.__globals__, is_users(function.__globals__)
        closure = list(cache_code.closure_of(function).values())
        library = self._library(function.__module__)
        if library and not users:
            return [function.__qualname__, *library, *map(_looked_up, closure)]
        if has_cache_key(function):
            # The walk of this function's parts inherits the trust.
            self._trust = max(self._trust, Trust.VOUCHED)
            given = vars(function)["cache_key"]
            self._set_aside([given() if callable(given) else given])
        names = sorted({name for inner in cache_code.codes(code) for name in inner.co_names})
        used = [scope[name] for name in names if name in scope]
        found = list(map(_looked_up, used))
        if users:
            loaded = self._set_aside_reads(function)
            # `co_names` also lists attribute names, so a global may match one by chance. Such a
            # global is digested, but it is no error if that fails.
            found = [
                Trusted(Trust.NONE if name in loaded else Trust.VOUCHED, [_looked_up(scope[name])])
                for name in names
                if name in scope
            ]
        # From each of the user's modules, add every attribute that this function may look up.
        for module in [value for value in (*used, *closure) if isinstance(value, ModuleType)]:
            if not self._library(module.__name__):
                found += [_looked_up(vars(module)[name]) for name in names if name in vars(module)]
        closure = list(map(_looked_up, closure))
        parts = [code, function.__defaults__, function.__kwdefaults__, *closure]
        parts.append(Trusted(Trust.NONE if users else Trust.LIBRARY, found))
        if library:
            # `functools.wraps` has given a user's function the name of a library's.
            self._set_aside(parts)
            return [function.__qualname__, *library, *closure]
        return parts

    def _set_aside_reads(self, function: FunctionType) -> set[str]:
        """Set aside a function's indirect inputs (see `Reads`). Return the names that it loads."""
        reads = cache_code.Reads(function)
        self._set_aside(reads.values)
        self._details += [(name, self._context.version(name)) for name in reads.libraries]
        self._context.reads_environment |= reads.environment and self._trust < Trust.LIBRARY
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
            self._set_aside(named_items(dict(cache_objects.left_out(value, parts))))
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
            return [Trusted(Trust.LIBRARY, parts)]
        if contents is None:
            self._unknown[id(value)] = _describe(value)
            self._cannot_see(_describe(value))
        return parts


def _looked_up(value: Any) -> Any:
    return LookedUp(value) if isinstance(value, ModuleType) else value


def _pickles_by_default(kind: type) -> bool:
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    return all(getattr(kind, hook) is getattr(object, hook) for hook in hooks)


def _describe(value: Any) -> str:
    kind = type(value)
    return f"an object of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")
