"""The laws under `workers="auto"`, whatever it chooses, and wherever the handover falls."""

import pytest
from support.effort import examples
from support.forced_choice import AwaitedProcesses, force

import ladle
from laws.checks import LAWS

SUBJECTS = [
    *("arrays", "dataset", "bulk dataset", "cached dataset", "stream with state"),
    *("echoed arrays", "echoed stream with state", "draws", "hardest", "lanes", "mix"),
]
OF_WORKERS = [name for name, law in LAWS.items() if law.of_workers]


@pytest.mark.parametrize("law", OF_WORKERS)
@pytest.mark.parametrize(
    ("workers", "tasks"),
    [((), 3), ((ladle.Threads(3),), 1), ((ladle.Threads(3),), 9)],
    ids=["inline", "threads at once", "threads later"],
)
def test_laws_hold_across_the_choice(monkeypatch, law, workers, tasks):
    force(monkeypatch, *workers, tasks=tasks)
    LAWS[law].try_on("auto", examples(3, thorough=30), SUBJECTS, name=f"auto {tasks}")


@pytest.mark.parametrize("subject", ["dataset", "echoed stream with state", "draws"])
def test_invariance_across_a_handover_to_processes(monkeypatch, subject):
    force(monkeypatch, AwaitedProcesses(1), tasks=4)
    LAWS["test_invariance_under_workers"].try_on(
        "auto", examples(2, thorough=20), [subject], name="auto"
    )


def test_failed_samples_keep_their_places_across_the_choice(monkeypatch):
    force(monkeypatch, ladle.Threads(2), tasks=5)
    LAWS["test_failed_samples_keep_their_places"].try_on(
        "auto", examples(4, thorough=40), SUBJECTS, name="auto"
    )


def test_invariance_under_the_real_choice():
    LAWS["test_invariance_under_workers"].try_on(
        "auto", examples(4, thorough=40), SUBJECTS, name="auto"
    )
