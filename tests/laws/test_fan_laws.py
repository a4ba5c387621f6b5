"""The laws under `Processes(n, threads=...)`, on the sources whose reads the threads share."""

import pytest
from support.effort import examples

import ladle
from laws.checks import LAWS

SUBJECTS = ["dataset", "list", "mixed concat", "cached dataset", "echoed arrays", "draws", "mix"]


@pytest.mark.parametrize("law", [name for name, law in LAWS.items() if law.of_workers])
def test_laws_hold_on_threads_within_processes(law):
    LAWS[law].try_on(ladle.Processes(1, threads=3), examples(3, thorough=30), SUBJECTS, name="fan")
