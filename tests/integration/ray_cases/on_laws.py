"""The shared laws, with actors as the workers."""

import pytest
from laws.checks import LAWS
from laws.kit import READERS, SUBJECTS
from support.effort import THOROUGH, examples

from ladle.ray import Actors

pytestmark = pytest.mark.usefixtures("_recycled")
# Actors refuse a cache.
ALL = [subject for subject in SUBJECTS if "cached" not in subject]
# The others make each actor import a large library.
LIGHT = [subject for subject in ALL if subject not in READERS and subject != "tensors"]
# The simplest run has batches of one row, and so the most round trips.
OPTIONS = {"name": "actors", "simplest": THOROUGH}


@pytest.mark.parametrize("name", LAWS)
def test_law(name):
    law = LAWS[name]
    count = examples(4, thorough=40) if law.of_workers else examples(2, thorough=20)
    workers = Actors(2 if law.of_workers else 1, num_cpus=0)
    law.try_on(workers, count, ALL if THOROUGH else LIGHT, **OPTIONS)


@pytest.mark.parametrize("subject", ALL)
def test_every_subject(subject):
    LAWS["test_invariance_under_workers"].try_on(Actors(1, num_cpus=0), 2, [subject], **OPTIONS)
