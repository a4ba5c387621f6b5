"""`Pad` warns once of labels that it fills with a real token. Any other warning fails a test."""

import numpy as np
import pyarrow as pa
import pytest

import ladle
from ladle import Pad

# The first batches of two need no padding.
TOKENS = [[1, 2]] * 8 + [[1], [1, 2, 3]] * 4
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
SOURCES = {"samples": ROWS, "table": pa.Table.from_pylist(ROWS)}


@pytest.mark.parametrize("source", SOURCES)
def test_once_in_a_loop_without_workers(source):
    loader = ladle.Loader(SOURCES[source], 2, collate=Pad())
    with pytest.warns(UserWarning, match=r"with 0, .*Pad\(\{'labels': -100\}\)") as caught:
        for size in (2, 3, 2):
            loader.batch_size = size
            list(loader)
    assert [one.filename for one in caught] == [__file__]


def test_once_when_called_and_the_remedy_names_a_nested_field():
    pad, samples = Pad(9, length=2), [(0, {"labels": np.ones(1, np.uint8)})]
    with pytest.warns(UserWarning, match=r"with 9, .*Pad\(\{1: \{'labels': -100\}\}\)"):
        pad(samples)
    pad(samples)


def test_along_other_axes():
    with pytest.warns(UserWarning, match="real token"):
        Pad(axis=(0, 1))([{"labels": np.ones((2, n), int)} for n in (1, 2)])


@pytest.mark.parametrize("source", SOURCES)
def test_quiet_with_an_ignore_index_or_no_padding(source):
    for value in (-1, {"labels": -100}):
        assert len(list(ladle.Loader(SOURCES[source], 2, collate=Pad(value)))) == 8
    assert len(list(ladle.Loader(SOURCES[source], 1, collate=Pad()))) == 16


@pytest.mark.parametrize("labels", [[[0.5], []], [[True], []], [1, 2], [[], []], [["a"], []]])
def test_quiet_where_labels_are_no_padded_integers(labels):
    assert len(Pad()([{"labels": own} for own in labels])["labels"]) == 2
