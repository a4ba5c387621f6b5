"""Whatever is done to a copy, the original's batches and states stay as they were."""

import copy
import pickle
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
from hypothesis import strategies as st
from support import Counting, assert_same, flat
from support.effort import THOROUGH, examples

import ladle
from laws.arrangements import spread
from laws.kit import ECHOED, STREAMS, SUBJECTS, WORKERS, Law
from laws.rows import sample

DUPLICATES = {
    "copy()": ladle.Loader.copy,
    "copy with a change": lambda loader: loader.copy(retries=2),
    "copy.copy": copy.copy,
    "copy of a copy": lambda loader: loader.copy().copy(),
    "copy.deepcopy": copy.deepcopy,
    "pickle": lambda loader: pickle.loads(pickle.dumps(loader)),
}
ACTS = {
    "iterate": lambda twin, n, _: list(islice(twin.batches(), n)),
    "run epochs": lambda twin, n, _: [list(twin.batches()) for _ in range(1 + (n > 2))],
    "peek": lambda twin, n, _: twin.peek(),
    "resize": lambda twin, n, _: setattr(
        twin, "batch_size", ladle.Tokens(5 * n) if isinstance(twin.batch_size, ladle.Tokens) else n
    ),
    "set_epoch": lambda twin, n, _: twin.set_epoch(n - 1),
    "load": lambda twin, n, states: twin.load_state_dict(states[n % len(states)]),
    "echo": lambda twin, n, _: setattr(twin, "echo_factor", n),
    "shares": lambda twin, n, _: setattr(twin, "shares", range(1, len(twin.shares) + 1)),
    "close": lambda twin, n, _: twin.close(),
}
acts = st.lists(st.tuples(st.sampled_from(sorted(ACTS)), st.integers(1, 3)), min_size=3, max_size=6)


def build(run, **options):
    """Return a loader, and its ledger. Unlike the kit's, its stream and ledger are its own."""
    ledger = ladle.Ledger(run.samples)
    ledger.record(np.arange(run.samples), spread(run.samples))
    if "stream with state" in run.source:
        options["source"] = ladle.Stream(Counting(run.samples, sample), shuffle_buffer=3)
    elif run.order in ("hardest", "prune"):
        options["order"] = (ladle.Hardest if run.order == "hardest" else ladle.Prune)(ledger)
    elif run.order == "draws":
        options["draws"] = ladle.Draws(2, other=np.arange(run.samples) % 3, hard=ledger)
    return run.loader(**options), ledger


def steps(run, loader, ledger):
    """Train for two epochs, and yield what can be seen of each step."""
    for batch in run.batches(loader, epochs=2):
        ledger.record(batch.ids % run.samples, (batch.ids * (batch.step + 3)) % 7)
        yield facts(batch), loader.state_dict(), loader.mix and loader.mix.weights


def facts(batch):
    return batch.step, batch.epoch, batch.ids, batch.data, batch.loss_weights, batch.draw_ids


def assert_same_steps(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same(one[0], other[0])
        assert one[1:] == other[1:]


def copy_law(run, data):
    if not THOROUGH and not run.grouped:
        # Small batches make many steps, and each step's state is compared.
        run = run.but(
            sizes=tuple(size and max(size, min(run.samples // 3, 9)) for size in run.sizes)
        )
    whole = list(steps(run, *build(run, workers=0)))
    stop = data.draw(st.integers(0, len(whole) - 1))
    # Functions that are made on the spot, as the kit's are, cannot be pickled.
    plain = run.source in ("arrays", "echoed arrays") or "stream with state" in run.source
    kinds = [name for name in DUPLICATES if name != "pickle" or (plain and run.order != "pacing")]
    duplicate = DUPLICATES[data.draw(st.sampled_from(kinds))]

    loader, ledger = build(run)
    with loader:
        states = [loader.state_dict(), *(state for _, state, _ in whole[: stop : 1 + stop // 3])]
        loop = steps(run, loader, ledger)
        assert_same_steps(islice(loop, stop), whole[:stop])
        before = loader.state_dict()
        with duplicate(loader) as twin:
            assert twin.state_dict() == before
            assert_same(facts(next(twin.batches())), whole[stop][0])
            for name, number in data.draw(acts):
                # Not every loader takes every act, and a refusal must do no harm either.
                with suppress(ValueError, ladle.StateError):
                    ACTS[name](twin, number, states)
                assert loader.state_dict() == before
            assert_same_steps(islice(loop, 1), whole[stop : stop + 1])
            if stop + 1 < len(whole):
                with suppress(ValueError, ladle.StateError):
                    list(twin.batches())
                # The original's own state must still fit its ledger.
                loader.load_state_dict(loader.state_dict())
            assert_same_steps(loop, whole[stop + 1 :])


LAW = Law(copy_law, SUBJECTS, ("keep", "pad", "drop"), of_workers=False)
CHANGING = [*STREAMS, *ECHOED, "hardest", "prune", "mix", "draws"]
OTHERS = [subject for subject in SUBJECTS if subject not in CHANGING]


@pytest.mark.parametrize("subject", SUBJECTS)
def test_copy_inline(subject):
    # The simplest run has batches of one row, and is the slowest.
    usual = 4 if subject in CHANGING and subject not in ECHOED else 2
    LAW.try_on(0, examples(usual, thorough=24), [subject], simplest=THOROUGH)


@pytest.mark.parametrize("kind", [kind for kind in WORKERS if kind != "inline"])
@pytest.mark.parametrize("subjects", [CHANGING, OTHERS], ids=["changing", "any"])
def test_copy_on_workers(kind, subjects):
    workers, most = WORKERS[kind]
    LAW.try_on(
        workers,
        examples(max(2, most // 4), thorough=10 * most),
        subjects,
        name=kind,
        simplest=False,
    )


@pytest.mark.parametrize("name", DUPLICATES)
def test_a_copy_of_a_stream_goes_on_through_later_passes(name):
    loader = ladle.Loader(ladle.Stream(Counting(300)), 10, on_break="continue")
    list(islice(loader, 17))
    twin = DUPLICATES[name](loader)
    for one in (twin, loader):
        assert flat(one) + flat(one) == [*range(170, 300), *range(300)]


def test_a_copy_follows_the_weights_that_are_set_and_keeps_those_that_it_loads():
    mix = ladle.Mix([np.zeros(40), np.ones(40)])
    loader = ladle.Loader(mix, 8)
    twin, even = loader.copy(), loader.state_dict()
    mix.weights = [1, 3]
    assert (loader.peek().sum(), twin.peek().sum()) == (6, 6)
    twin.load_state_dict(even)
    assert (loader.peek().sum(), twin.peek().sum(), mix.weights) == (6, 4, (0.25, 0.75))
    mix.weights = [1, 3]
    assert twin.peek().sum() == 6


def test_a_run_on_a_copy_resumes_with_its_ledger(tmp_path):
    def hardest(ledger):
        return ladle.Loader(range(40), 4, order=ladle.Hardest(ledger), on_break="continue")

    ledger = ladle.Ledger(40)
    twin = hardest(ledger).copy()
    for batch in islice(twin.batches(), 3):
        ledger.record(batch, batch.ids)
    ledger.save(tmp_path / "ledger")
    resumed = hardest(ladle.Ledger.load(tmp_path / "ledger"))
    resumed.load_state_dict(twin.state_dict())
    assert flat(b.ids for b in resumed.batches()) == flat(b.ids for b in twin.batches())


def test_a_copy_that_draws_by_loss_leaves_the_originals_snapshot_alone():
    def drawn(meddle):
        ledger = ladle.Ledger(20)
        loader = ladle.Loader(range(20), 4, draws=ladle.Draws(3, hard=ledger), on_break="continue")
        batch = next(loader.batches())
        ledger.record(batch, 9**batch.ids)
        meddle(loader.copy())
        loader.load_state_dict(loader.state_dict())
        return [batch.draw_ids.tolist() for batch in loader.batches()]

    assert drawn(lambda twin: (list(twin), list(twin))) == drawn(lambda twin: None)


class NeverShrinks:
    size = 1

    def __call__(self, samples):
        self.size = max(self.size, samples // 4)
        return self.size


def test_a_schedule_with_a_memory_is_not_moved_by_a_copy():
    expected = [len(batch) for batch in ladle.Loader(range(60), NeverShrinks())]
    loader = ladle.Loader(range(60), NeverShrinks())
    twin = loader.copy()
    twin.load_state_dict(loader.state_dict())
    assert [len(batch) for batch in twin] == expected == [len(batch) for batch in loader]


def test_a_copy_follows_a_schedule_that_the_user_steers():
    schedule = NeverShrinks()
    twin = ladle.Loader(range(60), schedule).copy()
    assert len(twin.peek()) == 1
    schedule.size = 5
    assert len(twin.peek()) == 5
