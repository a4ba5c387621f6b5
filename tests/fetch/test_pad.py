"""The Pad collator."""

from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, every_worker

import ladle
from ladle import Pad

Pair = namedtuple("Pair", "tokens label")


@dataclass
class Record:
    tokens: list
    label: int


@given(
    st.lists(st.lists(st.integers(-(2**40), 2**40), max_size=9), min_size=1, max_size=5),
    st.sampled_from(["right", "left"]),
    st.integers(1, 5),
    st.sampled_from([list, lambda row: np.array(row, np.int64)]),
)
def test_pads_as_by_hand(rows, side, multiple_of, kind):
    width = min(n for n in range(0, 20, multiple_of) if n >= max(map(len, rows)))

    def by_hand(row, value):
        filling = [value] * (width - len(row))
        return row + filling if side == "right" else filling + row

    batch = Pad(-7, side=side, multiple_of=multiple_of, mask=True)(list(map(kind, rows)))
    padded = np.array([by_hand(row, -7) for row in rows], np.int64)
    assert_same(batch, (padded, np.array([by_hand([1] * len(row), 0) for row in rows], bool)))


@pytest.mark.parametrize("side", ["right", "left"])
def test_equals_torch_pad_sequence(side):
    import torch

    rows = [torch.rand(length, 3) for length in (2, 0, 5)]
    expected = torch.nn.utils.rnn.pad_sequence(rows, True, 0.5, side)
    assert_same(Pad(0.5, side=side)(rows), expected.numpy())
    halves = Pad(0.5, side=side)([row.bfloat16() for row in rows])
    assert halves.astype(np.float32).tolist() == expected.bfloat16().tolist()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, 2], [0.5]], np.array([[1, 2], [0.5, 0]])),
        ([[1, 2.5], [3]], np.array([[1, 2.5], [3, 0]])),
        ([[True], [False, True]], np.array([[True, False], [False, True]])),
        ([[], np.ones(1, np.uint8)], np.array([[0], [1]], np.uint8)),
        ([np.array([]), [1]], np.array([[0], [1]])),
        ([[[1, 2]], []], np.array([[[1, 2]], [[0, 0]]])),
        ([[(1, 2)], [np.array([3, 4])]], np.array([[[1, 2]], [[3, 4]]])),
        ([range(2), range(1)], np.array([[0, 1], [0, 0]])),
        ([pd.Series([1, 2]), pd.Series([3], index=[7])], np.array([[1, 2], [3, 0]])),
        ([[], []], np.zeros((2, 0), np.int64)),
        ([[], np.zeros((0, 3), np.float32)], np.zeros((2, 0, 3), np.float32)),
        ([[2**63], []], np.array([[2**63], [0]], np.uint64)),
    ],
)
def test_dtypes_and_empty_sequences(rows, expected):
    assert_same(Pad()(rows), expected)


def test_each_field_has_its_own_length_and_value_and_the_rest_is_collated():
    image = np.ones((3, 2), np.float32)
    samples = [
        {"labels": [5], "input_ids": [7, 8, 9], "n": 1, "text": "a", "words": [], "image": image},
        {"input_ids": [7], "labels": [5, 6], "n": 2, "text": "b", "words": ["x"], "image": image},
    ]
    pad = Pad({"labels": -100, "image": None}, multiple_of=2, mask=True)
    expected = {
        "labels": np.array([[5, -100], [5, 6]]),
        "input_ids": np.array([[7, 8, 9, 0], [7, 0, 0, 0]]),
        "n": np.array([1, 2]),
        "text": ["a", "b"],
        "words": [[], ["x"]],
        "image": np.array([image, image]),
        "attention_mask": np.array([[1, 1, 1, 0], [1, 0, 0, 0]], bool),
    }
    assert_same(pad(samples), expected)


@pytest.mark.parametrize("mask", [False, True])
def test_a_tokenizers_mask_is_kept_and_padded_with_zeros(mask):
    samples = [
        UserDict(input_ids=row, attention_mask=own) for row, own in [([4, 5], [0, 1]), ([4], [1])]
    ]
    batch = Pad(50256, mask=mask)(samples)
    assert type(batch) is UserDict
    assert batch["input_ids"].tolist() == [[4, 5], [4, 50256]]
    assert batch["attention_mask"].tolist() == [[0, 1], [1, 0]]


def test_masks_in_each_container():
    rows, padded = [([1], 0), ([2, 3], 1)], (np.array([[1, 0], [2, 3]]), np.array([0, 1]))
    mask = padded[0] > 0
    assert_same(Pad(mask=True)(rows), (*padded, mask))
    for kind in (Pair, Record):
        assert_same(Pad(mask=True)([kind(*row) for row in rows]), (kind(*padded), mask))
    assert_same(Pad(mask=["tokens"])([Pair(*row) for row in rows]), (Pair(*padded), mask))
    assert_same(Pad({"tokens": 0})([Pair(*row) for row in rows]), Pair(*padded))


def test_masks_for_named_fields_and_nested_values():
    pairs = [([1], [4, 5, 6]), ([2, 3], [7])]
    source, target, *masks = Pad({1: -1}, mask=[1, 0])(pairs)
    assert_same(masks, [target > 0, source > 0])
    batch = Pad(mask=["from", "to"])([{"from": one, "to": other} for one, other in pairs])
    assert_same([batch["to_mask"], batch["from_mask"]], masks)
    assert_same(
        Pad({"pair": {1: -1}})([{"pair": pair} for pair in pairs]), {"pair": (source, target)}
    )


def test_text_arrays():
    assert Pad("<pad>")([np.array(["a"]), np.array(["b", "c"])]).tolist() == [
        ["a", "<pad>"],
        ["b", "c"],
    ]


def test_a_batch_shares_nothing_with_its_samples():
    sample = {"tokens": np.arange(3), "image": np.ones(2), "words": ["a"]}
    batch = Pad({"image": None})([sample])
    batch["tokens"][:], batch["image"][:], batch["words"][0][0] = 9, 9, "b"
    assert_same(sample, {"tokens": np.arange(3), "image": np.ones(2), "words": ["a"]})


@every_worker
def test_in_a_loader(workers):
    samples = [{"input_ids": [n] * n, "label": n} for n in range(7)]
    with ladle.Loader(
        samples, 3, collate=Pad(-1, mask=True), last="pad", workers=workers
    ) as loader:
        batches = list(loader.batches())
    assert [batch.data["input_ids"].shape for batch in batches] == [(3, 2), (3, 5), (3, 6)]
    for batch in batches:
        assert_same(batch.data["attention_mask"].sum(1), batch.ids)
        assert_same(batch.data["attention_mask"], batch.data["input_ids"] == batch.ids[:, None])


def test_microbatches_need_no_cut():
    samples = [{"ids": [n] * n, "words": ["a"] * n} for n in range(4)]
    batch = next(ladle.Loader(samples, 4, collate=Pad(mask=True), to="torch").batches())
    _, last = batch.microbatches(3)
    assert last.data["ids"].tolist() == [[3, 3, 3]]
    assert last.data["words"] == [["a", "a", "a"]]
    assert last.data["attention_mask"].shape == (1, 3)


def test_large_whole_numbers_stay_exact():
    assert Pad()([[2**63 + 1, 1], [2]]).tolist() == [[2**63 + 1, 1], [2, 0]]


def test_none_is_an_empty_sequence_and_a_nested_field_can_have_a_mask():
    samples = [(1, {"boxes": np.ones((1, 4))}), (2, {"boxes": None})]
    _, target, mask = Pad(mask=["sample[1]['boxes']"])(samples)
    assert target["boxes"].sum((1, 2)).tolist() == [4, 0] and mask.tolist() == [[True], [False]]


REFUSALS = [
    (lambda: Pad(None), "value is None"),
    (lambda: Pad((0, -100)), r"\{1: -100\} for a tuple"),
    (lambda: Pad(side="both"), "side is 'both'"),
    (lambda: Pad(multiple_of=0), "multiple_of is 0"),
    (lambda: Pad(mask="tokens"), "a list of fields"),
    (lambda: Pad()([]), "no samples"),
    (lambda: Pad(-100)([np.ones(2, np.uint16)]), "uint16, which cannot hold the pad value -100"),
    (lambda: Pad(0.5)([[1]]), "int64, which cannot hold the pad value 0.5"),
    (lambda: Pad(np.nan)([[1]]), "cannot hold the pad value nan"),
    (lambda: Pad(-1e9)([np.ones(1, np.float16)]), "float16, which cannot hold"),
    (lambda: Pad({"label": 1})([{"labels": [1]}]), r"'label', and sample has the fields \['labels"),
    (lambda: Pad({"labels": 1})([[1]]), "sample has no fields"),
    (lambda: Pad(mask=True)([(1, "a")]), "Those are: none"),
    (lambda: Pad(mask=[1])([([1], 0)]), r"sample\[1\] is not a padded sequence"),
    (lambda: Pad()([np.ones((2, 3)), np.ones((2, 1))]), r"\(2, 1\) in row 1.*first axis"),
    (lambda: Pad()([{"a": [1]}, {"a": 7}]), r"sample\['a'\] .* 7 in row 1"),
    (lambda: Pad()([{"a": [1]}, {"b": [1]}]), r"the fields \['b'\] in row 1"),
    (lambda: Pad()([(1, 2), (1, 2, 3)]), "sequences as lists or arrays"),
    (lambda: Pad()([[[1, 2], 0]]), "as a tuple or a dict"),
    (lambda: Pad()([[2**60 + 1], [0.5]]), "cannot be padded"),
    (lambda: Pad()([np.ma.array([1, 2], mask=[0, 1])]), "mask would be lost"),
    (lambda: Pad()([[1, None]]), "no array of numbers"),
    (lambda: Pad()([np.array(["a"]), np.ones(1)]), "text and numbers"),
    (lambda: Pad()([(1, [1]), ("a", [1])]), "in sample 1 of the batch"),
]


@pytest.mark.parametrize(("make", "message"), REFUSALS, ids=[pair[1] for pair in REFUSALS])
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
