"""Runs the checks in `mesh_cases` on real gloo processes, in one launch."""

import ast
import json
import sys
from pathlib import Path

import pytest
from support import loopback, run

CASES = Path(__file__).with_name("mesh_cases")
CHECKS = [
    f"{path.stem}.{node.name}"
    for path in sorted(CASES.glob("on_*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")
]
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks after importing torch"),
    pytest.mark.xdist_group("meshes"),
]


@pytest.fixture(scope="module")
def failures(request, tmp_path_factory):
    """For each selected check, the traceback of the first rank that failed, or None."""
    folder = tmp_path_factory.mktemp("meshes")
    selected = [
        item.callspec.params["check"] for item in request.session.items if item.path == request.path
    ]
    program = f"""
        import sys
        sys.path[:0] = {[str(CASES), str(CASES.parents[1])]}
        import launcher
        launcher.main(sys.argv[1:])
    """
    return json.loads(run(folder, program, *selected, GLOO_SOCKET_IFNAME=loopback()))


@pytest.mark.parametrize("check", CHECKS)
def test_on_four_ranks(failures, check):
    assert failures[check] is None, failures[check]
