"""Finds the contents of objects that cannot be pickled, or that pickle only part of themselves."""

import _thread
import copyreg
import gc
import io
import itertools
import mmap
import os
import struct
import sys
import threading
import types
import weakref
from collections.abc import ItemsView, KeysView, ValuesView
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from queue import SimpleQueue
from typing import Any

import numpy as np

from ladle.fetch.cache.code import is_written_in_python

_WITHOUT_DATA = (
    _thread.LockType,
    _thread.RLock,
    threading.local,
    SimpleQueue,
    types.GetSetDescriptorType,
    types.ClassMethodDescriptorType,
)
# The classes of these modules coordinate or report work. They do not decide a sample.
_PLUMBING = ("threading", "_thread", "_multiprocessing", "logging", "concurrent", "tqdm")


def is_plumbing(kind: type) -> bool:
    module = str(kind.__module__)
    return module.partition(".")[0] in _PLUMBING or module == "multiprocessing.heap"


def is_progress_bar(value: Any) -> bool:
    """Tell whether `value` is an active tqdm bar, whose clock would change the key at each run."""
    bar = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    return bar is not None and isinstance(value, bar) and not value.disable


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {**(own or {}), **slots}


def contents(value: Any) -> list[Any] | None:
    """Return an unpicklable object's contents other than its `__dict__`, or None if unknown."""
    kind = type(value)
    with suppress(Exception):
        if isinstance(value, np.ufunc):
            # A ufunc from `np.frompyfunc` wraps a function that no attribute exposes.
            made = value.__name__.endswith("(vectorized)")
            return [held for held in gc.get_referents(value) if made and callable(held)]
        if kind in copyreg.dispatch_table:
            return list(copyreg.dispatch_table[kind](value)[1:])
        if kind is types.MappingProxyType:
            return gc.get_referents(value)
        if kind.__module__ == "builtins" and isinstance(value, (KeysView, ValuesView, ItemsView)):
            return [list(value)]
        if isinstance(value, memoryview):
            return [value.format, value.shape, value.tobytes()]
        if isinstance(value, struct.Struct):
            return [value.format]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, ContextVar):
            return [value.get(_default_of(value))]
        if isinstance(value, itertools.count):
            return [repr(value)]
        if kind.__module__ in ("_hashlib", "_blake2"):
            return [value.digest()]
        if isinstance(value, _WITHOUT_DATA) or is_plumbing(kind) or _is_output(value):
            return []
        if all(map(is_written_in_python, kind.__mro__[:-1])):
            in_dict = getattr(value, "__dict__", {})
            return [pair for pair in attributes(value).items() if pair[0] not in in_dict]
    return None


def _default_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return None


def _is_output(value: Any) -> bool:
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    if any(value is stream for stream in streams):
        return True
    return issubclass(type(value), io.IOBase) and (value.closed or not value.readable())


def names_of(handle: Any) -> list[str]:
    """Return the name and file name of a handle, such as an open file or an HDF5 dataset."""
    names = [getattr(handle, name, None) for name in ("name", "filename")]
    names.append(getattr(getattr(handle, "file", None), "filename", None))
    return [name for name in names if isinstance(name, str)]


def files_behind(handle: Any) -> list[str]:
    """Return the files that hold a handle's data, or an empty list if they are unknown."""
    with suppress(Exception):
        if isinstance(handle, mmap.mmap):
            return _mapped_file(handle)
        if (sqlite := sys.modules.get("sqlite3")) and isinstance(handle, sqlite.Cursor):
            handle = handle.connection
        if sqlite and isinstance(handle, sqlite.Connection):
            cursor = handle.cursor()
            cursor.row_factory = None
            paths = [os.fsdecode(row[2]) for row in cursor.execute("PRAGMA database_list")]
            logs = [log for path in paths if os.path.isfile(log := f"{path}-wal")]
            return [*paths, *filter(os.path.getsize, logs)] if all(paths) else []
        if isinstance(handle, io.IOBase) or hasattr(handle, "filename") or hasattr(handle, "file"):
            return list(filter(os.path.isfile, names_of(handle)))
    return []


def _mapped_file(mapped: mmap.mmap) -> list[str]:
    address = np.frombuffer(mapped, np.uint8).ctypes.data
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, access, *_, path = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            # A private map may have been written to.
            if low <= address < high and access.endswith(b"s") and os.path.isfile(path):
                return [os.fsdecode(path)]
    return []


def left_out(value: Any, saved: list[Any]) -> list[tuple[str, Any]]:
    """Return the attributes that an object's own way of pickling leaves out of `saved`.

    Handles and empty values do not count, since a dataset often opens its files at first use.
    """
    kept = {id(part) for part in saved}
    for part in saved:
        if isinstance(part, (tuple, list)):
            kept.update(map(id, part))
    states = [part for part in saved if isinstance(part, dict)]
    return [
        (name, held)
        for name, held in attributes(value).items()
        if not any(name in state and state[name] is held for state in states)
        and not (id(held) in kept and not states)
        and not (isinstance(value, Enum) and name.startswith("_"))
        and _is_data(held)
    ]


def _is_data(value: Any) -> bool:
    if value is None or type(value) in (dict, list, set):
        return bool(value)
    if isinstance(value, (type, types.FunctionType, types.ModuleType)):
        return True
    try:
        value.__reduce_ex__(4)
    except Exception:
        return bool(contents(value))
    return True
