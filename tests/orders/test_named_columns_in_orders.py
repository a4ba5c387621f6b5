"""Orders that take a column's name in place of an array."""

from functools import partial

import numpy as np
import pytest
from support import flat, ids_of
from support.corpora import saved

import ladle
from ladle import Buckets, ClassBalanced, Concat, Curriculum, Loader, Weighted
from ladle.orders.protocol import PassInfo

VALUES = np.arange(40) * 7 % 11 % 5 + 1
ORDERS = [Buckets, Weighted, Curriculum, partial(ClassBalanced, per_class=2)]


class Labelled:
    """A dataset that knows its labels, as torchvision's do."""

    targets = VALUES.tolist()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return index


def wrapped(source):
    part, _ = ladle.split(source, [30, 10])
    yield source, VALUES
    yield part, VALUES[part.ids]
    yield Concat([part, source]), np.concatenate([VALUES[part.ids], VALUES])
    yield (np.arange(30), part), VALUES[part.ids]


@pytest.mark.parametrize("kind", ORDERS)
@pytest.mark.parametrize(("whole", "name"), [({"n": VALUES}, "n"), (Labelled(), "targets")])
def test_a_name_gives_the_ids_and_the_states_of_the_array(kind, whole, name):
    order = kind(name)
    for source, values in wrapped(whole):
        named, plain = Loader(source, 4, order=order), Loader(source, 4, order=kind(values))
        assert ids_of(named) == ids_of(plain) and saved(named) == saved(plain)


def test_lists_and_texts_stand_for_their_lengths(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {"tokens": [[1] * n for n in VALUES], "text": ["x" * n for n in VALUES]}
    parquet.write_table(arrow.table(columns | {"id": range(40)}), tmp_path / "rows.parquet")
    source = ladle.Parquet(tmp_path / "rows.parquet", columns=["id"])
    by_tokens, by_text, by_array = (
        ids_of(Loader(source, ladle.Tokens(12), order=Buckets(lengths)))
        for lengths in ("tokens", "text", VALUES)
    )
    assert by_tokens == by_text == by_array


def test_the_lengths_and_labels_of_a_reader(tmp_path):
    pytest.importorskip("soundfile")
    from support.sounds import sound

    for index in range(8):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        (tmp_path / "ab"[index % 2] / f"{index}.wav").write_bytes(sound(frames=50 + index))
    clips = ladle.Audio(tmp_path)
    for kind, name in ((Buckets, "lengths"), (ORDERS[3], "labels")):
        named, plain = (
            ids_of(Loader(clips, 4, order=kind(values), collate=ladle.Pad()))
            for values in (name, getattr(clips, name))
        )
        assert named == plain


def test_named_weights_can_be_read_and_set():
    order = Weighted("n")
    with pytest.raises(ValueError, match="only a Loader can look up"):
        order.weights  # noqa: B018
    loader = Loader({"n": VALUES}, 4, order=order)
    assert order.weights.tolist() == VALUES.tolist()
    order.weights = order.weights == 5
    assert set(flat(batch["n"] for batch in loader)) == {5}


@pytest.mark.parametrize("kind", ORDERS)
def test_a_name_that_the_source_lacks(kind):
    with pytest.raises(ValueError, match=r"has no column 'labels'\. It has 'n'"):
        Loader({"n": VALUES}, 4, order=kind("labels"))
    with pytest.raises(ValueError, match="has no named columns"):
        Loader(VALUES, 4, order=kind("n"))


def test_an_order_with_a_name_gives_no_ids_by_itself():
    with pytest.raises(ValueError, match="only a Loader can look up"):
        Curriculum("n").ids(np.arange(3), PassInfo(40, 0, 0))
