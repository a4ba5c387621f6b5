"""The laws for `RandomCrop` and `Normalize`, whose batches are made in a way of their own."""

from dataclasses import dataclass, fields

import numpy as np
import pytest
from support.effort import examples

import ladle
from laws.checks import LAWS, assert_same_batches
from laws.image_sources import photographs
from laws.kit import Law, Run

# Rows of 24 KiB, so that batches of a few go through slabs, and single rows do not.
CROP = ladle.RandomCrop((40, 51), area=(0.2, 1), flip=True)
NORMALIZE = ladle.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.25], channels_first=True)
SUBJECTS = ["arrays", "cached dataset", "echoed arrays", "stream"]
WORKERS = {
    "default": (None, 4),
    "threads": (ladle.Threads(3), 3),
    "processes": (ladle.Processes(2), 1),
}


@dataclass(frozen=True)
class CropRun(Run):
    def loader(self, rank=0, **options):
        callbacks = {
            "prepare": None,
            "augment": CROP,
            "collate": None,
            "batch_transform": NORMALIZE,
        }
        return super().loader(rank, **callbacks | options)

    def make_source(self):
        files, masks = (own[: self.samples] for own in photographs())
        ids = np.arange(self.samples)
        source = ladle.Images(files, ids, masks if self.seed % 2 else None, decode=not self.streams)
        return ladle.Stream(lambda: map(source.__getitem__, ids)) if self.streams else source


def same_as_by_hand(run, data):
    """The two give what they give when a user's own functions call them."""
    by_hand = {
        "augment": lambda sample, rng: CROP(sample, rng),
        "batch_transform": lambda batch, rng: NORMALIZE(batch, rng),
    }
    with run.loader() as loader:
        expected = run.batches(run.loader(workers=0, **by_hand), epochs=1)
        assert_same_batches(run.batches(loader, epochs=1), expected)


def invariance_under_ranks(run, data):
    def rows(step):
        return sorted(row.tobytes() for batch in step for row in batch.data[0][batch.mask])

    single = run.but(ranks=1, workers=0).steps(epochs=1)
    assert list(map(rows, run.steps(epochs=1))) == list(map(rows, single))


def ownership(run, data):
    expected, kept = list(run.batches(run.loader(workers=0), epochs=2)), []
    with run.loader() as loader:
        for batch in run.batches(loader, epochs=2):
            assert_same_batches([batch], [expected[batch.step]])
            for array in (*batch.data, *loader.peek()):
                array[...] = batch.step % 100
            kept.append(batch)
    assert all((array == batch.step % 100).all() for batch in kept for array in batch.data)


CHECKS = {
    "invariance": LAWS["test_invariance_under_workers"].check,
    "resume": LAWS["test_resume"].check,
    "by hand": same_as_by_hand,
    "ranks": invariance_under_ranks,
    "ownership": ownership,
}
CASES = [(name, "default") for name in CHECKS] + [
    ("invariance", "threads"),
    ("by hand", "processes"),
]


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_law(name, kind):
    def check(run, data):
        given = {field.name: getattr(run, field.name) for field in fields(Run)}
        CHECKS[name](CropRun(**given), data)

    workers, count = WORKERS[kind]
    law = Law(check, SUBJECTS, ("keep", "pad", "drop"), of_workers=True)
    law.try_on(workers, examples(count, thorough=25), name=f"{name} {kind}", simplest=False)
