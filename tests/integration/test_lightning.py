"""What reaches a real LightningModule."""

import json
import runpy

import numpy as np
import pytest
from support import GOLDEN, ROOT, Calls, Counting, flat, ids_of

import ladle

N = 22


@pytest.fixture(autouse=True)
def _kit():
    """Import late, so that only the processes that run these tests pay for it."""
    global kit, torch
    import torch
    from support import lightning_kit as kit

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def loader_of(size=4, **options):
    options = options if "order" in options else {"shuffle": True} | options
    return ladle.Loader(np.arange(N), size, **options)


def by_hand(loader, epochs, sizes):
    """The batches of a plain loop, which sets a size after some steps."""
    seen = [[] for _ in range(epochs)]
    for epoch in range(epochs):
        for batch in loader.batches():
            seen[epoch].append(batch.ids.tolist())
            if batch.step in sizes:
                loader.batch_size = sizes[batch.step]
    return seen


@pytest.mark.parametrize("reload", [0, 1])
def test_each_sample_once_an_epoch_and_a_whole_validation_after_it(reload):
    sizes = {1: 2, 10: 9}
    model = kit.Model(sizes)
    data = kit.DataModule(loader_of(), loader_of(3, on_break="continue"))
    kit.fit(model, data, max_epochs=3, reload_dataloaders_every_n_epochs=reload)
    assert model.epochs() == by_hand(loader_of(), 3, sizes)
    assert [sorted(flat(epoch)) for epoch in model.epochs()] == [list(range(N))] * 3
    assert [len(epoch) for epoch in model.epochs()] == [9, 4, 3]
    assert model.validations == {step: flat(ids_of(loader_of(3))) for step in (9, 13, 16)}
    assert model.schedule.last_epoch == 3


def test_validation_loaders_may_be_resized_and_tests_are_whole():
    class Shrinks(kit.Model):
        def on_validation_batch_end(self, outputs, batch, index, dataloader_idx=0):
            if not self.trainer.sanity_checking:
                data.validation[dataloader_idx].batch_size = 2

    others = [ladle.Loader(np.arange(n), 4) for n in (10, 7, 9, 5)]
    model, data = Shrinks(), kit.DataModule(loader_of(11), others[:2], *others[2:])
    trainer = kit.fit(model, data, max_epochs=2)
    assert list(model.validations.values()) == [[*range(10), *range(7)]] * 2
    for _ in range(2):
        assert trainer.test(model, data, verbose=False) == [{"mean": pytest.approx(4)}]
    assert torch.cat(trainer.predict(model, data)).tolist() == [0, 1, 2, 3, 4]


def feedback():
    ledger = ladle.Ledger(N)
    draws = ladle.Draws(2, hard=ledger)
    train = loader_of(6, order=ladle.Hardest(ledger), draws=draws)
    return kit.DataModule(train, ladle.Loader(np.arange(4), 2), ledger=ledger)


def plain(**options):
    return lambda: kit.DataModule(loader_of(6, **options), ladle.Loader(np.arange(4), 2))


def stream():
    """Its first epoch ends with a full batch, so no short one gives the end away."""
    train = ladle.Loader(ladle.Stream(lambda: Counting(24)), 6)
    return kit.DataModule(train, ladle.Loader(np.arange(4), 2))


CASES = {
    "plain": (plain(), {}),
    "by steps": (plain(), {"max_steps": 9}),
    "accumulating": (plain(), {"accumulate_grad_batches": 2}),
    "limited": (plain(), {"limit_train_batches": 3}),
    "validating often": (plain(), {"val_check_interval": 2}),
    "feedback": (feedback, {}),
    "stream": (stream, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_resume_from_every_hook(case, tmp_path):
    make, options = CASES[case]
    sizes, options = {1: 4, 6: 8}, {"max_epochs": 2} | options
    saver, whole, data = kit.Saver(tmp_path), kit.Model(sizes), make()
    kit.fit(whole, data, callbacks=[saver], **options)
    if case not in ("limited", "feedback"):
        every = list(range(24 if case == "stream" else N))
        assert [sorted(flat(epoch)) for epoch in whole.epochs()] == [every] * 2
        assert len(whole.validations) >= 2
    assert {hook for hook, *_ in saver.saved} == set(saver.HOOKS)
    for hook, path, stepped, validated in saver.saved:
        model, again = kit.Model(sizes), make()
        trainer = kit.fit(model, again, path, **options)
        assert model.seen == whole.seen[stepped:], (hook, path)
        if stepped != options.get("max_steps"):
            assert list(model.validations.items()) == list(whole.validations.items())[validated:]
        assert torch.equal(model.weight, whole.weight), (hook, path)
        assert trainer.global_step == whole.trainer.global_step
        assert model.schedule.last_epoch == whole.schedule.last_epoch
        if data.ledger and hook != "on_train_batch_start":
            np.testing.assert_array_equal(again.ledger.smoothed_loss, data.ledger.smoothed_loss)
            assert again.ledger.times_seen.sum() == 2 * N


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_job_that_is_stopped_again_and_again(tmp_path):
    seen, path = [], None
    for steps in (2, 4, 5, -1):
        model, saver = kit.Model({2: 3}), kit.ModelCheckpoint(tmp_path, "{step}")
        kit.fit(model, plain()(), path, max_steps=steps, max_epochs=2, callbacks=[saver])
        path, model.seen = saver.best_model_path, seen + model.seen
        seen = model.seen
    assert model.epochs() == by_hand(loader_of(6), 2, {2: 3})


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_checkpoint_of_a_crash_repeats_the_step(tmp_path):
    class Crashes(kit.Model):
        def training_step(self, batch):
            return 1 / 0 if batch.step == 3 else super().training_step(batch)

    class SavesAtACrash(kit.lightning.Callback):
        def on_exception(self, trainer, module, exception):
            trainer.save_checkpoint(tmp_path / "crash.ckpt")

    options = {"max_epochs": 1, "accumulate_grad_batches": 2}
    saver = SavesAtACrash()
    with pytest.raises(ZeroDivisionError):
        kit.fit(Crashes(), kit.DataModule(loader_of()), callbacks=[saver], **options)
    kit.fit(model := kit.Model(), kit.DataModule(loader_of()), tmp_path / "crash.ckpt", **options)
    assert model.epochs() == [ids_of(loader_of())[2:]]


def test_a_failed_sample_loses_no_earlier_batch_of_its_step():
    broken = {6}
    loader = ladle.Loader(Calls(8, lambda index: index // (index not in broken)), 4)
    data, options = kit.DataModule(loader), {"max_epochs": 1, "accumulate_grad_batches": 2}
    with pytest.raises(ladle.SampleError):
        kit.fit(kit.Model(), data, **options)
    broken.clear()
    kit.fit(model := kit.Model(), data, **options)
    assert model.epochs() == [[[0, 1, 2, 3], [4, 5, 6, 7]]]


def test_the_search_for_a_learning_rate_moves_nothing(tmp_path):
    from lightning.pytorch.tuner import Tuner

    model, data = kit.Model(), plain()()
    model.lr = 0.1
    trainer = kit.quiet_trainer(default_root_dir=tmp_path, max_epochs=1)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=30, max_lr=0.1, update_attr=False)
    model.seen.clear()
    trainer.fit(model, data)
    assert model.epochs() == [ids_of(loader_of(6))]


@pytest.mark.parametrize("accumulated", [1, 2])
def test_looks_cost_nothing(accumulated):
    class Looks(kit.Model):
        def look(self, *given):
            for feed in (data.train_dataloader(), self.trainer.train_dataloader):
                assert len(next(iter(feed))) > 0
            assert next(iter(data.val_dataloader())).ids.tolist() == [0, 1]

        on_train_start = on_train_batch_end = on_validation_batch_end = look

        def on_train_epoch_end(self):
            next(iter(data.train))

    data, model = plain()(), Looks()
    assert next(iter(data.train_dataloader())).data.tolist() == ids_of(loader_of(6))[0]
    (alone := kit.Model()).validation_step = None
    with pytest.raises(ValueError, match="DataModule itself"):
        kit.quiet_trainer(max_epochs=1).fit(alone, data.train_dataloader())
    next(iter(data.train))
    kit.fit(model, data, max_epochs=2, accumulate_grad_batches=accumulated, num_sanity_val_steps=0)
    assert model.epochs() == by_hand(loader_of(6), 2, {})
    assert list(model.validations.values()) == [[0, 1, 2, 3]] * 2


def test_a_size_that_leaves_no_full_batch_still_ends_in_a_validation():
    model = kit.Model({2: 8})
    kit.fit(model, plain(last="drop")(), max_epochs=1)
    assert list(map(len, model.epochs()[0])) == [6, 6, 6]
    model = kit.Model({1: 11})
    kit.fit(model, plain(last="drop")(), max_epochs=2)
    assert [list(map(len, epoch)) for epoch in model.epochs()] == [[6, 6, 10], [11, 11]]
    assert list(model.validations) == [3, 5]


def test_accumulated_gradients_are_those_of_one_batch():
    small, large = kit.Model(), kit.Model()
    data = kit.DataModule(loader_of(5, last="pad"))
    kit.fit(small, data, max_epochs=1, accumulate_grad_batches=3)
    kit.fit(large, kit.DataModule(loader_of(15)), max_epochs=1)
    assert small.weight.item() == pytest.approx(large.weight.item(), rel=1e-12)
    assert small.trainer.callback_metrics["id"] == pytest.approx((N - 1) / 2)


def test_precision_reaches_the_data_and_the_draws():
    class Looks(kit.Model):
        def training_step(self, batch):
            assert batch.data.dtype == batch.draws.dtype == torch.float64
            assert batch.draws.shape == (4, 3)
            return super().training_step(batch)

    loader = ladle.Loader(np.arange(4, dtype=np.float32), 4, draws=ladle.Draws(3))
    trainer = kit.fit(Looks(), kit.DataModule(loader), max_epochs=1, precision="64-true")
    assert trainer.global_step == 1


def test_a_subclass_makes_its_loaders_in_setup(tmp_path):
    class Late(kit.DataModule):
        def setup(self, stage):
            self.train, self.validation, self.test = loader_of(), loader_of(), loader_of()

    model, data = kit.Model(), Late()
    trainer = kit.fit(model, data, max_epochs=1)
    assert list(model.validations) == [6]
    trainer.save_checkpoint(path := tmp_path / "late.ckpt")
    trainer.test(model, data, path, verbose=False)
    assert data.train.epoch == 0
    with pytest.warns(UserWarning, match="no state of a DataModule"):
        kit.fit(kit.Model(), plain()(), path, max_epochs=2)


def test_the_saved_state_of_version_1_opens():
    data = kit.DataModule(loader_of())
    data.load_state_dict(json.loads((GOLDEN / "trainer_state_v1.json").read_text()))
    assert flat(ids_of(data.train)) == flat(ids_of(loader_of()))[8:]


def test_refusals():
    train = loader_of()
    with pytest.raises(TypeError, match=r"validation is a range.*ladle\.Loader"):
        kit.DataModule(train, range(3))
    with pytest.raises(TypeError, match=r"ladle\.Ledger"):
        kit.DataModule(train, ledger=ladle.Ledger)
    with pytest.raises(ValueError, match=r"train\.copy"):
        kit.DataModule(train, train)
    with pytest.raises(ValueError, match="no test loader"):
        kit.DataModule(train).test_dataloader()
    state = kit.DataModule(train).state_dict()
    with pytest.raises(ladle.StateError, match="version 2"):
        kit.DataModule(train).load_state_dict(state | {"version": 2})
    with pytest.raises(ladle.StateError, match="without a ledger"):
        kit.DataModule(train, ledger=ladle.Ledger(N)).load_state_dict(state)


def test_example(capsys):
    runpy.run_path(str(ROOT / "examples/with_lightning.py"), run_name="__main__")
    assert "Validation accuracy" in capsys.readouterr().out
