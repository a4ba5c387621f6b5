"""The ledger: records, questions, files and ranks."""

import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import GOLDEN, flat, on_two_ranks

import ladle
from ladle import Ledger, Loader
from ladle.orders.spec import snapshots_of
from ladle.steering.ledger import kernel

NAN, INF = float("nan"), float("inf")
SAVED = GOLDEN / "ledger-v1.npz"

losses = st.floats(-100, 100, width=32) | st.sampled_from([NAN, INF, -INF])
calls = st.lists(st.lists(st.tuples(st.integers(0, 5), losses), max_size=8), max_size=6)


def filled():
    """What the golden file holds."""
    ledger = Ledger(5, smoothing=0.75)
    ledger.record([0, 1, 3], [4.0, 2.0, 1.0], [7, 8, 9], correct=[True, False, False])
    snapshots_of("ledger", ledger).freeze(3)
    ledger.record([0, 1, 4], [8.0, NAN, 0.5])
    return ledger


def assert_filled(ledger):
    assert_array_equal(ledger.last_loss, [8, NAN, NAN, 1, 0.5])
    assert_array_equal(ledger.smoothed_loss, [5, 2, NAN, 1, 0.5])
    assert ledger.times_seen.tolist() == [2, 2, 0, 1, 1]
    assert ledger.predictions.tolist() == [7, 8, None, 9, None]
    assert ledger.correct.tolist() == [True, False, None, False, None]
    assert_array_equal(snapshots_of("ledger", ledger).freeze(3), [4, 2, NAN, 1, NAN])
    assert not snapshots_of("ledger", ledger).freeze(3).flags.writeable
    ledger.record([3], [5.0])
    assert ledger.smoothed_loss[3] == 2


@given(calls, st.sampled_from([0, 0.5, 0.9]))
def test_records_count_one_row_after_another(calls, smoothing):
    ledger = Ledger(6, smoothing=smoothing)
    last, smoothed, seen, guess = [NAN] * 6, [NAN] * 6, [0] * 6, [None] * 6
    for call in calls:
        ledger.record([i for i, _ in call], [loss for _, loss in call], np.arange(len(call)))
        for row, (i, loss) in enumerate(call):
            last[i], seen[i], guess[i] = loss, seen[i] + 1, row
            if np.isfinite(loss):
                before = loss if np.isnan(smoothed[i]) else smoothed[i]
                smoothed[i] = smoothing * before + (1 - smoothing) * loss
    assert_array_equal(ledger.last_loss, last)
    assert_allclose(ledger.smoothed_loss, smoothed, atol=1e-4)
    assert ledger.times_seen.tolist() == seen
    assert not any(seen) or ledger.predictions.tolist() == guess


@pytest.mark.parametrize("to", [None, "torch", "jax", "tensorflow"])
def test_tensors_padding_and_micro_batches(to):
    x, y = np.arange(10, dtype=np.float32), np.arange(10) % 3
    ledger = Ledger(10)
    for batch in Loader((x, y), 4, shuffle=True, last="pad", to=to).batches():
        for micro in batch.microbatches(3):
            ledger.record(micro, micro.data[0] * 2, micro.data[1] * 0)
    assert ledger.times_seen.tolist() == [1] * 10
    assert_array_equal(ledger.last_loss, 2 * x)
    assert ledger.mistakes().tolist() == [8, 7, 5, 4, 2, 1]


def test_half_precision_and_tensors_that_need_gradients():
    import torch

    ledger, values = Ledger(2), torch.tensor([[1.5], [2.5]], requires_grad=True)
    ledger.record(torch.tensor([1, 0]), values.bfloat16(), values.bfloat16())
    assert ledger.last_loss.tolist() == [2.5, 1.5]
    assert ledger.predictions.dtype == np.float32
    ledger.record([0], np.array([1e300]))
    assert (ledger.last_loss[0], ledger.smoothed_loss[0]) == (INF, 2.5)


def test_what_counts_as_a_mistake():
    def judged(data, predictions, **options):
        ledger = Ledger(3)
        ledger.record(next(Loader(data, 3).batches()), [1, 2, 3], predictions, **options)
        return ledger

    x, y = np.zeros(3), np.array([0, 1, 0])
    assert judged((x, y), [[0.9, 0.1], [0.8, 0.2], [NAN, 0]]).mistakes().tolist() == [2, 1]
    assert judged((x, y[:, None]), [1, 1, 0]).mistakes().tolist() == [0]
    assert judged((x, y), y, correct=[1, 0, 1]).mistakes().tolist() == [1]
    assert judged(x, None, correct=[False, True, True]).mistakes().tolist() == [0]
    for unknown in (judged({"x": x, "y": y}, y), judged((x, x), x), judged((x, y), x + 0.3)):
        with pytest.raises(ValueError, match="correct="):
            unknown.mistakes()
    assert Ledger(3).mistakes().tolist() == []


def test_predictions_widen_and_are_never_cut():
    ledger = Ledger(2)
    ledger.record([0], [1], ["cat"])
    ledger.record([1], [1], ["giraffe"])
    assert ledger.predictions.tolist() == ["cat", "giraffe"]


@given(calls, st.sampled_from([0, 0.3, 0.9]), st.integers(0, 2**40), st.sampled_from([0, 0, -1, 1]))
def test_the_kernel_and_its_twin_agree_to_the_bit(calls, smoothing, step, shift):
    assert kernel.enter is not kernel.fallback, "Build the kernel: pip install -e ."
    tables = [Ledger(6)._table.entries.view(np.uint8) for _ in range(2)]
    for call in calls:
        ids = np.array([i + shift for i, _ in call], np.int64)
        rest = ids, np.array([loss for _, loss in call], np.float32), step, smoothing
        assert kernel.enter(tables[0], *rest) == kernel.fallback(tables[1], *rest)
        assert tables[0].tobytes() == tables[1].tobytes()


def test_strided_arrays():
    ledger = Ledger(4)
    ledger.record(np.arange(4)[::-2], np.arange(4, dtype=np.float32)[::2])
    assert_array_equal(ledger.last_loss, [NAN, 2, NAN, 0])


def test_hardest():
    ledger = Ledger(7)
    ledger.record(range(6), [1, 5, NAN, 5, -2, 9])
    assert [ledger.hardest(k).tolist() for k in (0, 2, 99)] == [[], [5, 1], [5, 1, 3, 0, 4]]


def test_a_subset_for_retraining():
    ledger, source = filled(), np.arange(5) * 10
    hard = ledger.subset(source, ledger.hardest(2))
    assert flat(Loader(hard, 1)) == [0, 10]
    assert ledger.subset(source, ledger.mistakes()).ids.tolist() == [1, 3]
    with pytest.raises(ValueError, match=r"4 samples.*ledger 5"):
        ledger.subset(source[:4], [0])
    with pytest.raises(ValueError, match="id -1"):
        ledger.subset(source, [-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1], 0.5), "not their mean"),
        (([0, 1], np.ones((2, 3))), "other axes"),
        (([0, 5], [1, 1], [0, 0]), "id 5 is outside"),
        (([-1, 2], [1, 1]), "id -1 is outside"),
        (([0.5, 1], [1, 1]), r"loader\.batches"),
        (((np.arange(2), np.arange(2)), [1, 1]), r"loader\.batches"),
        (([0, 1], [1, 1], [1]), "predictions has the shape"),
        (([0, 1], [1, 1], np.ones((2, 3))), "one shape"),
        (([0, 1], [1, 1], ["a", "b"]), "one shape and kind"),
        (([0, 1], [1, 1], [None, {}]), "numbers or text"),
    ],
)
def test_a_bad_record_changes_nothing(arguments, message):
    ledger = filled()
    with pytest.raises((ValueError, TypeError), match=message):
        ledger.record(*arguments)
    assert_filled(ledger)


def test_bad_arguments():
    with pytest.raises(ValueError, match="smoothing is 1"):
        Ledger(3, smoothing=1)
    with pytest.raises(TypeError, match="whole number"):
        Ledger([1, 2])
    with pytest.raises(ValueError, match="True or False"):
        Ledger(3).record([0, 1], [1, 1], correct=[3, 7])
    with pytest.raises(ValueError, match="read-only"):
        Ledger(3).smoothed_loss[0] = 1


def test_memory():
    tracemalloc.start()
    ledger = Ledger(100_000)
    snapshots_of("ledger", ledger).freeze(0)
    ledger.record(range(256), np.ones(256))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 32 * len(ledger)


def test_a_snapshot_holds_for_its_epoch():
    ledger = Ledger(2)
    snapshots = snapshots_of("ledger", ledger)
    assert not snapshots.recall(0, lambda losses: True)
    first = snapshots.freeze(0)
    ledger.record([1], [3])
    assert snapshots.recall(0, lambda losses: losses is first)
    assert snapshots.freeze(0) is first and np.isnan(first).all()
    assert_array_equal(snapshots.freeze(1), [NAN, 3])
    assert not snapshots.recall(0, lambda losses: True)


def test_frame():
    frame = filled().to_frame()
    assert list(frame) == ["last_loss", "smoothed_loss", "times_seen", "prediction", "correct"]
    assert frame.loc[1].tolist()[1:] == [2, 2, 8, False]
    assert frame["prediction"].isna().tolist() == [False, False, True, False, True]
    assert frame[~frame["correct"]].index.tolist() == [1, 3]
    scores = Ledger(2)
    scores.record([1], [1], [[0.25, 0.75]])
    assert scores.to_frame()["prediction"].dropna().map(list).to_dict() == {1: [0.25, 0.75]}


def test_saving_and_loading(tmp_path):
    filled().save(tmp_path / "ledger")
    assert [path.name for path in tmp_path.iterdir()] == ["ledger"]
    assert_filled(Ledger.load(tmp_path / "ledger"))
    in_place = Ledger(5)
    in_place.load(str(tmp_path / "ledger"))
    assert_filled(in_place)
    with pytest.raises(ladle.StateError, match=r"5 samples.*has 6"):
        Ledger(6).load(tmp_path / "ledger")


def test_the_golden_file_opens():
    assert_filled(Ledger.load(SAVED))


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    filled().save(tmp_path / "ledger")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        Ledger(9).save(tmp_path / "ledger")
    assert len(list(tmp_path.iterdir())) == 1
    assert_filled(Ledger.load(tmp_path / "ledger"))


def test_other_files_are_refused(tmp_path):
    path, arrays = tmp_path / "bad.npz", dict(np.load(SAVED))
    for change, message in [
        ({"ladle_ledger": 2}, "format 2"),
        ({"last": np.zeros(4, np.float32)}, "'last'"),
        ({"predictions": np.array([{}] * 5)}, "allow_pickle"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(ladle.FormatError, match=message):
            Ledger.load(path)
    for content in (b"", SAVED.read_bytes()[:-30], pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(ladle.FormatError, match=r"bad\.npz"):
            Ledger.load(path)


def test_a_flipped_byte_is_never_misread(tmp_path):
    good, path = SAVED.read_bytes(), tmp_path / "flipped"
    for offset in range(0, len(good), 7):
        path.write_bytes(good[:offset] + bytes([good[offset] ^ 0x11]) + good[offset + 1 :])
        try:
            ledger = Ledger.load(path)
        except ladle.FormatError:
            continue
        assert_filled(ledger)


def test_two_ranks(tmp_path):
    program = """
        import numpy as np, pytest, torch.distributed as dist
        import ladle
        from ladle.orders.spec import snapshots_of

        dist.init_process_group("gloo")
        rank = dist.get_rank()

        def train(ledger, shard, epochs):
            loader = ladle.Loader(range(25), global_batch_size=8, shuffle=True, shard=shard)
            for epoch in epochs:
                loader.set_epoch(epoch)
                for batch in loader.batches():
                    losses = np.where(batch.ids == 3 + epoch, np.nan, np.sin(batch.ids + epoch))
                    ledger.record(batch, losses, batch.ids + epoch, correct=losses > 0)

        def same(left, right):
            np.testing.assert_allclose(left.smoothed_loss, right.smoothed_loss, atol=1e-6)
            np.testing.assert_array_equal(left.last_loss, right.last_loss)
            for name in ("times_seen", "predictions", "correct"):
                assert getattr(left, name).tolist() == getattr(right, name).tolist(), name

        shared, alone = ladle.Ledger(25), ladle.Ledger(25)
        for epochs in ([0, 1], [2], [8, 9]):
            train(shared, "auto", epochs)
            train(alone, None, epochs)
            with pytest.warns(UserWarning, match="merge"):
                shared.save(f"early{rank}")
            shared.merge()
            shared.merge()
            same(shared, alone)
            if rank == 0:
                shared.save("ledger")
            dist.barrier()
            shared = ladle.Ledger.load("ledger")

        if rank == 1:
            shared.record([0], [50.0])
        snapshots = [None, None]
        dist.all_gather_object(snapshots, snapshots_of("ledger", shared).freeze(4).tobytes())
        assert snapshots[0] == snapshots[1] and shared.hardest(1) == [0]
        assert shared.times_seen.sum() == 126

        with pytest.raises(ladle.StateError, match="ranks 0 and 1"):
            ladle.Ledger.load(f"early{rank}").merge()
        print("ok", end="")
        dist.destroy_process_group()
    """
    assert on_two_ranks(tmp_path, program) == "okok"
