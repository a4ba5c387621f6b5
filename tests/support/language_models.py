"""Tiny real models of Transformers, and their losses worked out one sample at a time in float64."""

import numpy as np

import ladle
from support import transformers_kit as kit
from support.transformers_kit import torch, transformers

N = 9
CAUSAL = ("llama", "gpt2")


def model_of(name, attention="sdpa"):
    torch.manual_seed(0)
    shared = {"vocab_size": 32, "attn_implementation": attention, "initializer_range": 0.3}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "intermediate_size": 8}
    if name == "llama":
        kind, config = "LlamaForCausalLM", sizes | {"intermediate_size": 8}
    elif name == "gpt2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        kind, config = "GPT2LMHeadModel", sizes | dropouts | {"bos_token_id": 0, "eos_token_id": 0}
    elif name == "t5":
        kind, config = "T5ForConditionalGeneration", sizes | {"d_kv": 4, "d_ff": 8}
        config |= {"dropout_rate": 0, "decoder_start_token_id": 0, "num_decoder_layers": 1}
        shared["attn_implementation"] = "eager"
    elif name == "masked":
        kind, config = "BertForMaskedLM", sizes | bert
    else:
        kind, config = "BertForSequenceClassification", sizes | bert | {"num_labels": 3}
    kind = getattr(transformers, kind)
    return kind(kind.config_class(**shared, **config)).double()


def samples_of(name):
    """Unequal lengths, some labels left out, and one sample that has no label at all."""
    rng, samples = np.random.default_rng(0), []
    for index in range(N):
        tokens = rng.integers(1, 32, 2 + index * 5 % 7)
        labels = rng.integers(1, 32, 1 + index % 4) if name == "t5" else tokens
        labels = np.where((rng.random(len(labels)) < 0.2) | (index == 4), -100, labels)
        samples.append(
            {"input_ids": tokens, "labels": index % 3 if name == "classifier" else labels}
        )
    return samples


def loader_of(name, size, **options):
    pad = ladle.Pad({"labels": -100}, mask=True)
    return ladle.Loader(samples_of(name), size, collate=pad, **options)


def losses_alone(name, model, sample):
    """Return the loss of each label of a sample that counts, with no padding and no neighbour."""
    inputs = {key: torch.tensor(np.array([value])) for key, value in sample.items()}
    logits, labels = (
        model(**inputs).logits[0].reshape(-1, 3 if name == "classifier" else 32),
        inputs["labels"].ravel(),
    )
    if name in CAUSAL:
        logits, labels = logits[:-1], labels[1:]
    kept = labels != -100
    return -logits[kept].log_softmax(1).gather(1, labels[kept, None]).ravel()


def mean_loss(name, samples):
    model = model_of(name)
    return torch.cat([losses_alone(name, model, one) for one in samples]).mean().item()


def trained_by_hand(name, steps, objective=lambda rows: torch.cat(rows).mean()):
    """Take a step on each list of samples. Return the weights, and each sample's mean loss."""
    model, seen = model_of(name), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for samples in steps:
        rows = [losses_alone(name, model, one) for one in samples]
        seen += [row.mean().nan_to_num().item() for row in rows]
        objective(rows).backward()
        optimizer.step(), optimizer.zero_grad()
    return kit.weights(model), seen


def token_losses(name, reduce="mean"):
    """Return a `row_losses` that repeats the model's own loss."""

    def row_losses(outputs, inputs):
        logits, labels = outputs.logits, inputs["labels"]
        if name in CAUSAL:
            logits, labels = logits[:, :-1], labels[:, 1:]
        sums = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none").sum(1)
        return sums if reduce == "sum" else sums / (labels != -100).sum(1).clamp(min=1)

    return row_losses


def trainer_of(folder, model, loader, extra=None, **arguments):
    return kit.trainer(
        folder, model, loader, None, extra, lr_scheduler_type="constant", **arguments
    )


def packed(rows, length=16):
    """Return `Pack`'s samples, for rows that are each a list of documents' tokens."""
    samples, ids = [], iter(range(10**6))
    for documents in rows:
        gap = length - sum(map(len, documents))
        parts = [
            (own, [-100, *own[1:]], range(len(own)), [next(ids)] * len(own)) for own in documents
        ]
        parts.append(([0] * gap, [-100] * gap, [0] * gap, [-1] * gap))
        names = "input_ids", "labels", "position_ids", "document_ids"
        columns = zip(names, zip(*parts, strict=True), strict=True)
        samples.append({name: np.concatenate(own).astype(np.int64) for name, own in columns})
    return samples
