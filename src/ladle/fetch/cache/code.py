"""Separates user code from library code, and finds the module values that a function reads."""

import dis
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_PACKAGE_FOLDERS = tuple(f"{os.sep}{kind}-packages{os.sep}" for kind in ("site", "dist"))
_DISALLOW_INSTANTIATION, _IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 7, 1 << 8, 1 << 9


@cache
def _library_folders() -> tuple[str, ...]:
    names = "stdlib", "purelib", "platlib"
    return tuple(os.path.join(sysconfig.get_path(name), "") for name in names)


def is_in_main_folders(module: str) -> bool:
    """Tell whether a module is Ladle's, has a standard name, or is installed in this Python.

    The file names of stored caches depend on this test, so it must not change. It is wrong for
    libraries in other folders, and for a user's module that is named like a standard one.
    """
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    standard = package == "ladle" or package in sys.stdlib_module_names
    return package != "__main__" and (standard or file.startswith(_library_folders()))


def library_label(module: str) -> str:
    """Return what represents a library's code in a cache key: its name and its version."""
    package = module.partition(".")[0]
    version = str(getattr(sys.modules.get(package), "__version__", ""))
    return package if package == "ladle" else repr((module, version))


def is_users_module(module: str) -> bool:
    return is_users(getattr(sys.modules.get(module), "__dict__", None) or {"__name__": module})


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Tell whether these are the globals of a user's own module, and not of an installed one."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package in ("__main__", "ladle"):
        return package == "__main__"
    for known in (namespace, getattr(sys.modules.get(package), "__dict__", {})):
        if place := known.get("__file__") or next(iter(known.get("__path__") or ()), None):
            installed = any(folder in place for folder in _PACKAGE_FOLDERS)
            return not (installed or place.startswith(_library_folders()))
    return package not in sys.stdlib_module_names


def is_users_class(kind: type) -> bool:
    module = str(kind.__module__)
    # A class that a call such as `make_dataclass` creates reports one of these modules as its own.
    made = module in ("abc", "types") and vars(sys.modules[module]).get(kind.__name__) is not kind
    return is_written_in_python(kind) and (made or is_users_module(module))


def is_written_in_python(kind: type) -> bool:
    flags = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _DISALLOW_INSTANTIATION)
    return flags == _HEAP_TYPE and isinstance(
        vars(kind).get("__new__", staticmethod(id)), (staticmethod, FunctionType)
    )


def installed_version(package: str) -> str:
    """Return a library's version without importing it, or nothing if it is not on record."""
    if package != "ladle" and package not in sys.stdlib_module_names:
        from importlib import metadata

        with suppress(metadata.PackageNotFoundError, ValueError):
            return metadata.version(package)
    return ""


def codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            values[name] = cell.cell_contents
    return values


class Reads:
    """The indirect inputs of a function, found in its bytecode.

    The first round of the digest already covers globals, closure variables and the direct
    attributes of modules among them. This class finds the rest.

    Attributes:
        loaded: the names of the globals and closure variables that the function loads.
        values: nested attributes such as `package.config.SIZE`, and whatever the function imports
            as it runs. A module is listed if it is used as a whole, as in `getattr(config, name)`.
        libraries: the installed packages that the function imports as it runs.
        environment: whether the function reads environment variables.
        any_global: whether the function calls `globals()`, and so may read anything.
    """

    def __init__(self, function: FunctionType) -> None:
        self.loaded: set[str] = set()
        self.values: list[Any] = []
        self.libraries: list[str] = []
        self.environment = self.any_global = False
        self._globals, closure = function.__globals__, closure_of(function)
        for code in codes(function.__code__):
            self.environment |= not {"environ", "getenv"}.isdisjoint(code.co_names)
            steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
            for at, step in enumerate(steps):
                if step.opname == "IMPORT_NAME":
                    self._import(step.argval, steps[at - 2].argval, steps[at - 1].argval)
                elif step.opname in _LOADS:
                    scope = closure if step.opname.endswith("DEREF") else self._globals
                    if step.argval in scope:
                        self.loaded.add(step.argval)
                        self._follow(scope[step.argval], steps, at + 1)
                    elif scope is self._globals:
                        self._builtin(step.argval, code)

    def _follow(self, value: Any, steps: list[dis.Instruction], start: int) -> None:
        """Follow `module.attribute.attribute` for as long as it leads through a user's modules."""
        at = start
        while isinstance(value, ModuleType):
            name = steps[at].argval if steps[at].opname in _ATTRIBUTE_LOADS else None
            if value is sys and name == "argv":
                self.values.append([os.fsencode(word) for word in sys.argv])
            if not is_users(vars(value)):
                return
            if name not in vars(value):
                if name in (None, "__dict__") or "__getattr__" in vars(value):
                    self.values.append(value)
                return
            direct = at == start and not is_in_main_folders(value.__name__)
            value, at = vars(value)[name], at + 1
            if not direct and not isinstance(value, ModuleType):
                self.values.append(value)

    def _builtin(self, name: str, code: CodeType) -> None:
        self.any_global |= name == "globals"
        if name in ("eval", "exec"):
            texts = " ".join(text for text in code.co_consts if isinstance(text, str))
            words = re.findall(r"\w+", texts)
            self.values += [self._globals[word] for word in words if word in self._globals]

    def _import(self, name: str, level: int, members: tuple[str, ...] | None) -> None:
        # Import a user's own module here, so that the key does not depend on whether the function
        # has run yet. Ignore a failed import: the function will raise or handle it when it runs.
        with suppress(Exception):
            name = importlib.util.resolve_name("." * level + name, self._globals.get("__package__"))
            package = name.partition(".")[0]
            if not is_users(_namespace_of(package)):
                self.libraries.append(package)
                return
            module = __import__(name, fromlist=members or ())
            self.values += [getattr(module, member) for member in members] if members else [module]


def _namespace_of(package: str) -> Mapping[str, Any]:
    """Return enough of a package's globals to tell whose it is, without importing it."""
    if package in sys.modules:
        return vars(sys.modules[package])
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(package)
    file = spec.origin if spec.has_location else None
    return {"__name__": package, "__file__": file, "__path__": spec.submodule_search_locations}
