"""docs/extending/writing.md lists the same hooks as `ladle._hooks`."""

import ast
import inspect
import re

from support import ROOT

from ladle import _hooks

PAGE = ROOT / "docs/extending/writing.md"
REQUIRED = {"__len__", "__getitem__", "__call__"}


def test_the_page_lists_every_optional_hook():
    classes = [
        one for one in ast.parse(inspect.getsource(_hooks)).body if isinstance(one, ast.ClassDef)
    ]
    members = [member for one in classes for member in one.body]
    declared = {one.name for one in members if isinstance(one, ast.FunctionDef)}
    declared |= {one.target.id for one in members if isinstance(one, ast.AnnAssign)}
    table = PAGE.read_text(encoding="utf-8").partition("## Optional hooks")[2]
    cells = re.findall(r"^\|.*?\|(.*?)\|", table, re.MULTILINE)
    assert set(re.findall(r"`(\w+)[( ]", "".join(cells))) == declared - REQUIRED
