"""A Pack over a stream tokenises on the fly, and resumes where it stood."""

import json
from functools import partial
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, flat
from support.effort import examples
from support.tokens import (
    EOS,
    Logged,
    by_byte,
    rows_of,
    segments_in,
    small_blocks,
    texts,
    whole_documents,
)

import ladle

TEXTS = texts(400)


def part_of_texts(parts, part):
    return ({"text": text} for text in TEXTS[part::parts])


def packed(parts, tokenize=by_byte, shuffle_buffer=0, **options):
    stream = ladle.Stream(partial(part_of_texts, parts), parts=parts, shuffle_buffer=shuffle_buffer)
    return ladle.Pack(stream, 16, tokenize=tokenize, eos=EOS, **options)


@settings(max_examples=examples(40))
@given(st.integers(1, 60), st.integers(1, 40), st.sampled_from(["join", "fit"]), st.data())
def test_each_pass_delivers_every_token_once(count, length, method, data):
    stream = ladle.Stream(TEXTS[:count], shuffle_buffer=data.draw(st.sampled_from([0, 5])))
    with small_blocks(1):
        pack = ladle.Pack(stream, length, tokenize=by_byte, eos=EOS, method=method)
        loader = ladle.Loader(pack, 7)
        passes = [rows_of(loader) for _ in range(2)]
    expected = {number: [*own, EOS] for number, own in enumerate(by_byte(TEXTS[:count]))}
    for rows in passes:
        if method == "join":
            assert whole_documents(rows) == expected
            assert len(rows) == -(-sum(map(len, expected.values())) // length)
            continue
        cut = {
            number: sorted(own[at : at + length] for at in range(0, len(own), length))
            for number, own in expected.items()
        }
        assert {number: sorted(own) for number, own in segments_in(rows).items()} == cut


@settings(max_examples=examples(10))
@given(st.sampled_from(["join", "fit"]), st.integers(0, 70), st.sampled_from([0, 12]), st.data())
def test_a_resume_on_other_ranks_gives_the_same_rows(method, stop, shuffle_buffer, data):
    def loaders(ranks, workers=0):
        options = {"global_batch_size": 24, "epoch_length": ladle.Steps(100), "workers": workers}
        source = partial(packed, 2, method=method, shuffle_buffer=shuffle_buffer)
        return [
            ladle.Loader(source(), shard=ladle.Shard(r, ranks), **options) for r in range(ranks)
        ]

    def steps(each, count):
        taken = [list(islice(loader, count)) for loader in each]
        return [
            sorted(
                row["input_ids"].tolist() + row["document_ids"].tolist() for row in rows_of(step)
            )
            for step in zip(*taken, strict=True)
        ]

    unbroken = steps(loaders(1), stop + 5)
    first = loaders(data.draw(st.integers(1, 2)), data.draw(st.sampled_from([0, ladle.Threads(1)])))
    assert steps(first, stop) == unbroken[:stop]
    state = json.loads(json.dumps(ladle.merge_states([own.state_dict() for own in first])))
    second = loaders(3 - len(first))
    for loader in first:
        loader.close()
    for loader in second:
        loader.load_state_dict(state)
    assert steps(second, 5) == unbroken[stop:]


def test_a_rank_tokenises_its_own_parts_and_a_resume_only_the_last_groups(tmp_path, monkeypatch):
    monkeypatch.setattr("ladle.packing.stream.MOST_ROWS", {"join": 16})
    logged = Logged(tmp_path)

    def loader():
        options = {"shard": ladle.Shard(1, 2), "epoch_length": ladle.Steps(999)}
        return ladle.Loader(packed(2, logged), 8, **options)

    taken = rows_of(islice(first := loader(), 35))
    assert set(flat(logged.seen())) <= set(TEXTS[1::2])
    done = whole_documents(taken[:-5])
    assert (
        sum(by_byte([TEXTS[number]])[0] == own[:-1] for number, own in done.items())
        >= len(done) - 1
    )
    (second := loader()).load_state_dict(first.state_dict())
    assert_same(next(iter(second)), next(iter(first)))
    assert not set(flat(logged.seen())) & set(TEXTS[:150])


def test_it_starts_before_the_stream_ends_and_carries_labels():
    def endless():
        while True:
            yield {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}

    loader = ladle.Loader(ladle.Pack(ladle.Stream(endless), 7, eos=EOS), 200)
    data = loader.peek()
    assert data["input_ids"].ravel().tolist() == [5, 6, 7, EOS] * 350
    expected = np.where(data["position_ids"].ravel() == 0, -100, [-100, -100, 7, EOS] * 350)
    assert data["labels"].ravel().tolist() == expected.tolist()
    assert_same(loader.copy().peek(), data)


def test_a_field_keeps_its_type_from_group_to_group():
    given = [{"input_ids": [2] * 7, "weight": np.ones(7, np.float32)}] * 50
    rows = ladle.Pack(stream := ladle.Stream(given), 9)
    assert {data["weight"].dtype.name for data in ladle.Loader(rows, 1)} == {"float32"}
    assert rows.documents is stream


def test_what_a_stream_cannot_do_is_refused(tmp_path):
    with pytest.raises(ValueError, match="Leave out token_dir"):
        packed(2, token_dir=tmp_path)
    with pytest.raises(ladle.SampleError, match=r"Document 1 .*keep="):
        ladle.Loader(ladle.Pack(ladle.Stream(["a", None]), 4, tokenize=by_byte), 1).peek()
    options = {"epoch_length": ladle.Steps(99)}
    list(islice(loader := ladle.Loader(packed(1), 8, **options), 20))
    other = ladle.Loader(packed(1, seed=1), 8, **options)
    with pytest.raises(ladle.LadleError, match="Build it as it was"):
        other.load_state_dict(loader.state_dict())
        other.peek()
