"""The API reference is current and complete, and what is public changes only on purpose."""

import inspect
import re
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import ROOT

DOCS = ROOT / "docs"
reference = SimpleNamespace(**runpy.run_path(str(DOCS / "tools/reference.py")))
NAMES = [name for section in reference.SECTIONS.values() for name in section]
# Every line has been released. A line may gain a parameter, and must lose none.
RELEASED = Path(__file__).with_name("public_names.txt").read_text(encoding="utf-8").splitlines()


def signatures(name):
    value = reference.find(name)
    built = reference.is_built(name)
    yield f"{name}({', '.join(reference.parameters(value))})" if built else name
    for member in reference.members(value) if inspect.isclass(value) else ():
        yield f"{name}.{reference.member_signature(value, member)}"


def test_the_page_is_current_for_all_frameworks():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.render(), "Run `make docs`."


def test_the_page_has_every_public_name_of_all_frameworks():
    assert sorted(NAMES) == sorted(reference.public_names() | set(reference.GIVEN))


def test_the_signatures_of_all_frameworks_are_as_released():
    assert sorted(line for name in NAMES for line in signatures(name)) == RELEASED


@pytest.mark.parametrize("section", reference.SECTIONS, ids=str.lower)
def test_docstrings_explain_every_argument_and_member(section):
    unexplained = []
    for name in reference.SECTIONS[section]:
        value = reference.find(name)
        assert value.__doc__, name
        words = reference.parameters(value) if reference.is_built(name) else []
        words = re.findall(r"^\w+", "\n".join(words), re.MULTILINE)
        words += reference.members(value) if inspect.isclass(value) else []
        entry = reference.entry(name, reference.SECTIONS[section][name])
        unexplained += [f"{name}: {word}" for word in words if not re.search(rf"`{word}\b", entry)]
    assert unexplained == []


def pages():
    return [page for page in DOCS.rglob("*.md") if page != reference.PAGE]


def test_a_signature_on_another_page_is_the_same():
    """A signature is known by its `*`, and may end early in `...`."""
    whole_numbers = partial(re.sub, r"\.0\b", "")
    released = whole_numbers("\n".join(RELEASED))
    for page in pages():
        prose = page.read_text(encoding="utf-8").replace(",\n", ", ")
        for quoted in re.findall(r"`(?:[\w.]+\.)?(\w+\([^`]*\*, [^`]*\))`", prose):
            assert whole_numbers(quoted).removesuffix("...)") in released, page.name


def test_every_name_is_explained_on_a_page_of_its_topic():
    manual = "".join(page.read_text(encoding="utf-8") for page in pages())
    names = {line.partition("(")[0].rpartition(".")[2] for line in RELEASED} - set(reference.GIVEN)
    assert [name for name in sorted(names) if not re.search(rf"[`.]{name}\b", manual)] == []
