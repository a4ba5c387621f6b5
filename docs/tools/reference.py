"""Writes docs/reference/api.md from the docstrings. `make docs` runs this."""

import ast
import inspect
import re
import textwrap
import tomllib
from functools import cached_property
from importlib import import_module
from pathlib import Path

import ladle

PAGE = Path(__file__).parents[1] / "reference/api.md"
CONTENTS = tomllib.loads(Path(__file__).with_name("reference.toml").read_text(encoding="utf-8"))
# Objects that users are given and never build, with the module that defines each.
GIVEN = CONTENTS["given"]
# For each section of the page, its names, each with the guide that explains it.
SECTIONS = CONTENTS["sections"]
WIDTH = 88

INTRODUCTION = """\
# API reference

<!-- Written by docs/tools/reference.py. Edit the docstrings, and run `make docs`. -->

This page lists all that is public, and [the command](cli.md) has a page of its own. Every other
name and module is private.

A class without a signature is one that you are given and do not build. Of those, only `Batch` and
the errors can be imported. A subclass of a framework's class also has its parent's members."""


def public_names():
    """Return the names that `ladle` and its public modules export."""
    names = {*ladle.__all__, "open"}
    for module in ladle._MODULES:
        names |= {f"{module}.{name}" for name in import_module(f"ladle.{module}").__all__}
    return names


def find(name):
    module, _, last = name.rpartition(".")
    module = GIVEN.get(name, module)
    return getattr(import_module(f"ladle.{module}") if module else ladle, last)


def parameters(function, *, skip=0):
    """Spell a function's parameters and their defaults, without annotations."""
    spelt = []
    for one in list(inspect.signature(function).parameters.values())[skip:]:
        if one.kind is one.KEYWORD_ONLY and not any(own.startswith("*") for own in spelt):
            spelt.append("*")
        spelt.append(str(one.replace(annotation=one.empty)).replace("'", '"'))
    return spelt


def is_ours(kind):
    return kind.__module__.startswith("ladle.")


def assigned(kind):
    """Return the attributes that a class's own code sets on its instances."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stores = (one for one in nodes if isinstance(one, ast.Attribute) and type(one.ctx) is ast.Store)
    return {one.attr for one in stores if getattr(one.value, "id", None) == "self"}


def members(kind):
    """Return a class's public attributes and methods, less those of a framework's class."""
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base), *assigned(base)}
    for base in kind.__mro__:
        if not is_ours(base) and base.__module__.partition(".")[0] not in ("builtins", "abc"):
            names -= {*vars(base), *assigned(base)}
    return sorted(name for name in names if not name.startswith("_"))


def member_signature(kind, name):
    value = getattr(kind, name, None)
    if not callable(value):
        return name
    return f"{name}({', '.join(parameters(value, skip=inspect.isfunction(value)))})"


def is_built(name):
    """Tell whether users call a name themselves."""
    value = find(name)
    return name not in GIVEN and not (inspect.isclass(value) and issubclass(value, Exception))


def signature_block(name):
    spelt = parameters(find(name))
    call = f"ladle.{name}({', '.join(spelt)})"
    if len(call) > WIDTH:
        lines = textwrap.wrap(", ".join(spelt) + ",", WIDTH - 4, break_on_hyphens=False)
        call = "\n    ".join([f"ladle.{name}(", *lines]) + "\n)"
    return f"```python3\n{call}\n```"


def member_entries(kind):
    """Yield the methods and properties. A class's own docstring covers its plain attributes."""
    for name in members(kind):
        value = getattr(kind, name, None)
        has_docstring = callable(value) or isinstance(value, property | cached_property)
        if has_docstring and (text := inspect.getdoc(value)):
            yield f"**`{member_signature(kind, name)}`**"
            yield text


def entry(name, guide):
    value = find(name)
    parts = [f"### `{name}`"]
    if is_built(name):
        parts.append(signature_block(name))
    parts.append(inspect.cleandoc(value.__doc__ or ""))
    page = (PAGE.parents[1] / guide.partition("#")[0]).read_text(encoding="utf-8")
    title = re.match(r"# (.*)", page)[1]
    parts.append(f"Guide: [{title}]({Path('..', guide).as_posix()}).")
    if inspect.isclass(value):
        parts += member_entries(value)
    return "\n\n".join(parts)


def render():
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        links = (f"[`{name}`](#{name.replace('.', '').lower()})" for name in names)
        parts += [f"## {title}", " · ".join(links), *(entry(*own) for own in names.items())]
    # The snippets in docstrings are no whole programs. The tests run no block marked `python3`.
    return re.sub(r"^```py(thon)?$", "```python3", "\n\n".join(parts), flags=re.MULTILINE) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
