"""The examples in the manual run, and its links lead somewhere."""

import re
from importlib import import_module

import numpy as np
import pytest
from support import ROOT, run

from ladle import Loader, _trees

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
RECIPES = ROOT / "docs/start/recipes.md"
MOVING = [ROOT / "docs/start/from-torch.md", ROOT / "docs/start/from-tf-data.md"]
# What would change the test's own process for good, or fork it.
NEEDS_AN_INTERPRETER = re.compile(r"init_process_group|import ray\b|ladle\.profile\(")
HEAVY = re.compile(r"import (jax|keras|tensorflow)")


def text(page):
    return page.read_text(encoding="utf-8")


def blocks(prose, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", prose, re.DOTALL | re.MULTILINE)


def sections(page):
    """Return the text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)", text(page), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def name_of(page):
    """Name a test so that it runs beside the others that import the heavy frameworks."""
    return page.stem + "-frameworks" * bool(HEAVY.search(text(page)))


@pytest.fixture
def executed(tmp_path, monkeypatch):
    """Run the examples in some prose, and return their names. No worker outlives the test."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}

    def execute(prose, title):
        code = "\n".join(blocks(prose))
        if "import torch" in code:
            import_module("torch").manual_seed(0)
        exec(compile(code, title, "exec"), names)
        return names

    yield execute
    for value in names.values():
        if isinstance(value, Loader):
            value.close()
    names.clear()


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(text(page)) and page not in (RECIPES, *MOVING)],
    ids=name_of,
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, executed):
    code = "\n".join(blocks(text(page)))
    if NEEDS_AN_INTERPRETER.search(code):
        assert run(tmp_path, f"{code}\nprint('done')").endswith("done")
    else:
        executed(text(page), page.name)


@pytest.mark.parametrize("question", sections(RECIPES))
def test_a_recipe_runs_alone(question, executed):
    recipe = sections(RECIPES)[question]
    (code,) = blocks(recipe)
    # At the prompt, a blank line ends a block, and nothing else does.
    assert not re.search(r"\n\n +\S", code)
    assert not re.search(r"^ +\S.*\n[^\s)]", code, re.MULTILINE)
    executed(recipe, question)


def test_each_whole_job_has_a_recipe_of_under_25_lines():
    table = re.findall(r"^\|.*\]\((.*)#(.*)\) \|$", text(RECIPES).partition("\n## ")[0], re.M)
    assert len(table) == 4
    for name, anchor in table:
        parts = sections(RECIPES.parent / (name or RECIPES.name))
        (heading,) = (own for own in parts if anchor_of(own) == anchor)
        assert blocks(parts[heading])[0].count("\n") < 25, heading


def plain(batch):
    """Spell out a batch of any framework, in which torch turns tuples into lists."""
    if isinstance(batch, list) or _trees.labels(batch) is not None:
        return [plain(part) for part in batch]
    return np.asarray(batch).tolist()


@pytest.mark.parametrize("page", MOVING, ids=name_of)
def test_the_calls_of_another_loader_are_translated_rightly(page, executed):
    names, parts = executed(text(page), page.name), sections(page)
    same = re.findall(r"^\| `(.*)` \| `(.*)` \|$", parts["The same batches"], re.MULTILINE)
    assert len(same) == parts["The same batches"].count("\n| ") - 2
    for theirs, ours in same:
        with eval(ours, names) as loader:
            assert list(map(plain, loader)) == list(map(plain, eval(theirs, names))), ours
    alike = re.findall(r"\| `(Loader\(.*?)` \|", parts["The same purpose"])
    assert len(alike) == parts["The same purpose"].count("Loader(")
    for ours in alike:
        with eval(ours, names) as loader:
            assert list(loader), ours


@pytest.mark.parametrize("page", [one for one in PAGES if blocks(text(one), "py")], ids=name_of)
def test_a_fragment_is_cut_from_a_program_that_is_run(page):
    """A block marked `py` is not run here. A line of `...` in it stands for lines left out."""

    def lines(code):
        return "".join(f"\n{line.strip()}" for line in code.splitlines() if line.strip())

    tests = [text(path) for path in ROOT.glob("tests/**/*.py")]
    examples = [path for path in ROOT.glob("examples/*.py") if path.stem in "".join(tests)]
    programs = [lines(code) + "\n" for code in (*tests, *map(text, examples))]
    for fragment in blocks(text(page), "py"):
        pieces = re.split(r"\n\.\.\.,?(?=\n|$)", lines(fragment))
        pattern = re.compile(r"(?:\n.*?)?".join(map(re.escape, pieces)) + "\n", re.DOTALL)
        assert any(map(pattern.search, programs)), fragment


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", text(page), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return list(map(anchor_of, headings))


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {target for target, _ in links(PAGES[0])}
