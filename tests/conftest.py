import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

# So that no test writes an index to the user's own cache folder.
_CACHE = tempfile.TemporaryDirectory()
os.environ["LADLE_CACHE_DIR"] = _CACHE.name

settings.register_profile(
    "ladle",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("ladle")
# Hypothesis also draws the constants in those of Ladle's modules that are imported so far. The
# examples of a test would depend on the tests that ran before it.
providers.is_local_module_file = lambda path: False


@pytest.fixture(autouse=True)
def _single_rank(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
