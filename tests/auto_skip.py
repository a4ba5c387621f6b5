"""A pytest plugin that skips each test which turns out to need what a run has to do without.

`make test-core` lacks the frameworks. `make check` sets QUICK, which hides the frameworks and stops
a test as it starts a process. Windows lacks what worker processes and caches need. `make test` does
not load this, so it never passes over a test.
"""

import os
import re
import sys
import threading
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest

FRAMEWORKS = "accelerate jax keras lightning ml_dtypes ray tensorflow torch transformers"
# Python's words or Ladle's, in a traceback of this process or of another.
MISSED = re.compile(r"ModuleNotFoundError: (?:No module named '|ladle\.\w+ needs )(\w+)")
NO_POSIX = re.compile(r"^E .*needs? Linux or macOS\.", re.MULTILINE)
STARTS = {"os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"}
# The standard library asks these programs about the system, and they answer at once.
QUERIES = {"ldconfig", "uname"}

_in_test = False


class _WithoutFrameworks(PathFinder):
    """Finds no framework, so that libraries which look for one behave as if none were installed."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in FRAMEWORKS.split() else super().find_spec(name, path, target)


def _skip_at_a_new_process(event, arguments):
    # An exception in another thread would not end the test, and might leave it waiting.
    if event in STARTS and _in_test and threading.current_thread() is threading.main_thread():
        program = os.path.basename(os.fsdecode(arguments[0])) if arguments else ""
        if program not in QUERIES:
            pytest.skip("starts a process")


if os.environ.get("QUICK"):
    sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutFrameworks
    sys.addaudithook(_skip_at_a_new_process)
ABSENT = [name for name in FRAMEWORKS.split() if not find_spec(name)]


def _missed(text):
    """Return the reason to skip, if the text tells of something that is absent."""
    if NO_POSIX.search(text):
        return "needs Linux or macOS"
    names = set(MISSED.findall(text)).intersection(ABSENT)
    return f"needs {min(names)}" if names else None


def _watched():
    global _in_test
    _in_test = True
    try:
        return (yield)
    except ModuleNotFoundError as error:
        # The report would show this too, but pytest is slow to write a traceback.
        if reason := _missed(f"ModuleNotFoundError: {error}"):
            pytest.skip(reason)
        raise
    finally:
        _in_test = False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _watched())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _watched())


def _skip_if_missed(report, path):
    if report.failed and (reason := _missed(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (str(path), 0, reason)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_missed((yield), collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_missed((yield), item.path)
