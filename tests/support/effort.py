"""How much the tests try: a little under `make check`, and everything with THOROUGH=1."""

import os

THOROUGH = bool(os.environ.get("THOROUGH"))
QUICK = bool(os.environ.get("QUICK")) and not THOROUGH


def examples(usual, thorough=None):
    """Scale a property test's examples, so that `make test` stays well under 15 minutes."""
    if THOROUGH:
        return thorough or 3 * usual
    # Hypothesis always begins with the simplest example, so one alone would try little.
    return max(min(usual, 2), usual // 5 if QUICK else -(-usual * 3 // 5))
