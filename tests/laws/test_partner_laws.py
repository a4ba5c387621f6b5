"""The laws, with partners from the echo buffer. Ranks bend them: test_within_echo.py says how."""

from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
from support.effort import THOROUGH, examples

import ladle
from laws.arrangements import ledger
from laws.checks import LAWS
from laws.kit import WORKERS, Run

SUBJECTS = ["echoed arrays", "echoed, cached bulk dataset"]
# Without THOROUGH, only the laws that compare draws are tried, on these kinds of worker.
USUAL = {
    "test_invariance_under_workers": ["threads", "threads with little room", "processes"],
    "test_resume": ["threads with little room"],
    "test_ownership": ["inline"],
    "test_loud_failure": ["inline"],
    "test_failed_samples_keep_their_places": ["inline"],
}
OWN = [
    name
    for name, law in LAWS.items()
    if SUBJECTS[0] in law.subjects and name != "test_invariance_under_ranks"
]


class RunWithPartners(Run):
    def ordering(self):
        # Classes of four or five, so that the buffer has no partner for many a row.
        n, within = self.samples, {"within": "echo"}
        few, many = np.arange(n) % 3, np.arange(n) % (n // 4)
        named = {
            "rare": ladle.Draws(2, same=many, exclude_self=True, replace=False, **within),
            "hard": ladle.Draws(1, other=few, hard=ledger(n), **within),
            "pool": ladle.Draws(2, shared=True, **within),
            "fresh": ladle.Draws(1, same=few),
        }
        return super().ordering() | {"draws": named}


def cases():
    for name in OWN:
        for kind in WORKERS if THOROUGH else USUAL.get(name, ()):
            yield pytest.param(LAWS[name], kind, id=f"{name.removeprefix('test_')}-{kind}")


@pytest.mark.parametrize(("law", "kind"), list(cases()))
def test_law(law, kind):
    @wraps(law.check)
    def check(run, data):
        law.check(RunWithPartners(**vars(run)), data)

    workers, thorough = WORKERS[kind]
    count = examples(2, thorough=thorough)
    replace(law, check=check).try_on(workers, count, SUBJECTS, name=kind, simplest=THOROUGH)
