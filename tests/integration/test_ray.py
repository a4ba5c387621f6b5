"""Ray reads its settings as it is imported, and takes over its process. So it gets its own."""

import os
import subprocess
import sys

import pytest
from support import ROOT, TESTS

FOLDERS = [TESTS, TESTS / "integration/ray_cases", ROOT / "examples"]


def run_cases(files, folder):
    paths = [*map(str, FOLDERS), *filter(None, [os.environ.get("PYTHONPATH")])]
    options = ["-pcluster", "-pno:cacheprovider", f"--basetemp={folder}", "-x", "--durations=8"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        check=False,
    )


@pytest.mark.timeout(3600 if os.environ.get("THOROUGH") else 1200)
def test_on_a_local_ray(tmp_path):
    # The last of these shuts Ray down.
    files = [
        TESTS / "integration/ray_cases" / f"on_{name}.py" for name in ("laws", "train", "actors")
    ]
    done = run_cases(files, tmp_path)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
