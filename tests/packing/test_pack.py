"""The rows of a Pack over documents that are tokens already."""

import json
import os
import pickle
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same
from support.effort import examples
from support.range_server import range_server
from support.tokens import (
    EOS,
    documents,
    rows_of,
    segments_in,
    small_blocks,
    whole_documents,
    write_megatron,
)

import ladle
from ladle.packing import corpus, fitting, segments

GOLDEN = Path(__file__).parents[1] / "compatibility" / "golden"
METHODS = ["join", "fit"]
LENGTHS = st.lists(st.integers(0, 12) | st.integers(0, 70), min_size=1, max_size=40).filter(any)


def everything(pack):
    return ladle.Loader(pack, len(pack)).peek()


@settings(max_examples=examples(150))
@given(LENGTHS, st.integers(1, 24), st.sampled_from(METHODS), st.integers(1, 200), st.data())
def test_a_pass_delivers_every_token_once(lengths, length, method, block, data):
    eos, seed = data.draw(st.sampled_from([None, EOS])), data.draw(st.integers(0, 2**64 - 1))
    # Each token is unique, so it tells its own place.
    tokens = np.split(2 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    with small_blocks(block):
        pack = ladle.Pack(tokens, length, eos=eos, method=method, seed=seed)
    ranks = data.draw(st.integers(1, 3))
    order = data.draw(st.sampled_from([ladle.Sequential(), ladle.Shuffle(), ladle.Stripes(6)]))
    rows = []
    for rank in range(ranks):
        loader = ladle.Loader(pack, 2, order=order, shard=ladle.Shard(rank, ranks), seed=seed)
        for batch in loader.batches():
            rows += [row for row, real in zip(rows_of([batch.data]), batch.mask) if real]  # noqa: B905
            assert pack.documents_in(batch.ids).tolist() == sorted(
                set(batch.data["document_ids"].ravel()) - {-1}
            )
            loader.batch_size = 1 + batch.step % 3
    found = segments_in(rows)
    expected = {n: own.tolist() + [eos] * (eos is not None) for n, own in enumerate(tokens)}
    for number, own in expected.items():
        parts = sorted(found.pop(number, []), key=lambda part: (part == [eos], part))
        assert [token for part in parts for token in part] == own
        if method == "fit":
            assert len(parts) == -(-len(own) // length)
    assert not found
    if method == "join":
        assert len(pack) == -(-sum(map(len, expected.values())) // length)
        assert whole_documents(pack) == {n: own for n, own in expected.items() if own}


@settings(max_examples=examples(40))
@given(LENGTHS, st.integers(1, 24), st.sampled_from(METHODS), st.sampled_from([200, 2**16, 2**32]))
def test_the_kernel_equals_its_fallback(lengths, length, method, most):
    tokens = documents(lengths, most=most)
    given = [{"input_ids": own, "labels": np.where(own % 3, own, -100)} for own in tokens]

    def batch():
        with small_blocks(60):
            return everything(ladle.Pack(given, length, eos=EOS, pad=7, method=method))

    native = batch()
    with (
        patch.object(corpus, "kernel", None),
        patch.object(fitting, "kernel", None),
        patch.object(segments, "kernel", None),
    ):
        assert_same(batch(), native)


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_the_same_rows_in_every_release(method):
    lengths = np.arange(60_000) ** 2 % 1499
    pack = ladle.Pack(
        [np.zeros(own, np.uint8) for own in lengths], 1024, eos=EOS, method=method, seed=3
    )
    rows = [0, 1, 2047, 2048, 30_000, len(pack) - 1]
    found = [list(dict.fromkeys(pack[row]["document_ids"].tolist())) for row in rows]
    shuffled = next(ladle.Loader(pack, 8, order=ladle.Stripes(4)).batches()).ids.tolist()
    assert [len(pack), found, shuffled] == json.loads((GOLDEN / "packs.json").read_text())[method]


def test_the_seed_decides_who_shares_a_row():
    rows = [everything(ladle.Pack(documents([3] * 40), 9, seed=seed)) for seed in (1, 1, 2)]
    assert_same(rows[0], rows[1])
    assert (rows[0]["document_ids"] != rows[2]["document_ids"]).any()


def test_best_fit_leaves_little_padding():
    lengths = np.random.default_rng(0).lognormal(4, 0.9, 3000).clip(1, 256).astype(int)
    pack = ladle.Pack(documents(lengths), 256, method="fit")
    assert 1 - lengths.sum() / (256 * len(pack)) < 0.005


def test_a_document_gets_no_second_eos():
    pack = ladle.Pack([[5, EOS], [EOS, 6], []], 8, eos=EOS)
    assert whole_documents(pack) == {0: [5, EOS], 1: [EOS, 6, EOS], 2: [EOS]}


def test_further_fields_are_packed_alongside():
    given = [
        {
            "input_ids": [5, 6, 7, 0],
            "labels": [5, -100, 7, -100],
            "attention_mask": [1, 1, 1, 0],
            "weight": np.float32([0.5, 1, 2, 3]),
            "title": "a",
            "scores": [1, 2, 3, 4],
        },
        {
            "input_ids": [8, 9],
            "labels": [-100, -100],
            "attention_mask": [1, 1],
            "weight": np.float32([4, 5]),
            "title": "b",
            "scores": [1, 2, 3, 4],
        },
    ]
    (row,) = ladle.Pack(given, 8, eos=EOS, pad=3, method="fit")
    order = np.lexsort([row["position_ids"], row["document_ids"]])
    assert {name: values[order].tolist() for name, values in row.items()} == {
        "input_ids": [3, 5, 6, 7, EOS, 8, 9, EOS],
        "labels": [-100, -100, -100, 7, EOS, -100, -100, -100],
        "position_ids": [0, 0, 1, 2, 3, 0, 1, 2],
        "document_ids": [-1, 0, 0, 0, 0, 1, 1, 1],
        "weight": [0, 0.5, 1, 2, 2, 4, 5, 5],
    }
    assert row["weight"].dtype == np.float32


def test_labels_are_int64_without_any_token():
    (row,) = ladle.Pack([{"input_ids": [], "labels": []}], 2, eos=EOS)
    assert (row["labels"].tolist(), row["labels"].dtype) == ([-100, -100], np.int64)


def test_documents_may_differ_in_type():
    assert whole_documents(ladle.Pack([np.uint64([5]), np.int8([6])], 2)) == {0: [5], 1: [6]}


@pytest.mark.parametrize("kept", [0, 20_000], ids=["cut short", "other tokens"])
def test_a_mapped_file_that_is_overwritten_is_refused(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(corpus, "_BETWEEN_LOOKS", 0)
    for name in "ab":
        np.full(20_000, 7, np.uint16).tofile(tmp_path / f"{name}.bin")
    pack = ladle.Pack(ladle.TokenFiles(tmp_path, dtype="uint16"), 100)
    rows = {int(row["document_ids"][0]): number for number, row in enumerate(pack)}
    np.full(kept, 9, np.uint16).tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (0, 0))
    with pytest.raises(ladle.FormatError, match=r"a\.bin: the file has changed"):
        pack[rows[0]]
    assert set(pack[rows[1]]["input_ids"]) == {7}


@pytest.mark.parametrize("wrap", ["bare", "mix", "threads", "echo"])
def test_batches_that_are_written_ahead_equal_the_rows(wrap, monkeypatch):
    monkeypatch.setattr("ladle.packing.reader._TOKENS_AHEAD", range(32, 200))
    monkeypatch.setattr("ladle.packing.reader.cores", lambda: 2)
    given = [{"input_ids": own, "labels": own % 5} for own in documents(np.arange(300) % 40)]
    with pytest.warns(UserWarning, match="1 of 301"):
        pack = ladle.Pack([*given, {"input_ids": None}], 16, eos=EOS)
    options = {"threads": {"workers": ladle.Threads(2)}, "echo": {"echo": ladle.Echo(2, buffer=64)}}
    source = ladle.Mix([pack, pack]) if wrap == "mix" else pack
    kept = []
    with (
        ladle.Loader(source, 4, shuffle=True, on_error="skip", **options.get(wrap, {})) as loader,
        pytest.warns(UserWarning, match="Document 300"),
    ):
        for batch in loader.batches():
            kept.append(batch)
            if batch.step % 20 == 9:
                loader.batch_size = [1, 14, 6][batch.step // 20 % 3]
    for batch in kept:
        assert_same(rows_of([batch.data]), [pack[own % len(pack)] for own in batch.ids])


def test_a_file_that_shrinks_under_the_kernels_thread_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_BETWEEN_LOOKS", 10**9)
    monkeypatch.setattr("ladle.packing.reader.cores", lambda: 2)
    np.full(2**20, 7, np.uint16).tofile(path := tmp_path / "a.bin")
    batches = iter(ladle.Loader(ladle.Pack(ladle.TokenFiles(path, dtype="uint16"), 2048), 8))
    for _ in range(3):
        next(batches)
    os.truncate(path, 0)
    with pytest.raises(ladle.FormatError, match="the file has changed"):
        for batch in batches:
            assert (batch["input_ids"] == 7).all()


def forms(folder, tokens):
    """The same documents in every form that holds tokens."""
    import datasets

    lists = [own.tolist() for own in tokens]
    pq.write_table(pa.table({"input_ids": lists, "n": range(len(lists))}), folder / "a.parquet", 7)
    (folder / "a.jsonl").write_text("".join(json.dumps({"ids": own}) + "\n" for own in lists))
    write_megatron(folder / "a", tokens)
    return [
        lists,
        ladle.Concat([lists[:5], lists[5:]]),
        {"input_ids": lists},
        datasets.Dataset.from_dict({"input_ids": lists}),
        *(ladle.open(folder / name) for name in ("a.parquet", "a.jsonl", "a.bin")),
    ]


@pytest.mark.parametrize("method", METHODS)
def test_rows_do_not_depend_on_how_documents_are_stored(tmp_path, method):
    tokens = documents(np.arange(30) * 7 % 23)
    expected = everything(ladle.Pack(tokens, 16, eos=EOS, method=method))
    for source in forms(tmp_path, tokens):
        assert_same(everything(ladle.Pack(source, 16, eos=EOS, method=method)), expected)
    with patch("ladle.packing.tokenizing.loading._KEPT_BYTES", 0):
        spilled = ladle.Pack(tokens, 16, eos=EOS, method=method, token_dir=tmp_path / "t")
    assert_same(everything(spilled), expected)
    assert len(list((tmp_path / "t").glob("*.tokens"))) == 1


def test_document_ids_are_those_of_a_wrapper(tmp_path):
    tokens = documents(1 + np.arange(30) * 7 % 23)
    lists, *_, parquet, _, flat = forms(tmp_path, tokens)
    for whole in (lists, parquet, flat):
        first, second = ladle.split(whole, [20, 10], seed=1)
        joined = ladle.Concat([second, whole, first])
        ids = [*second.ids, *range(30), *first.ids]
        assert whole_documents(ladle.Pack(joined, 16)) == dict(enumerate(lists[own] for own in ids))


@pytest.mark.parametrize("workers", [0, ladle.Processes(2)], ids=["inline", "processes"])
@pytest.mark.parametrize("method", METHODS)
def test_a_rank_fetches_its_own_share_of_remote_tokens(tmp_path, method, workers):
    write_megatron(tmp_path / "a", documents(np.arange(6000) % 40))
    with range_server() as server, small_blocks(1024):
        server.files = {f"/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
        here, there = (
            ladle.Pack(ladle.TokenFiles(f"{root}/a.bin"), 64, method=method, pad=2**20)
            for root in (tmp_path, server.url)
        )
        server.ranges.clear()
        options = {"order": ladle.Stripes(4), "shard": ladle.Shard(1, 4)}
        with ladle.Loader(there, 16, workers=workers, **options) as loader:
            assert_same(list(loader), list(ladle.Loader(here, 16, **options)))
        # Workers read on into the next pass.
        assert 0.9 < server.sent() / (len(server.files["/a.bin"]) / 4) < (2.2 if workers else 1.1)


def test_a_state_is_refused_by_another_packing():
    tokens = documents([8] * 20)
    state = ladle.Loader(ladle.Pack(tokens, 16), 2).state_dict()
    ladle.Loader(pickle.loads(pickle.dumps(ladle.Pack(tokens, 16))), 2).load_state_dict(state)
    for other in (ladle.Pack(tokens, 16, seed=1), ladle.Pack(documents([8] * 20, 1), 16)):
        with pytest.raises(ladle.StateError, match="other contents"):
            ladle.Loader(other, 2).load_state_dict(state)


def test_varlen_lists_each_sequence():
    data = {"position_ids": np.array([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]])}
    found = ladle.varlen(data)
    assert found["cu_seq_lens_q"].tolist() == found["cu_seq_lens_k"].tolist() == [0, 3, 5, 6, 10]
    assert (found["cu_seq_lens_q"].dtype, found["max_length_q"]) == (np.int32, 4)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (["text"], {}, "Pass tokenize="),
        ([[0.5]], {}, "not a list of whole numbers"),
        ([[-3]], {}, "A token is -3"),
        ([[1], [2], [-3], [4]], {}, "Document 2 is at fault"),
        (np.arange(9), {}, r"pass \[array\]"),
        (ladle.Mix([[[1]], [[2]]]), {}, "mix the packs"),
        ([[1]], {"token_dir": ""}, "token_dir is empty"),
        (["a"], {"tokenize": lambda texts: [["a"]]}, "return the ids"),
        ([[[1, 2]]], {}, "not a list of whole numbers"),
        ([{"a": [1], "b": [1]}], {}, "Set `field` to one of 'a', 'b'"),
        ([[1]], {"field": "a"}, "no dicts"),
        ([{"input_ids": [1, 2], "labels": [1]}], {}, "'labels' .* not in document 0"),
        ([[1]], {"method": "best"}, "'join', 'fit'"),
        ([[1]], {"eos": -1}, "eos is -1"),
        ([[1]], {"length": 2**25}, "the limit is"),
        ([[1]], {"tokenize": "gpt2"}, "Hugging Face tokenizer"),
        (["a", "b"], {"tokenize": lambda texts: [[1]]}, "returned 1 values"),
        ([], {}, "is empty"),
    ],
)
def test_bad_input_is_refused(given, options, message):
    with pytest.raises((TypeError, ValueError, ladle.SampleError), match=message):
        ladle.Pack(given, **{"length": 4} | options)
