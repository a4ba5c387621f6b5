"""Draws between a source and its splits or subsets, and classes by a column's name."""

import pickle

import numpy as np
import pytest
from support import Calls, assert_same

import ladle
from ladle import Concat, Draws, Loader, split, subset

# Each sample is its id in the whole, so that the data shows who was drawn.
WHOLE, LABELS = np.arange(40), np.arange(40) % 3
TRAIN, TEST = split(WHOLE, [28, 12])
NESTED = split(TRAIN, [18, 10], seed=1)[0]
REPEATS = subset(WHOLE, np.arange(60) * 7 % 24)
RELATED = {
    "a split and its whole": (TRAIN, WHOLE),
    "a whole and its split": (WHOLE, TRAIN),
    "a nested split and its whole": (NESTED, WHOLE),
    "a nested split and its part": (NESTED, TRAIN),
    "a part and its nested split": (TRAIN, NESTED),
    "two parts of a split": (TEST, TRAIN),
    "two parts that overlap": (subset(WHOLE, WHOLE < 25), NESTED),
    "a subset with repeats": (TRAIN, REPEATS),
    "rows with repeats": (REPEATS, WHOLE),
    "parts end to end": (NESTED, Concat([TEST, TRAIN, NESTED])),
    "a mix of parts": (ladle.Mix([TRAIN, TEST]), WHOLE),
}


def pairs(rows, draws, pick=lambda data: data):
    """Return which samples of the whole were rows, and a table of which drew which."""
    found, seen = np.zeros((40, 40), bool), np.zeros(40, bool)
    for data, drawn in Loader(rows, 64, draws=draws, epoch_length=ladle.Passes(2)):
        found[pick(data)[:, None], pick(drawn)] = seen[pick(data)] = True
    return seen, found


def allowed(seen, source, kind=None):
    alike = LABELS[:, None] == LABELS
    fits = {None: alike | True, "same": alike, "other": ~alike}[kind] & ~np.eye(40, dtype=bool)
    return fits & seen[:, None] & np.isin(WHOLE, [source[index] for index in range(len(source))])


@pytest.mark.parametrize("name", RELATED)
def test_every_choice_and_no_other_is_drawn(name):
    rows, source = RELATED[name]
    for kind in (None, "same", "other"):
        for hard in (None, ladle.Ledger(len(source))):
            options = {"exclude_self": True, "hard": hard} | ({kind: LABELS} if kind else {})
            seen, found = pairs(rows, Draws(400, source, **options))
            assert_same(found, allowed(seen, source, kind))


def test_without_replacement_a_row_can_take_all_the_others():
    for rows, source, k in [(TRAIN, WHOLE, 39), (TRAIN, NESTED, 17), (TEST, TRAIN, 28)]:
        data, drawn = Loader(
            rows, 40, draws=Draws(k, source, exclude_self=True, replace=False)
        ).peek()
        assert all(len(set(own) - {row}) == k for row, own in zip(data, drawn, strict=True))
        with pytest.raises(ValueError, match=f"A row has {k} samples to choose from"):
            Loader(rows, 4, draws=Draws(k + 1, source, exclude_self=True, replace=False))


def test_labels_of_any_source_that_holds_both_give_the_same_ids():
    def ids(labels, rows=NESTED, source=TRAIN):
        return next(Loader(rows, 18, draws=Draws(5, source, same=labels)).batches()).draw_ids

    of_train = LABELS[TRAIN.ids]
    expected = ids((of_train[NESTED.ids], of_train))
    assert_same([ids(LABELS), ids(of_train)], [expected, expected])
    assert_same(ids(of_train, TRAIN, NESTED), ids(LABELS, TRAIN, NESTED))
    with pytest.raises(TypeError, match="no source of 28 samples holds both"):
        ids(of_train, TEST, TRAIN)


def sources():
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    text, dataset = list(map(str, WHOLE)), Calls(40)
    frame, table = pandas.DataFrame({"id": text}), arrow.table({"id": WHOLE, "text": text})

    def first(data):
        return data[0] if isinstance(data, tuple) else data

    def by_name(data):
        return np.array(data["id"], int)

    yield split((WHOLE, LABELS), [28, 12])[0], (WHOLE, LABELS), first
    yield split((WHOLE, LABELS), [28, 12])[0], WHOLE, first
    yield (TRAIN, LABELS[TRAIN.ids]), (WHOLE, LABELS), first
    yield split({"id": WHOLE, "y": LABELS}, [28, 12])[0], {"y": LABELS, "id": WHOLE}, by_name
    yield split(dataset, [28, 12])[0], dataset, first
    yield split(frame, [28, 12])[0], frame, by_name
    yield split(table, [28, 12])[0], table, by_name


def test_a_whole_is_recognised_however_it_is_wrapped():
    for rows, source, pick in sources():
        draws = pickle.loads(
            pickle.dumps(Loader(rows, 28, draws=Draws(9, source, exclude_self=True)))
        )
        data, drawn = map(pick, draws.peek())
        assert (drawn != data[:, None]).all()
        seen, found = pairs(rows, Draws(400, source, exclude_self=True), pick)
        assert_same(found, allowed(seen, WHOLE))


def test_a_part_of_a_huge_source_lists_nothing():
    whole = Calls(10**12)
    small, large = split(whole, [10, 10**12 - 10])
    batch = next(Loader(large, 4, draws=Draws(3, whole, exclude_self=True)).batches())
    assert_same(batch.draws, batch.draw_ids)
    data, drawn = Loader(subset(small, [3]), 1, draws=Draws(200, small, exclude_self=True)).peek()
    assert set(drawn.ravel()) == set(small.ids) - set(data)
    with pytest.raises(ValueError, match="the limit is 100,000,000"):
        Loader(whole, 4, draws=Draws(3, large, exclude_self=True))


@pytest.mark.parametrize("kind", ["same", "other"])
@pytest.mark.parametrize("hard", [None, ladle.Ledger(40)], ids=["even", "hard"])
def test_a_row_that_the_source_labels_otherwise_is_left_out_too(kind, hard):
    noisy = np.where(WHOLE % 5, LABELS, (LABELS + 1 + WHOLE % 2) % 3)
    _, found = pairs(WHOLE, Draws(400, exclude_self=True, hard=hard, **{kind: (noisy, LABELS)}))
    assert_same(found, ((noisy[:, None] == LABELS) == (kind == "same")) & ~np.eye(40, dtype=bool))


def test_refusals():
    with pytest.raises(ValueError, match="no split or subset relates"):
        Loader(TRAIN, 4, draws=Draws(1, WHOLE + 1, exclude_self=True))
    with pytest.raises(ValueError, match="A row has 0 samples to choose from"):
        Loader(WHOLE, 4, draws=Draws(1, subset(WHOLE, [5, 5]), exclude_self=True))
    with pytest.raises(ValueError, match="Give all the copies of a sample one label"):
        Loader(
            WHOLE, 4, draws=Draws(1, REPEATS, exclude_self=True, same=(LABELS, np.arange(60) % 5))
        )


@pytest.mark.parametrize("kind", ["same", "other"])
def test_a_column_gives_the_ids_of_its_array(kind, tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names = np.array(["cat", "dog", "ant"])[LABELS]
    parquet.write_table(arrow.table({"id": WHOLE, "y": names}), tmp_path / "a.parquet")
    files, other = (
        ladle.Parquet(tmp_path / "a.parquet", columns=["id"]),
        {"y": names[:9], "z": names[9:18]},
    )
    part = split(files, [28, 12])[0]

    def ids(rows, source, labels):
        return next(Loader(rows, 9, draws=Draws(5, source, **{kind: labels})).batches()).draw_ids

    assert_same(ids(files, None, "y"), ids(files, None, names))
    assert_same(ids(part, None, "y"), ids(part, None, names[part.ids]))
    assert_same(ids(part, files, "y"), ids(part, files, names))
    assert_same(ids(files, other, "y"), ids(files, other, (names, other["y"])))
    for pair in [("y", "z"), (names, "z"), ("y", other["z"])]:
        assert_same(ids(files, other, pair), ids(files, other, (names, other["z"])))
    with pytest.raises(ValueError, match="has no column 'label'"):
        ids(files, None, "label")
    with pytest.raises(ValueError, match="has no named columns"):
        ids(WHOLE, None, "y")
