import gc
import os
import re
import signal
import sys
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite("laws.checks")

# So that no test writes an index to the user's own cache folder.
_CACHE = tempfile.TemporaryDirectory()
os.environ["LADLE_CACHE_DIR"] = _CACHE.name
# In all the tests' processes: idle threads sleep and do not spin, and XLA compiles quickly.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Only `make test-gpu` uses a GPU. The other tests expect what the frameworks do without one.
if os.environ.get("LADLE_TEST_DEVICE") != "cuda":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A shell starts a background job with Ctrl-C ignored, and the tests that send it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Hypothesis also draws the constants in those of Ladle's modules that are imported so far. The
# examples of a test would depend on the tests that ran before it.
providers.is_local_module_file = lambda path: False

# Tests whose names match run in one xdist worker, so that no other imports these frameworks.
_HEAVY = re.compile("jax|tensorflow|keras|lightning|transformers|frameworks|accumulate")


def pytest_configure():
    # This imports NumPy, which must find the environment as it is set above.
    from support.effort import examples

    settings.register_profile(
        "ladle",
        max_examples=examples(100),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("ladle")


def _group_of(item):
    """Name the tests that share a worker: a file, with its fixtures. The laws go to any."""
    if item.path.name == "test_laws.py":
        return None
    return "frameworks" if _HEAVY.search(f"{item.path.name} {item.name}") else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if (group := _group_of(item)) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))
    # The longest group goes first and the laws go last, so that the workers finish together.
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: {"frameworks": 0, None: 2}.get(_group_of(item), 1))


_modules_frozen = 0


def pytest_runtest_logstart():
    """Spare the garbage collector the frameworks, which take it a second to walk through."""
    global _modules_frozen
    if len(sys.modules) > _modules_frozen + 300:
        _modules_frozen = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _single_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
