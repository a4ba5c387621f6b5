"""The laws of docs/concepts/guarantees.md. Stable order is pinned in test_orders.py."""

import json
import secrets
import tempfile
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from support import Log, assert_same, flat

import ladle
from ladle.plan.epochs import epoch_spec
from laws.arrangements import ARRANGED, BY_ROW, GROUPED
from laws.kit import CALLBACKS, ECHOED, INDEXED, SOURCES, STREAMS, SUBJECTS, Law, real_ids
from laws.rows import sample

LAWS = {}


def has_history(subject):
    """A feedback order has one only within an epoch, which test_history.py tries."""
    return subject not in ("hardest", "prune")


def law(check=None, *, lasts=("keep", "pad", "drop"), subjects=SUBJECTS, of_workers=False):
    """Enter `check(run, data)` in LAWS. Its name seeds the runs that it is tried on."""
    if check is None:
        return lambda check: law(check, lasts=lasts, subjects=subjects, of_workers=of_workers)
    LAWS[check.__name__] = Law(check, subjects, lasts, of_workers)
    return check


def assert_same_batches(left, right):
    for one, other in zip(left, right, strict=True):
        assert (one.step, one.epoch) == (other.step, other.epoch)
        for fact in ("ids", "data", "loss_weights", "resets", "draws", "draw_ids"):
            assert_same(getattr(one, fact), getattr(other, fact))


def in_parts(run):
    """Tell whether each rank's state holds only its own parts of a stream."""
    return run.order in ARRANGED and ARRANGED[run.order].in_parts


def plain(batch):
    return batch.data if batch.draws is None else (batch.data, batch.draws)


def arrays_in(node):
    if isinstance(node, (tuple, dict)):
        return flat(map(arrays_in, node.values() if isinstance(node, dict) else node))
    if hasattr(node, "toarray"):
        return [node.data]  # the stored values of a sparse matrix
    return [] if node is None else [node]


@law(lasts=("keep", "pad"), subjects=[*INDEXED, *STREAMS, "stages", "draws"])
def test_coverage(run, data):
    """The steps are consecutive slices of the passes, and each pass holds each sample once."""
    steps = run.steps(epochs=3)
    delivered = sum(len(real_ids(step)) for step in steps)
    passes = delivered // run.samples + 1
    stream = run.stream(passes)
    for whole in np.reshape(stream, (passes, run.samples)):
        assert sorted(whole) == list(range(run.samples))
    for step in steps:
        ids = real_ids(step)
        assert sorted(ids) == sorted(stream[: len(ids)])
        del stream[: len(ids)]
        for batch in step:
            assert batch.data["id"].tolist() == batch.ids.tolist()
            assert (batch.data["x"][:, 2:] == batch.ids[:, None]).all()
    if isinstance(run.epoch_length, ladle.Passes):
        assert delivered == 3 * epoch_spec(run.epoch_length).passes * run.samples // 1


@law(lasts=("keep", "pad"), subjects=["pacing", "weighted", "hardest", "prune"])
def test_coverage_of_orders_that_sample(run, data):
    """However it is steered, a pass holds what it holds as one batch. test_orders says what."""
    run = run.but(epoch_length=ladle.Passes(1))
    whole = run.but(ranks=1, workers=0, sizes=(None,), first_size=99, last="keep").steps(epochs=3)
    steps = run.steps(epochs=3)
    for epoch, step in enumerate(whole):
        ids = flat(real_ids(own) for own in steps if own[0].epoch == epoch)
        assert sorted(ids) == sorted(real_ids(step))


@law(lasts=("keep", "pad"), subjects=[name for name in GROUPED if GROUPED[name].covers])
def test_coverage_by_groups(run, data):
    """Each pass holds each sample once, wherever the epochs end."""
    ids = flat(map(real_ids, run.steps(epochs=4)))
    for start in range(0, len(ids), run.samples):
        assert len(set(ids[start : start + run.samples])) == len(ids[start : start + run.samples])
    if isinstance(run.epoch_length, ladle.Passes):
        assert len(ids) == 4 * epoch_spec(run.epoch_length).passes * run.samples


@law(subjects=GROUPED)
def test_next_batch_of_groups(run, data):
    """A size holds at once where it is taken, and is refused without harm where it is not."""
    with run.loaders() as loaders:
        size, loader = run.size(run.first_size), loaders[0]
        for step in zip(*(run.batches(loader, epochs=3) for loader in loaders), strict=True):
            for batch in step:
                assert batch.data["id"].tolist() == batch.ids.tolist()
                if run.order != "tokens":
                    assert len(batch) <= -(-size // run.ranks)
                    assert run.last == "keep" or len(batch) >= size // run.ranks
            if not run.can_resize(loader):
                with pytest.raises(ValueError, match="in mid-pass"):
                    loader.global_batch_size = run.size(9)
            size = loader.global_batch_size


@law(lasts=("keep", "pad"), subjects=ECHOED)
def test_coverage_under_echo(run, data):
    """A pass uses every sample, as often as some factor in force says, and never twice a step."""
    steps = run.but(epoch_length=ladle.Passes(1)).steps(epochs=2)
    factors = [factor for factor in run.factors if factor]
    for epoch in range(2):
        uses = Counter(flat(real_ids(step) for step in steps if step[0].epoch == epoch))
        assert sorted(uses) == list(range(run.samples))
        assert int(min(factors)) <= min(uses.values()) <= max(uses.values()) < max(factors) + 1
        if len(set(factors)) == 1:
            assert uses.total() == int(run.samples * factors[0] + 1e-9)
    for step in steps + run.steps(epochs=3):
        assert len(set(real_ids(step))) == len(real_ids(step))
        assert all(batch.data["id"].tolist() == batch.ids.tolist() for batch in step)


@law(lasts=("keep", "pad"), subjects=["echoed arrays", "echoed stream with state"], of_workers=True)
def test_next_batch_loads_nothing_twice_under_echo(run, data):
    """However it is steered, all uses of a sample within a pass come from one load."""
    alone = run.but(ranks=1, epoch_length=ladle.Passes(1))
    uses = {}

    def stamp(row):
        row["x"][3] = secrets.randbits(50)
        return row

    with alone.loader(prepare=stamp) as loader, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Two reads")
        for batch in alone.batches(loader, epochs=2):
            for index, mark in zip(batch.ids, batch.data["x"][:, 3], strict=True):
                assert uses.setdefault((batch.epoch, index), mark) == mark
    assert len(set(uses.values())) == 2 * run.samples


@law(subjects=[*SOURCES, *BY_ROW])
def test_next_batch(run, data):
    """A size holds at once. Only the last step of an epoch of passes may be short."""
    steps, size = run.steps(epochs=2), run.first_size
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        ends_epoch = following is None or following[0].epoch != step[0].epoch
        if ends_epoch and run.last != "drop" and isinstance(run.epoch_length, ladle.Passes):
            assert 0 < len(real_ids(step)) <= size
        else:
            assert len(real_ids(step)) == size
        size = run.sizes[step[0].step % len(run.sizes)] or size


@law(
    lasts=("keep", "pad"),
    subjects=[*INDEXED, *STREAMS, "stages", "pacing", "weighted", "hardest"],
    of_workers=True,
)
def test_next_batch_reads_nothing_twice(run, data):
    """Each use of `augment` draws a value that belongs to its position, so a repeat is a reread."""
    with tempfile.TemporaryDirectory() as folder:
        log = Log(Path(folder, "draws"))

        def note(row, rng):
            log(rng.integers(2**62))
            return row

        alone = run.but(ranks=1)
        if run.order == "hardest" and isinstance(run.epoch_length, ladle.Steps):
            # A resize would move positions to the next epoch, where they hold other samples.
            alone = alone.but(sizes=(None,))
        with alone.loader(augment=note) as loader:
            delivered = 0
            for batch in alone.batches(loader, epochs=2):
                delivered += batch.mask.sum()
                if batch.step % 3 == 1:
                    loader.peek()
        assert len(log.lines()) >= delivered
        assert max(Counter(log.lines()).values()) == 1


@law(of_workers=True)
def test_invariance_under_workers(run, data):
    """Any workers, and peeking on the way, give what a plain inline run gives."""
    rank = data.draw(st.integers(0, run.ranks - 1))
    expected = list(run.batches(run.loader(rank, workers=0), epochs=2))
    batches, peeked = [], {}
    with run.loader(rank) as loader:
        for batch in run.batches(loader, epochs=2):
            batches.append(batch)
            if batch.step % 4 == 2:
                peeked[batch.step + 1] = loader.peek()
    assert_same_batches(batches, expected)
    for batch in batches:
        assert_same(peeked.get(batch.step, plain(batch)), plain(batch))


@law(subjects=[*SOURCES, *BY_ROW, "lanes"])
def test_invariance_under_ranks(run, data):
    """At one global size, the ranks together get the rows and the draws of a single process."""

    def rows(step):
        return sorted(flat(facts(batch)[batch.mask].tolist() for batch in step))

    def facts(batch):
        columns = [batch.data["x"][:, [2, 0]]]
        if batch.draws is not None:
            drawn = batch.draws["any"]["x"][..., 0].reshape(len(batch), -1)
            columns += [drawn, batch.draw_ids["hard"]]
            columns += [np.tile(batch.draws["pool"]["x"][:, 0], (len(batch), 1))]
        return np.column_stack(columns if batch.resets is None else [*columns, batch.resets])

    single = run.but(ranks=1, workers=0).steps(epochs=2)
    assert list(map(rows, run.steps(epochs=2))) == list(map(rows, single))


@law(lasts=("keep", "pad"), subjects=[name for name in GROUPED if name != "lanes"])
def test_invariance_of_groups_under_ranks(run, data):
    """At one size for each rank, the ranks take the batches of a single process in turn."""

    def batches(run):
        real = (batch for step in run.steps(epochs=2) for batch in step if batch.mask.any())
        return [batch.data["x"][batch.mask][:, :3].tolist() for batch in real]

    run = run.but(sizes=(None,), epoch_length=ladle.Passes(data.draw(st.sampled_from([1, 0.5]))))
    assert batches(run) == batches(run.but(ranks=1, workers=0))


@law(of_workers=True)
def test_resume(run, data):
    """Stop anywhere, and go on in another loader with other workers."""
    rank = data.draw(st.integers(0, run.ranks - 1))
    whole = list(run.batches(run.loader(rank, workers=0), epochs=3))
    stop = data.draw(st.integers(0, len(whole)))
    first, second = data.draw(st.permutations([run.workers, 0]))
    states = []
    for saver in range(run.ranks) if in_parts(run) else [run.ranks - 1 - rank]:
        with run.loader(saver, workers=first) as loader:
            assert len(list(islice(run.batches(loader, epochs=3), stop))) == stop
            states.append(loader.state_dict())
    saved = json.dumps(ladle.merge_states(states) if in_parts(run) else states[0])
    with run.loader(rank, workers=second) as loader:
        loader.load_state_dict(json.loads(saved))
        assert_same_batches(run.batches(loader, epochs=3), whole[stop:])
        if (
            second == 0
            and run.source in INDEXED
            and "cached" not in run.source
            and run.order != "draws"
            and not run.streams
        ):
            assert loader.stats.reads <= sum(map(len, whole[stop:]))


@law
def test_lockstep(run, data):
    """All ranks take the same steps, none is ever empty, and all hold the same state."""
    with run.loaders() as loaders:
        shares = None
        for step in zip(*(run.batches(loader, epochs=2) for loader in loaders), strict=True):
            assert len({(batch.step, batch.epoch) for batch in step}) == 1
            real = [int(batch.mask.sum()) for batch in step]
            if shares:
                # So a full step holds exactly the shares.
                assert all(rows <= share for rows, share in zip(real, shares, strict=True))
            else:
                assert run.grouped or max(real) - min(real) <= 1
            if run.last == "pad":
                assert tuple(map(len, step)) == (shares or (len(step[0]),) * run.ranks)
            elif run.order != "lanes":
                assert list(map(len, step)) == [max(rows, 1) for rows in real]
            assert all(set(batch.ids.tolist()) <= set(real_ids(step)) for batch in step)
            states = [loader.state_dict() for loader in loaders]
            if in_parts(run):
                states = [ladle.merge_states(states), ladle.merge_states(states[::-1])]
            assert len(set(map(json.dumps, states))) == 1
            assert run.streams or len(set(map(len, loaders))) == 1
            shares = loaders[0].shares if loaders[0].state_dict()["shares"] else None


@law(lasts=("keep", "pad"), subjects=["hardest", "prune"])
def test_exact_gradients_with_importance(run, data):
    """A sample's importance is its own, whatever the cut, and their mean is near 1."""
    run, size, found = run.but(epoch_length=ladle.Passes(1)), data.draw(st.integers(1, 6)), []
    for step in run.but(callbacks="none").steps(epochs=2):
        for micro in flat(batch.microbatches(size) for batch in step if batch.epoch):
            assert micro.weight == pytest.approx(micro.loss_weights.sum())
            assert not micro.loss_weights[~micro.mask].any()
            importance = micro.loss_weights * len(real_ids(step)) / run.ranks
            found += zip(micro.ids[micro.mask], importance[micro.mask].round(9), strict=True)
    assert len(set(found)) == len(dict(found))
    assert np.mean([importance for _, importance in found]) == pytest.approx(1, abs=0.3)


@law(subjects=[name for name in SUBJECTS if name not in ("hardest", "prune")])
def test_exact_gradients(run, data):
    """The gradient of `w * x` is `x`, so the weights must turn any cut into the plain mean."""
    size = data.draw(st.integers(1, 6))

    def cut(columns, rows):
        return {name: column[rows] for name, column in columns.items()}

    options = {"cut": cut} if "collate" in CALLBACKS[run.callbacks] else {}
    for step in run.steps(epochs=1):
        by_rows = by_means = 0.0
        for batch in step:
            micros = list(batch.microbatches(size, **options))
            assert [micro.is_last for micro in micros] == [False] * (len(micros) - 1) + [True]
            for micro in micros:
                losses = np.sqrt(micro.data["id"] + 1)
                by_rows += (losses * micro.loss_weights).sum()
                by_means += losses[micro.mask].sum() / max(micro.mask.sum(), 1) * micro.weight
        expected = np.sqrt(np.array(real_ids(step)) + 1).mean()
        assert by_rows / run.ranks == pytest.approx(expected, rel=1e-12)
        assert by_means / run.ranks == pytest.approx(expected, rel=1e-12)


@law(subjects=[one for one in SUBJECTS if has_history(one)])
def test_history(run, data):
    """The last state names the samples of every step, and replays the run from any of them."""
    with run.loaders() as loaders:
        steps = list(zip(*(run.batches(loader, epochs=3) for loader in loaders), strict=True))
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
    state = ladle.merge_states(states)
    alone = run.but(ranks=run.ranks if run.grouped else 1, workers=0).loader()
    alone.load_state_dict(state)
    # `ids_at` refuses a stream without parts, whose passes only reading can measure.
    is_stream = isinstance(run.make_source(), ladle.Stream)
    for number, step in enumerate(() if is_stream and not in_parts(run) else steps):
        assert sorted(alone.ids_at(number).tolist()) == sorted(real_ids(step))
    start, rank = (
        data.draw(st.integers(0, len(steps) - 1)),
        data.draw(st.integers(0, run.ranks - 1)),
    )
    with run.loader(rank) as loader:
        loader.load_state_dict(state)
        loader.seek(start)
        again = []
        while loader.epoch < 3:
            again += loader.batches()
        assert_same_batches(again, [step[rank] for step in steps[start:]])
        # How much a loader knows of its stream depends on what it has read.
        assert json.loads(json.dumps(loader.state_dict() | {"stream": 0})) == state | {"stream": 0}


@law(of_workers=True)
def test_ownership(run, data):
    """Writing to a batch changes nothing else, and a batch that is kept never changes."""
    expected = list(run.batches(run.loader(workers=0), epochs=3))
    source, kept = run.make_source(), []
    with run.loader(source=source) as loader:
        for batch in run.batches(loader, epochs=3):
            assert_same_batches([batch], [expected[batch.step]])
            for array in arrays_in((plain(batch), batch.ids, batch.draw_ids, loader.peek())):
                array[...] = -batch.step
            if batch.step % 2:
                kept.append(batch)
    for batch in kept:
        assert all((array == -batch.step).all() for array in arrays_in((plain(batch), batch.ids)))
    epoch_length = ladle.Steps(run.samples) if in_parts(run) else ladle.Passes(1)
    for batch in ladle.Loader(source, 1, epoch_length=epoch_length).batches():
        assert (batch.data["x"][0] == sample(batch.ids[0])["x"]).all()


@law(of_workers=True)
def test_loud_failure(run, data):
    """An error names its sample at its own batch, and after the cure nothing is missing."""
    run = run.but(ranks=1, callbacks=data.draw(st.sampled_from(["none", "collate"])))
    expected = list(run.batches(run.loader(workers=0), epochs=2))
    bad = data.draw(st.sampled_from(flat(batch.ids.tolist() for batch in expected)))
    due = next(
        batch.step
        for batch in expected
        if any(bad in ids for ids in arrays_in((batch.ids, batch.draw_ids)))
    )
    with tempfile.TemporaryDirectory() as folder:
        cure = Path(folder, "cure")

        def fragile(row):
            if row["id"] == bad and not cure.exists():
                raise OSError("unreadable")
            return row

        batches = []
        with run.loader(prepare=fragile, retries=0, on_break="continue") as loader:
            with pytest.raises(ladle.SampleError, match=f"Sample {bad} .*unreadable") as caught:
                batches.extend(run.batches(loader, epochs=2))
            assert caught.value.id == bad
            assert len(batches) == loader.state_dict()["place"]["step"] == due
            cure.touch()
            batches.extend(run.batches(loader, epochs=2))
    assert_same_batches(batches, expected)


@law(subjects=["arrays", "bulk dataset", "cached dataset", "stream", "echoed arrays", *ARRANGED])
def test_failed_samples_keep_their_places(run, data):
    """Under on_error, the other rows and their weights are as planned, with any workers."""
    handling = (
        "skip" if run.grouped or run.streams else data.draw(st.sampled_from(["skip", "replace"]))
    )
    run = run.but(ranks=1, samples=max(run.samples, 4), sizes=(None,))
    run = run.but(first_size=max(run.first_size, 2), last="keep") if run.streams else run
    expected = list(run.batches(run.loader(workers=0, prepare=dict), epochs=2))
    bad = data.draw(st.sampled_from(flat(batch.ids.tolist() for batch in expected)))
    assume(not run.streams or all(set(batch.ids) != {bad} for batch in expected))

    def fragile(row):
        if row["id"] == bad:
            raise OSError("unreadable")
        return row

    def batches(**options):
        with (
            run.loader(prepare=fragile, retries=0, on_error=handling, **options) as loader,
            warnings.catch_warnings(action="ignore"),
        ):
            return list(run.batches(loader, epochs=2)), loader.stats.skipped

    found, skipped = batches()
    assert_same_batches(found, batches(workers=0)[0])
    assert skipped == [bad]
    for batch, planned in zip(found, expected, strict=True):
        assert not any(bad in ids for ids in arrays_in((batch.ids, batch.draw_ids)))
        assert batch.data["id"].tolist() == batch.ids.tolist()
        good = planned.mask & (planned.ids != bad)
        rows = good if handling == "replace" else batch.mask
        assert_same(batch.data["x"][rows, 0], planned.data["x"][good, 0])
        assert_same(batch.loss_weights[rows], planned.loss_weights[good])
