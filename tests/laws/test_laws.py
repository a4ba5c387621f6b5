"""Each law of checks.py, over every source, order and kind of worker.

With THOROUGH, each subject is a test of its own under each kind. Otherwise that is so inline,
on threads for a law `of_workers`, and under every kind for the invariance law, which holds the
batches equal to the inline ones. For the rest, each kind of worker draws its subjects.
With QUICK, it is so only inline.
"""

import pytest
from support.effort import QUICK, THOROUGH, examples

from laws.arrangements import ARRANGED
from laws.checks import LAWS
from laws.kit import ARRANGED_SOURCES, ECHOED, READERS, WORKERS

INVARIANCE = "test_invariance_under_workers"


def stands_alone(name, subject, kind):
    # An order runs in the training process, so a worker process cannot tell one from another.
    alike = kind == "processes" and subject in ARRANGED and subject != "draws"
    costly = kind in ("processes", "threads with little room") and name != INVARIANCE
    matters = LAWS[name].of_workers and not (alike or costly or QUICK)
    return THOROUGH or kind == "inline" or matters


def cases():
    for name, law in LAWS.items():
        for kind in WORKERS:
            groups = [[one] for one in law.subjects if stands_alone(name, one, kind)]
            rest = [one for one in law.subjects if not stands_alone(name, one, kind)]
            for own in filter(None, [*groups, rest]):
                title = f"{name.removeprefix('test_')}-{own[0] if len(own) == 1 else 'any'}-{kind}"
                yield pytest.param(law, own, kind, id=title)


def examples_for(subject, kind):
    count = WORKERS[kind][1]
    if subject in ECHOED or subject in ARRANGED:
        count = max(2, count // 3)
    elif subject in READERS:
        count = max(1, count // 4)
    # Hypothesis always begins with the simplest run, so one alone would try little.
    return count if THOROUGH else max(min(count, 2), count // 3)


@pytest.mark.parametrize(("law", "own", "kind"), list(cases()))
def test_law(law, own, kind):
    workers, count = WORKERS[kind]
    count = min(
        count * (4 if law.of_workers and kind == "processes" else 1),
        sum(examples_for(one, kind) for one in own),
    )
    # The simplest run is the same in every test, and with its batches of one row the slowest.
    simplest = THOROUGH or kind == "inline" or own[0] in ARRANGED_SOURCES
    law.try_on(workers, examples(count, thorough=count), own, name=kind, simplest=simplest)
