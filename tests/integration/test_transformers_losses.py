"""What a Trainer minimises, records and reports, against each sample alone in float64."""

import numpy as np
import pytest
from support import loopback
from support.forked_ranks import run_case

import ladle

TOKEN_MODELS = ["llama", "gpt2", "masked", "t5"]


@pytest.fixture(autouse=True)
def _kit():
    """Import late, so that only the processes that run these tests pay for it."""
    global kit, lm, torch
    import accelerate
    import torch
    from support import language_models as lm
    from support import transformers_kit as kit

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def close(got, expected):
    # Transformers takes a causal model's loss in float32.
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=2e-6)


def trained(folder, name, extra=None, size=2, model=None, **options):
    """Train in steps of six samples."""
    model, loader = model or lm.model_of(name), lm.loader_of(name, size, last="pad")
    options["gradient_accumulation_steps"] = 6 // size
    lm.trainer_of(folder, model, loader, extra, **options).train()
    return kit.weights(model)


def steps_of(name):
    return lm.samples_of(name)[:6], lm.samples_of(name)[6:]


@pytest.mark.parametrize("name", TOKEN_MODELS)
def test_a_ledger_leaves_the_token_mean_as_it_is(name, tmp_path):
    expected, losses = lm.trained_by_hand(name, steps_of(name))
    close(plain := trained(tmp_path, name), expected)
    close(trained(tmp_path, name, size=1), expected)
    for row_losses in (None, lm.token_losses(name)):
        extra = {"ledger": ladle.Ledger(lm.N), "row_losses": row_losses}
        assert trained(tmp_path, name, extra) == plain
        close(extra["ledger"].last_loss, losses)
        assert (extra["ledger"].times_seen == 1).all()


def test_nor_do_sums_label_smoothing_or_narrow_floats_change_it(tmp_path):
    def extra(reduce):
        return {"ledger": ladle.Ledger(lm.N), "row_losses": lm.token_losses("llama", reduce)}

    smooth = {"label_smoothing_factor": 0.1}
    assert trained(tmp_path, "llama", extra("sum"), **smooth) == trained(
        tmp_path, "llama", **smooth
    )
    one, other = (lm.model_of("llama").bfloat16() for _ in range(2))
    assert trained(tmp_path, "llama", extra("mean"), model=one) == trained(
        tmp_path, "llama", model=other
    )


@pytest.mark.parametrize(("factor", "records"), [(1, False), (1.001, True)])
def test_other_row_losses_stay_the_objective(factor, records, tmp_path):
    def row_losses(outputs, inputs):
        return factor * lm.token_losses("llama")(outputs, inputs)

    def objective(rows):
        return factor * sum(row.sum() / max(1, len(row)) for row in rows) / len(rows)

    extra = {"row_losses": row_losses, "ledger": ladle.Ledger(lm.N) if records else None}
    expected, losses = lm.trained_by_hand("llama", steps_of("llama"), objective)
    close(trained(tmp_path, "llama", extra), expected)
    trainer = lm.trainer_of(tmp_path, lm.model_of("llama"), lm.loader_of("llama", 2), extra)
    first = ladle.Loader(steps_of("llama")[0], 4, collate=ladle.Pad({"labels": -100}, mask=True))
    close(trainer.evaluate(first)["eval_loss"], factor * np.mean(losses[:6]))


def test_labels_of_another_name_keep_the_mean_over_rows_beside_a_ledger(tmp_path):
    def row_losses(outputs, inputs):
        return lm.token_losses("llama")(outputs, {"labels": inputs["targets"]})

    samples = lm.samples_of("llama")[:4]
    renamed = [{"input_ids": one["input_ids"], "targets": one["labels"]} for one in samples]
    loader = ladle.Loader(renamed, 4, collate=ladle.Pad({"targets": -100}, mask=True))
    model, extra = lm.model_of("llama"), {"row_losses": row_losses, "ledger": ladle.Ledger(4)}
    lm.trainer_of(tmp_path, model, loader, extra, label_names=["targets"]).train()
    expected, _ = lm.trained_by_hand(
        "llama", [samples], lambda rows: sum(map(torch.mean, rows)) / 4
    )
    close(kit.weights(model), expected)


def test_a_classifier_records_its_losses_and_predictions(tmp_path):
    ledger, samples = ladle.Ledger(lm.N), lm.samples_of("classifier")
    expected, losses = lm.trained_by_hand("classifier", steps_of("classifier"))
    close(trained(tmp_path, "classifier", {"ledger": ledger}, size=6), expected)
    close(ledger.last_loss, losses)
    assert (
        ledger.correct.tolist()
        == (ledger.predictions == [one["labels"] for one in samples]).tolist()
    )


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_the_recorded_losses_of_float_labels_have_the_models_mean(problem, tmp_path):
    model, ledger = lm.model_of("classifier"), ladle.Ledger(4)
    model.config.problem_type = problem
    columns = {"input_ids": np.arange(1, 9).reshape(4, 2), "labels": np.eye(4, 3)}
    output = lm.trainer_of(tmp_path, model, ladle.Loader(columns, 4), {"ledger": ledger}).train()
    close(ledger.last_loss.mean(), output.training_loss)
    assert len(set(ledger.last_loss)) == 4


@pytest.mark.parametrize("name", ["llama", "t5", "classifier"])
def test_tokens_count_by_the_importance_of_their_rows(name, tmp_path):
    def hardest():
        ledger = ladle.Ledger(lm.N)
        ledger.record(np.arange(lm.N), np.arange(lm.N))
        return lm.loader_of(name, 5, order=ladle.Hardest(ledger)), {"ledger": ledger}

    def objective(rows):
        weighted = (weight * row.sum() for weight, row in zip(importance, rows, strict=True))
        return sum(weighted) / sum(map(len, rows))

    batches, samples = list(hardest()[0].batches()), lm.samples_of(name)
    importance = np.concatenate([batch.loss_weights * len(batch) for batch in batches])
    step = [samples[index] for batch in batches for index in batch.ids]
    assert np.ptp(importance) > 0.1
    lm.trainer_of(
        tmp_path, model := lm.model_of(name), *hardest(), gradient_accumulation_steps=2
    ).train()
    close(kit.weights(model), lm.trained_by_hand(name, [step], objective)[0])
    if name != "t5":  # It cannot take label smoothing without `decoder_input_ids`.
        with pytest.raises(ValueError, match="unequal weights"):
            lm.trainer_of(tmp_path, model, *hardest(), label_smoothing_factor=0.1).train()


def test_a_ledger_that_cannot_be_filled_is_refused(tmp_path):
    class Own(ladle.transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    made = lm.trainer_of(tmp_path, lm.model_of("llama"), lm.loader_of("llama", 2))
    own = Own(made.model, made.args, train_dataset=made.train_dataset, ledger=ladle.Ledger(lm.N))
    with pytest.raises(ValueError, match="does not call its parent's"):
        own.train()


@pytest.mark.parametrize("name", [*TOKEN_MODELS, "classifier"])
def test_the_evaluation_loss_is_the_mean_of_the_whole_set(name, tmp_path):
    expected, extra = lm.mean_loss(name, lm.samples_of(name)), {"ledger": ladle.Ledger(lm.N)}
    if name == "gpt2":
        extra["row_losses"] = lm.token_losses(name)
    trainer = lm.trainer_of(tmp_path, lm.model_of(name), lm.loader_of(name, 2), extra)
    for size in (1, 4):
        close(trainer.evaluate(lm.loader_of(name, size, last="pad"))["eval_loss"], expected)
    close(trainer.predict(lm.loader_of(name, 7)).metrics["test_loss"], expected)


DOCUMENTS = [list(range(n, 2 * n + 1)) for n in (3, 6, 1, 0, 9, 5, 2, 4)]
ROWS = [DOCUMENTS[:3], DOCUMENTS[3:5], DOCUMENTS[5:]]
ALONE = [{"input_ids": own, "labels": own} for own in DOCUMENTS]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_document_of_a_packed_row_has_the_loss_that_it_has_alone(name, attention, tmp_path):
    # A mask of ones and a cache would each let a document see the one before it.
    pad = ladle.Pad({"labels": -100}, mask=True) if attention == "eager" else None
    loader = ladle.Loader(lm.packed(ROWS), 2, last="pad", collate=pad)
    options = {"use_cache": True, "remove_unused_columns": name == "llama"}
    model = lm.model_of(name, attention)
    trainer = lm.trainer_of(tmp_path, model, loader, gradient_accumulation_steps=2, **options)
    close(trainer.evaluate(loader)["eval_loss"], lm.mean_loss(name, ALONE))
    trainer.train()
    close(kit.weights(model), lm.trained_by_hand(name, [ALONE])[0])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_pack_gives_each_document_its_own_loss_in_a_trainer_and_in_a_loop(name, tmp_path):
    pack = ladle.Pack([one["input_ids"] for one in ALONE], 16, method="fit")
    assert len(pack) < len(ALONE)
    model, data = lm.model_of(name), ladle.Loader(pack, len(pack), to="torch").peek()
    close(
        model(**data, **ladle.varlen(data), use_cache=False).loss.item(), lm.mean_loss(name, ALONE)
    )
    lm.trainer_of(tmp_path, model, ladle.Loader(pack, len(pack))).train()
    close(kit.weights(model), lm.trained_by_hand(name, [ALONE])[0])


def test_a_transformers_tokenizer_gives_its_own_tokens_whatever_it_was_last_called_with(tmp_path):
    import transformers
    from support.commands import facts
    from support.tokens import whole_documents

    vocabulary = {
        word: number for number, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b"])
    }
    tokenizer, texts = transformers.BertTokenizer(vocabulary), ["a b a b", "B c"]
    expected = dict(enumerate(tokenizer(texts)["input_ids"]))
    tokenizer.save_pretrained(tmp_path / "saved")
    (tmp_path / "a.csv").write_text("\n".join(["n,text", *(f"0,{text}" for text in texts)]))
    facts(f"tokenize {tmp_path}/a.csv --tokenizer {tmp_path}/saved --token-dir {tmp_path}/t")
    tokenizer(texts, truncation=True, max_length=3, padding=True)
    options = {"eos": tokenizer.sep_token_id, "token_dir": tmp_path / "t"}
    for number, tokenize in enumerate([tokenizer, lambda texts: tokenizer(texts)["input_ids"]], 1):
        pack = ladle.Pack(ladle.open(tmp_path / "a.csv"), 4, tokenize=tokenize, **options)
        assert whole_documents(pack) == expected
        assert len(list((tmp_path / "t").iterdir())) == number


def test_a_wrapper_that_passes_keywords_on_gets_the_positions(tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = lm.model_of("llama")

        def forward(self, input_ids, labels, **more):
            return {"loss": self.inner(input_ids, labels=labels, **more).loss}

    loss = lm.trainer_of(tmp_path, Wrapper(), None).evaluate(ladle.Loader(lm.packed(ROWS), 2))
    close(loss["eval_loss"], lm.mean_loss("llama", ALONE))


def test_flash_attention_is_given_the_boundaries_of_all_rows(tmp_path):
    from transformers.modeling_flash_attention_utils import prepare_fa_kwargs_from_position_ids

    trainer = lm.trainer_of(tmp_path, lm.model_of("llama"), None)
    # Only the name, since its kernels need a GPU.
    trainer.model.config._attn_implementation = "flash_attention_2"
    (inputs,) = trainer.get_eval_dataloader(ladle.Loader(lm.packed(ROWS), 3))
    (edges, _), (longest, _) = prepare_fa_kwargs_from_position_ids(inputs["position_ids"])
    for side in "qk":
        torch.testing.assert_close(inputs[f"cu_seq_lens_{side}"], edges)
        assert inputs[f"max_length_{side}"] == longest == 10


def test_what_cannot_keep_documents_apart_is_refused(tmp_path):
    config = kit.transformers.BloomConfig(vocab_size=32, hidden_size=8, n_layer=1, n_head=1)
    for model in (kit.transformers.BloomForCausalLM(config), lm.model_of("masked")):
        with pytest.raises(ValueError, match="cannot keep the documents"):
            lm.trainer_of(tmp_path, model, ladle.Loader(lm.packed(ROWS), 2)).train()
    holes = [row | {"attention_mask": np.arange(16) != 1} for row in lm.packed(ROWS)]
    with pytest.raises(ValueError, match="hides tokens within a document"):
        lm.trainer_of(tmp_path, lm.model_of("llama"), ladle.Loader(holes, 2)).train()


def test_on_two_ranks(tmp_path):
    run_case(tmp_path, "on_token_means", GLOO_SOCKET_IFNAME=loopback(), OMP_NUM_THREADS="1")
