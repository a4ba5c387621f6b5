"""Gives Ladle a test's own clock.

Each module binds `perf_counter` when it is imported, since the hot paths should not look it up.
"""

import pkgutil
import sys
from importlib import import_module


def use_clock(clock, patch=setattr):
    """Have loading, steering and reports read `clock()`. Pass `monkeypatch.setattr` to undo it."""
    for package in map(import_module, ("ladle.fetch", "ladle.steering", "ladle.report")):
        # Ladle imports some modules late, and those would bind the real clock.
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(found.name)
    for name, module in list(sys.modules.items()):
        if name.startswith("ladle.") and "perf_counter" in vars(module):
            patch(module, "perf_counter", clock)
