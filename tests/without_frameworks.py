"""A pytest plugin for `make test-core`: a test that fails for want of a framework is skipped.

Only that command loads it, so the whole suite never passes over a framework that is missing.
"""

import re
from importlib.util import find_spec

import pytest

FRAMEWORKS = "accelerate jax keras lightning ml_dtypes ray tensorflow torch transformers"
ABSENT = [name for name in FRAMEWORKS.split() if not find_spec(name)]
# Python's words or Ladle's, in a traceback of this process or of another.
MISSED = re.compile(r"ModuleNotFoundError: (?:No module named '|ladle\.\w+ needs )(\w+)")


def _skip_if_missed(report, path):
    if report.failed and (names := set(MISSED.findall(report.longreprtext)).intersection(ABSENT)):
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"needs {min(names)}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_missed((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_missed((yield), item.path)
