"""docs/reference/api.md holds all that is public, as the code has it, and nothing else."""

import ast
import inspect
import re
import textwrap
from functools import partial
from importlib import import_module

import pytest
from support import ROOT

import ladle

DOCS = ROOT / "docs"
REFERENCE = (DOCS / "reference/api.md").read_text(encoding="utf-8")
# The first two cells of each row, by the name in the first.
ROWS = {
    name: (name + signature, members.strip())
    for name, signature, members in re.findall(r"^\| `([\w.]+)(.*?)` \|(.*?)\|", REFERENCE, re.M)
}
# What users are given and never build, with the module that defines each.
GIVEN = {
    "Accumulated": "training.accumulation",
    "Batch": "batch",
    "BatchResult": "keras._loops",
    "Evaluated": "training.evaluation",
    "Location": "sources.reader",
    "MicroBatch": "training.micro",
    "PassInfo": "orders.protocol",
    "Place": "sources.windows.source",
    "Profile": "profiling.result",
    "SourceStats": "fetch.samples.stats_snapshot",
    "Stats": "fetch.samples.stats_snapshot",
    "Subset": "sources.combine.subset",
    "Trial": "profiling.result",
}


def signature(function, *, skip=0):
    """Spell the parameters and their defaults, without annotations."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = inspect.Signature([one.replace(annotation=one.empty) for one in parameters])
    return str(bare).replace("'", '"')


def is_ours(kind):
    return kind.__module__.startswith("ladle.")


def assigned(kind):
    """Return the attributes that a class's own code sets on its instances."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stores = (one for one in nodes if isinstance(one, ast.Attribute) and type(one.ctx) is ast.Store)
    return {one.attr for one in stores if getattr(one.value, "id", None) == "self"}


def members(kind):
    """Spell a class's public attributes and methods, less what it has of a framework's class."""
    names = set()
    for base in filter(is_ours, kind.__mro__):
        names |= {*vars(base), *vars(base).get("__annotations__", ()), *assigned(base)}
    for base in kind.__mro__:
        if not is_ours(base) and base.__module__.partition(".")[0] not in ("builtins", "abc"):
            names -= {*vars(base), *assigned(base)}
    spelt = []
    for name in sorted(name for name in names if not name.startswith("_")):
        value = getattr(kind, name, None)
        spelt.append(
            name + signature(value, skip=inspect.isfunction(value)) if callable(value) else name
        )
    return ", ".join(f"`{one}`" for one in spelt)


def row(name, value):
    is_class = inspect.isclass(value)
    built = name not in GIVEN and not (is_class and issubclass(value, Exception))
    return name + (signature(value) if built else ""), members(value) if is_class else ""


def public(module):
    if module == "ladle":
        return {name: getattr(ladle, name) for name in [*ladle.__all__, "open"]}
    found = import_module(f"ladle.{module}")
    return {f"{module}.{name}": getattr(found, name) for name in found.__all__}


@pytest.mark.parametrize("module", ["ladle", *ladle._MODULES])
def test_the_names_of_a_module(module):
    listed = {
        name: cells
        for name, cells in ROWS.items()
        if (name.rpartition(".")[0] or "ladle") == module and name not in GIVEN
    }
    names = public(module).items()
    assert listed == {name: row(name, value) for name, value in names if name not in GIVEN}


@pytest.mark.parametrize("name", GIVEN, ids=lambda name: f"{GIVEN[name]}.{name}")
def test_what_is_given(name):
    assert ROWS.get(name) == row(name, getattr(import_module(f"ladle.{GIVEN[name]}"), name))


def test_no_row_names_another_module():
    assert {name.rpartition(".")[0] for name in ROWS} <= {"", *ladle._MODULES}


def test_a_signature_on_another_page_is_the_same():
    """One is known by its `*`, and may end early in `...`."""
    whole_numbers = partial(re.sub, r"\.0\b", "")
    for page in DOCS.rglob("*.md"):
        prose = page.read_text(encoding="utf-8").replace(",\n", ", ")
        for quoted in re.findall(r"`(?:[\w.]+\.)?(\w+\([^`]*\*, [^`]*\))`", prose):
            assert whole_numbers(quoted).removesuffix("...)") in whole_numbers(REFERENCE), page.name


def test_every_name_is_explained_on_a_page_of_its_topic():
    pages = [page for page in DOCS.rglob("*.md") if page.name != "api.md"]
    manual = "".join(page.read_text(encoding="utf-8") for page in pages)
    names = {name.rpartition(".")[2] for name in ROWS if name not in GIVEN}
    names |= {name for _, cells in ROWS.values() for name in re.findall(r"`(\w+)", cells)}
    assert [name for name in sorted(names) if not re.search(rf"[`.]{name}\b", manual)] == []
