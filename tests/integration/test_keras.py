"""Keras and tf.data. A process can have only one Keras backend, so each gets its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "keras_cases"
ENVIRONMENT = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "OMP_NUM_THREADS": "1",
    # Two devices to distribute over, and compilation that is quick instead of good.
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0",
}


@pytest.mark.parametrize("backend", ["tensorflow", "torch", "jax"])
def test_on_each_backend(backend, tmp_path):
    # First the backend's own, which set up devices or fork before anything has run.
    files = [CASES / f"on_{backend}.py", CASES / "on_all.py"]
    options = ["--noconftest", "-ppytest_timeout", "-pno:cacheprovider", f"--basetemp={tmp_path}"]
    options += ["-o", "addopts="]  # which are for xdist
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *files],
        capture_output=True,
        text=True,
        env=os.environ | ENVIRONMENT | {"KERAS_BACKEND": backend},
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
