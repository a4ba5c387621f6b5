"""What reaches a model under the real Trainer and the real Accelerator."""

import json
import runpy
import shutil

import numpy as np
import pytest
from support import GOLDEN, ROOT, TESTS, Counting, flat, ids_of, on_two_ranks

import ladle

N = 22


@pytest.fixture(autouse=True)
def _kit():
    """Import late, so that only the processes that run these tests pay for it."""
    global accelerate, kit
    import accelerate
    from support import transformers_kit as kit

    threads = kit.torch.get_num_threads()
    kit.torch.set_num_threads(1)
    yield
    kit.torch.set_num_threads(threads)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def loader_of(size=6, samples=N, **options):
    options = options if "order" in options else {"shuffle": True} | options
    return ladle.Loader(kit.columns(samples), size, **options)


def each_once(seen, epochs):
    return np.sort(np.reshape(flat(seen), (epochs, N))).tolist() == [list(range(N))] * epochs


def test_each_sample_once_an_epoch_through_new_sizes(tmp_path):
    model, extra = kit.Line(), {"eval_dataset": loader_of(4, 7)}
    options = {"num_train_epochs": 3, "eval_strategy": "epoch"}
    trainer = kit.trainer(tmp_path, model, loader_of(), {1: 2, 10: 11}, extra, **options)
    trainer.train()
    assert each_once(model.seen, 3)
    assert list(map(len, model.seen)) == [6, *[2] * 8, 2, 11, 9, 11, 11]
    history = trainer.state.log_history
    assert [(log["step"], log["epoch"]) for log in history if "eval_loss" in log] == [
        *((9, 1), (12, 2), (14, 3))
    ]
    # The rate falls at every step, and reaches 0 with the last.
    rates = list(trainer.steers.rates.values())
    assert (np.diff(rates) < 0).all() and rates[-1] == pytest.approx(0, abs=1e-12)
    assert trainer.state.max_steps == 14


def test_the_same_steps_as_the_parent_on_a_dataset(tmp_path):
    columns, results = kit.columns(N), []
    rows = [{"input_ids": columns["input_ids"][i], "label": i / 4} for i in range(N)]
    for data in (rows, loader_of(4, shuffle=False)):
        options = {"train_sampling_strategy": "sequential", "dataloader_pin_memory": False}
        options |= {"per_device_train_batch_size": 4, "num_train_epochs": 1.4, "warmup_steps": 2}
        trainer = kit.trainer(tmp_path, model := kit.Line(), data, **options)
        trainer.train()
        results.append(
            (model.seen, trainer.steers.rates, trainer.steers.epochs, model.weight.item())
        )
    assert results[0] == results[1]


def feedback():
    ledger = ladle.Ledger(N)
    loader = loader_of(order=ladle.Hardest(ledger), draws=ladle.Draws(2))
    return loader, {"ledger": ledger, "row_losses": kit.row_losses}


def stream():
    samples = ladle.Stream(lambda: Counting(N, lambda i: {"input_ids": [i], "label": i / 4}))
    return ladle.Loader(samples, 6, collate=ladle.Pad()), {}


CASES = {
    "plain": (lambda: (loader_of(), {}), {}),
    "accumulating": (lambda: (loader_of(3), {}), {"gradient_accumulation_steps": 3}),
    "saving at epochs": (lambda: (loader_of(), {}), {"save_strategy": "epoch"}),
    "feedback": (feedback, {}),
    "stream": (stream, {"max_steps": 8}),
}


@pytest.mark.parametrize("case", CASES)
def test_resume_from_every_checkpoint(case, tmp_path):
    make, options = CASES[case]
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1} | options

    def run(folder, checkpoint=None):
        loader, extra = make()
        model = kit.Line(dropout=0.3)
        trainer = kit.trainer(tmp_path / folder, model, loader, {1: 4, 6: 9}, extra, **options)
        trainer.train(checkpoint)
        ledgers[folder] = extra.get("ledger")
        return trainer

    ledgers = {}
    whole = run("whole")
    assert case == "feedback" or each_once(whole.model.seen, 2)
    checkpoints = list(tmp_path.glob("whole/checkpoint-*"))
    assert len(checkpoints) >= 2
    options["save_strategy"] = "no"
    for path in checkpoints:
        step, again = int(path.name.partition("-")[2]), run("again", str(path))
        done = whole.steers.batches[step]
        assert again.model.seen == whole.model.seen[done:]
        assert again.model.draws == whole.model.draws[done:]
        assert again.model.weight.item() == whole.model.weight.item()
        assert again.state.global_step == whole.state.global_step
        if case == "feedback":
            np.testing.assert_array_equal(
                ledgers["again"].smoothed_loss, ledgers["whole"].smoothed_loss
            )
            assert ledgers["again"].times_seen.sum() == 2 * N


@pytest.mark.parametrize("extra", [False, True], ids=["own loss", "row losses"])
def test_padding_and_accumulation_give_the_gradient_of_one_batch(extra, tmp_path):
    small, large = kit.Line(), kit.Line()
    extra = {"row_losses": kit.row_losses} if extra else {}
    loader = loader_of(5, last="pad")
    kit.trainer(tmp_path, small, loader, None, extra, gradient_accumulation_steps=3).train()
    kit.trainer(tmp_path, large, loader_of(15)).train()
    assert each_once(small.seen, 1)
    assert small.weight.item() == pytest.approx(large.weight.item(), rel=1e-12)


def test_a_language_model_counts_no_token_of_a_padding_row(tmp_path):
    small, large = kit.language_model(), kit.language_model()
    loader = kit.texts(N, 5, last="pad")
    kit.trainer(tmp_path, small, loader, gradient_accumulation_steps=3).train()
    kit.trainer(tmp_path, large, kit.texts(N, 15)).train()
    assert kit.weights(small) == pytest.approx(kit.weights(large), abs=1e-6)
    assert kit.weights(small) != pytest.approx(kit.weights(kit.language_model()), abs=1e-3)


def test_importance_weights_count(tmp_path):
    def hardest():
        ledger = ladle.Ledger(N)
        ledger.record(np.arange(N), np.arange(N))
        return loader_of(N, order=ladle.Hardest(ledger))

    with pytest.raises(ValueError, match="unequal weights"):
        kit.trainer(tmp_path, kit.Line(), hardest()).train()
    model, batch = kit.Line(), next(hardest().batches())
    kit.trainer(tmp_path, model, hardest(), None, {"row_losses": kit.row_losses}).train()
    gradient = (2 * 0.75 * batch.ids * batch.loss_weights).sum()
    assert model.weight.item() == pytest.approx(-0.1 * gradient)


def test_evaluation_has_each_real_row_once_and_in_order(tmp_path):
    extra = {"compute_metrics": lambda seen: {"rows": len(seen.predictions)}}
    trainer = kit.trainer(tmp_path, kit.Line(), loader_of(), None, extra)
    loader = loader_of(4, 10, last="pad")
    next(loader.batches())
    predictions, labels, metrics = trainer.predict(loader)
    assert predictions.tolist() == (4 * labels).tolist() == list(range(10))
    assert metrics["test_loss"] == pytest.approx(np.mean((0.75 * np.arange(10)) ** 2))
    both = trainer.evaluate({"a": loader, "b": trainer.train_dataset})
    assert (both["eval_a_rows"], both["eval_b_rows"]) == (10, N)
    assert trainer.train_dataset.epoch == 0

    def count(seen, compute_result):
        calls.append((len(seen.predictions), compute_result))
        return {}

    calls, extra = [], {"compute_metrics": count}
    kit.trainer(tmp_path, kit.Line(), None, None, extra, batch_eval_metrics=True).evaluate(loader)
    assert calls == [(4, False), (4, False), (2, True)]


def test_a_callback_may_end_an_epoch(tmp_path):
    class Ends(kit.transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 2

    trainer = kit.trainer(tmp_path, model := kit.Line(), loader_of(), num_train_epochs=2)
    trainer.add_callback(Ends)
    trainer.train()
    assert each_once(model.seen[2:], 1) and trainer.state.max_steps == 6


def test_checkpoints_that_are_old_foreign_or_damaged(tmp_path):
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
    kit.trainer(tmp_path, kit.Line(), loader_of(4), max_steps=2, **options).train()
    path = tmp_path / "checkpoint-2/ladle_state.json"

    def resumed(**options):
        loader = ladle.Loader(np.arange(N), 4, shuffle=True, batch_transform=as_inputs)
        kit.trainer(tmp_path, model := kit.Line(), loader, **options).train(True)
        return flat(model.seen)

    def as_inputs(ids, rng):
        return {"input_ids": ids[:, None], "labels": ids}

    every = flat(ids_of(loader_of()))
    shutil.copy(GOLDEN / "trainer_state_v1.json", path)
    assert resumed() == every[8:]
    path.write_text("{")
    with pytest.raises(ladle.StateError, match="is damaged"):
        resumed()
    path.unlink()
    with pytest.raises(ladle.StateError, match="ignore_data_skip"):
        resumed()
    assert resumed(ignore_data_skip=True) == every


def test_refusals(tmp_path):
    def make(loader, extra=None, **options):
        return kit.trainer(tmp_path, kit.Line(), loader, None, extra, **options)

    with pytest.raises(TypeError, match="dicts of the model's arguments"):
        make(ladle.Loader(np.arange(4), 2)).train()
    with pytest.raises(ValueError, match="one loss for each row"):
        make(loader_of(), {"row_losses": lambda outputs, inputs: outputs["loss"]}).train()
    with pytest.raises(ValueError, match="Pass row_losses"):
        make(loader_of(), {"ledger": ladle.Ledger(N)})
    with pytest.raises(ValueError, match="auto_find_batch_size"):
        make(loader_of(), auto_find_batch_size=True)
    with pytest.warns(UserWarning, match="collate="):
        make(loader_of(), {"data_collator": dict})
    with pytest.raises(TypeError, match=r"ladle\.Loader"):
        ladle.transformers.prepare(accelerate.Accelerator(cpu=True), range(3))


def test_accelerate_steers_and_resumes_from_every_batch(tmp_path):
    def run(checkpoint=None):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model, loader, ledger = kit.Line(), loader_of(), ladle.Ledger(N)

        def after(batch):
            if batch.step == 1:
                loader.batch_size = 4
            if checkpoint is None:
                stepped.append(len(model.seen) if accelerator.sync_gradients else stepped[-1])
                accelerator.save_state(tmp_path / str(len(stepped) - 1))

        kit.accelerated(accelerator, model, loader, 2, after, ledger, checkpoint)
        return model, ledger

    stepped = [0]
    whole, _ = run()
    assert each_once(whole.seen, 2)
    assert list(map(len, whole.seen)) == [6, 6, 4, 4, 2, 4, 4, 4, 4, 4, 2]
    assert sorted(set(stepped)) == [0, 2, 4, 5, 7, 9, 11]
    for batches, done in enumerate(stepped[1:], 1):
        model, ledger = run(tmp_path / str(batches))
        assert model.seen == whole.seen[done:]
        assert model.weight.item() == whole.weight.item()
        assert batches != done or (ledger.times_seen == 2).all()


@pytest.mark.parametrize("accumulated", [1, 3])
def test_under_accelerate_a_look_costs_nothing_and_one_step_counts(accumulated):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=accumulated)
    loader, wanted = loader_of(on_break="continue"), ids_of(loader_of())
    batches, start = ladle.transformers.prepare(accelerator, loader), loader.state_dict()
    next(iter(loader))
    assert next(iter(batches)).ids.tolist() == wanted[0]
    assert loader.state_dict() == start
    held = iter(batches)
    next(held)
    for batch in batches:
        with accelerator.accumulate():
            assert batch.ids.tolist() == wanted[0]
        del held
        break
    assert [batch.ids.tolist() for batch in batches] == wanted[1:]


def test_under_the_trainer_a_look_costs_nothing(tmp_path):
    class Looks(kit.transformers.TrainerCallback):
        def on_step_end(self, *given, **named):
            assert next(iter(trainer.get_train_dataloader())).keys() == {"input_ids", "labels"}

    model, loader = kit.Line(), loader_of()
    trainer = kit.trainer(tmp_path, model, loader)
    trainer.add_callback(Looks())
    first = next(iter(trainer.get_train_dataloader()))["input_ids"][:, 0].tolist()
    next(iter(loader))
    trainer.train()
    assert model.seen == ids_of(loader_of()) and first == model.seen[0]


def test_accelerate_gives_the_gradient_of_one_batch():
    small, large = kit.Line(), kit.Line()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    kit.accelerated(accelerator, small, loader_of(6, last="pad"), 2)
    kit.accelerated(accelerate.Accelerator(cpu=True), large, loader_of(18), 2)
    assert small.weight.item() == pytest.approx(large.weight.item(), rel=1e-12)


def test_two_ranks_under_each_trainer(tmp_path):
    code = f"""
        import gc, json, sys
        gc.disable()
        sys.path.insert(0, {str(TESTS)!r})
        import accelerate, numpy as np, torch
        import ladle
        from support import lightning_kit, transformers_kit as kit

        gc.freeze()
        found = {{}}
        accelerator = accelerate.Accelerator(cpu=True)
        # With 9 samples, the last step leaves a rank with only a padding row.
        for n in (64, 9):
            def loader(source=kit.columns(n)):
                return ladle.Loader(source, 4, shuffle=True)

            kit.accelerated(accelerator, model := kit.Line(), loader(), 1)
            found[f"accelerate {{n}}"] = model.seen, model.weight.item()

            kit.trainer("out", model := kit.Line(), loader(), lr_scheduler_type="constant").train()
            found[f"trainer {{n}}"] = model.seen, model.weight.item()

            data = lightning_kit.DataModule(loader(np.arange(n)), test=loader(np.arange(n)))
            model = lightning_kit.Model()
            fitted = lightning_kit.fit(model, data, max_epochs=1, devices=2, strategy="ddp")
            found[f"lightning {{n}}"] = model.epochs()[0], model.weight.item()

        found["tested"] = fitted.test(model, data, verbose=False)[0]["mean"]
        predictions, _, metrics = kit.trainer("out", kit.Line(), None).predict(loader())
        found["predicted"] = predictions.tolist(), metrics["test_loss"]
        kit.trainer("out", model := kit.language_model(), kit.texts(9, 4)).train()
        found["language"] = kit.weights(model)

        ledger = ladle.Ledger(9)
        extra = {{"ledger": ledger, "row_losses": kit.row_losses}}
        kit.trainer("out", kit.Line(), loader(), None, extra, save_strategy="epoch").train()
        with open(f"{{accelerator.process_index}}.json", "w") as file:
            json.dump(found, file)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    """
    on_two_ranks(tmp_path, code)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for name, target in (("accelerate", -0.75), ("trainer", -0.75), ("lightning", 1)):
        first, second = (rank[f"{name} 64"][0] for rank in ranks)
        assert len(first) == len(second) == 8 and len(set(flat(first + second))) == 64
        for samples in (64, 9):
            weight = 0
            for ids in ids_of(loader_of(8, samples)):
                weight -= 0.2 * (weight - target * np.mean(ids))
            assert [rank[f"{name} {samples}"][1] for rank in ranks] == pytest.approx([weight] * 2)
    kit.trainer(tmp_path, alone := kit.language_model(), kit.texts(9, 8)).train()
    for rank in ranks:
        assert rank["tested"] == pytest.approx(4)
        assert rank["predicted"][0] == list(range(9))
        assert rank["predicted"][1] == pytest.approx(np.mean((0.75 * np.arange(9)) ** 2))
        assert rank["language"] == pytest.approx(kit.weights(alone), abs=1e-6)
    saved = ladle.Ledger.load(tmp_path / "out/checkpoint-2/ladle_ledger.npz")
    assert saved.times_seen.tolist() == [1] * 9


@pytest.mark.parametrize("name", ["with_transformers", "with_accelerate"])
def test_example(name, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
    assert "Resumed" in capsys.readouterr().out
