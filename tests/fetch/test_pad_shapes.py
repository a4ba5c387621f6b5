"""`Pad` with a fixed length, along other axes, and with each row's length."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, every_worker
from support.columnar import whole

import ladle
from ladle import Pad


@given(st.data(), st.sampled_from(["right", "left"]), st.integers(1, 3))
def test_equals_numpy_pad(data, side, multiple_of):
    ndim = data.draw(st.integers(1, 3))
    axes = data.draw(st.lists(st.integers(0, ndim - 1), min_size=1, unique=True))
    fixed = [data.draw(st.sampled_from([None, 3, 5])) for _ in axes]
    sizes = (st.integers(0, 3) if axis in axes else st.just(2) for axis in range(ndim))
    shapes = data.draw(st.lists(st.tuples(*sizes), min_size=1, max_size=4))
    rows = [np.arange(np.prod(shape), dtype=np.int16).reshape(shape) for shape in shapes]
    target = list(np.max(shapes, 0))
    for axis, length in zip(axes, fixed, strict=True):
        target[axis] = -(-(length or target[axis]) // multiple_of) * multiple_of

    def by_hand(row, target, value):
        gaps = [(0, width - size) for size, width in zip(row.shape, target, strict=True)]
        return np.pad(row, gaps if side == "right" else np.flip(gaps, 1), constant_values=value)

    kept = sorted(axes)
    expected = (
        np.array([by_hand(row, target, -7) for row in rows]),
        np.array(
            [
                by_hand(np.ones(own[kept], bool), np.take(target, kept), 0)
                for own in np.array(shapes)
            ]
        ),
        np.array(shapes)[:, axes],
    )
    named = [axis - ndim * data.draw(st.booleans()) for axis in axes]
    pad = Pad(
        -7, length=fixed, axis=named, side=side, multiple_of=multiple_of, mask=True, lengths=True
    )
    assert_same(pad(rows), expected)
    if len(set(shapes)) == 1:
        assert_same(pad._of_columns(np.array(rows)), expected)


def test_by_field_in_nested_samples_with_tensors():
    import torch

    samples = [
        {"sound": torch.ones(2, n), "target": ([5] * n, [1.0]), "fixed": np.ones(9)} for n in (1, 3)
    ]
    pad = Pad(
        {"fixed": None},
        length={"target": {0: 4}},
        axis={"sound": 1},
        lengths=["sound", "sample['target'][0]"],
    )
    expected = {
        "sound": np.array([[[1, 0, 0]] * 2, [[1, 1, 1]] * 2], np.float32),
        "target": (np.array([[5, 0, 0, 0], [5, 5, 5, 0]]), np.ones((2, 1))),
        "fixed": np.ones((2, 9)),
        "sound_lengths": np.array([1, 3]),
        "target.0_lengths": np.array([1, 3]),
    }
    assert_same(pad(samples), expected)


def test_a_tokenizers_mask_is_as_long_as_its_tokens():
    batch = Pad(length={"input_ids": 3})([{"input_ids": [7], "attention_mask": [1]}])
    assert batch["attention_mask"].tolist() == [[1, 0, 0]]


def test_missing_and_empty_rows_along_other_axes():
    padded, lengths = Pad(axis=1, lengths=True)([None, [[1, 2]], [], [[]]])
    assert_same(padded, np.array([[[0, 0]], [[1, 2]], [[0, 0]], [[0, 0]]]))
    assert lengths.tolist() == [0, 2, 0, 0]
    assert Pad(axis=(0, 1), length=2)([[], []]).shape == (2, 2, 2)


def test_a_tables_lists_of_lists_pad_along_their_inner_axis():
    table = pa.table(
        {"sound": [None, [[1.0], [2.0]], [[3.0, 4.0], [5.0, 6.0]]], "words": [[], ["a"], []]}
    )
    data = whole(table, collate=Pad(axis=1, lengths=True))
    assert data["sound"].tolist() == [[[0, 0], [0, 0]], [[1, 0], [2, 0]], [[3, 4], [5, 6]]]
    assert data["lengths"].tolist() == [0, 1, 2] and data["words"] == [[], ["a"], []]
    missing = whole(table, 1, collate=Pad(axis={"sound": (0, 1)}, length=2))
    assert missing["sound"].shape == (1, 2, 2) and missing["words"] == [[]]


@every_worker
def test_in_a_loader(workers):
    images = [np.ones((n, 7 - n, 3), np.uint8) for n in range(1, 7)]
    pad = Pad(length=(8, None), axis=(0, 1), mask=True, lengths=True)
    with ladle.Loader(images, 4, collate=pad, workers=workers, last="pad") as loader:
        parts = [part for batch in loader.batches() for part in batch.microbatches(3)]
    for part in parts:
        image, mask, lengths = part.data
        assert image.shape[1] == 8 and (image[..., 0] == mask).all()
        assert lengths.tolist() == [[n + 1, 6 - n] for n in part.ids]


@pytest.mark.parametrize(
    "source", [list, lambda rows: pa.table({"x": rows})], ids=["rows", "table"]
)
def test_a_longer_sample_stops_the_loader_at_its_batch(source):
    batches = iter(ladle.Loader(source([[1]] * 7 + [[1] * 4]), 2, collate=Pad(length=3)))
    for _ in range(3):
        next(batches)
    with pytest.raises(ladle.SampleError, match=r"6, 7.*length 4 along axis 0 in row 1"):
        next(batches)


def test_a_pad_that_was_pickled_without_these_arguments():
    old = Pad.__new__(Pad)
    vars(old).update(_value=1, _side="left", _multiple_of=1, _mask=False)
    assert pickle.loads(pickle.dumps(old))([[2], [3, 4]]).tolist() == [[1, 2], [3, 4]]


def test_repr():
    pad = Pad(length=[4, None], axis=[0, -1], lengths=True)
    assert repr(pad).endswith("mask=False, length=(4, None), axis=(0, -1), lengths=True)")


REFUSALS = [
    (lambda: Pad(length=0), "length is 0"),
    (lambda: Pad(length={"a": 2.5}), "length must be a whole number"),
    (lambda: Pad(length=10**9), "the limit is"),
    (lambda: Pad(length=(2, 3)), "one for each axis"),
    (
        lambda: Pad(length=(2, 3), axis={0: (0, 1)})([([[1]], [1])]),
        r"for sample\[1\], and axis is 0",
    ),
    (lambda: Pad(length=2, multiple_of=4)([[1, 2, 3]]), "Pad cuts nothing"),
    (lambda: Pad(length={"b": 2})([{"a": [1]}]), "length names the field 'b'"),
    (lambda: Pad(axis={"b": 1})([{"a": [1]}]), "axis names the field 'b'"),
    (lambda: Pad(axis=None), "axis must be a whole number"),
    (lambda: Pad(axis=()), "at least one axis"),
    (lambda: Pad(axis=(1, 1)), "each once"),
    (lambda: Pad(axis=(0, -1))([[1]]), "each once"),
    (lambda: Pad(axis=1)([{"a": [1]}]), r"sample\['a'\] has the shape \(1,\)"),
    (lambda: Pad(axis=1)([np.ones((2, 3)), np.ones((1, 3))]), r"\(1, 3\) in row 1.*only axis 1"),
    (lambda: Pad(axis=-1)([np.ones((2, 3)), np.ones(3)]), "as many axes"),
    (lambda: Pad(lengths=8), "use length="),
    (lambda: Pad(lengths=["b"])([{"a": [1], "b": 1}]), "not a padded sequence"),
    (lambda: Pad(lengths=True)([{"a": [1], "lengths": 1}]), "have already"),
]


@pytest.mark.parametrize(("make", "message"), REFUSALS, ids=[pair[1] for pair in REFUSALS])
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
