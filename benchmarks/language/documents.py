"""The documents of these rows, and what all their contenders share."""

import numpy as np

LENGTH, BATCH, EOS, VOCABULARY = 2048, 16, 50256, 50257


def lengths(count, rng):
    """Tokens in each document. As on the web, most are short and a few are very long."""
    return rng.lognormal(6.1, 1.0, count).clip(8, 50_000).astype(np.int64)


def marked(tokens):
    """Return rows of tokens with their labels and positions, as a Pack gives them."""
    tokens = tokens.astype(np.int64, copy=False)
    flat = tokens.reshape(-1)
    begins = np.empty(len(flat), bool)
    np.equal(flat[:-1], EOS, out=begins[1:])
    begins[::LENGTH] = True
    starts = np.flatnonzero(begins)
    labels = tokens.copy()
    labels.reshape(-1)[starts] = -100
    positions = np.arange(len(flat))
    positions -= np.repeat(starts, np.diff(starts, append=len(flat)))
    return {"input_ids": tokens, "labels": labels, "position_ids": positions.reshape(tokens.shape)}


def check_pass(batches, expected):
    """Raise unless a pass holds the `expected` count of each token, but for one batch at most."""
    counts = np.zeros(VOCABULARY, np.int64)
    for batch in batches:
        tokens, labels, positions = (
            np.asarray(batch[name]) for name in ("input_ids", "labels", "position_ids")
        )
        if not tokens.shape == labels.shape == positions.shape or tokens.shape[1] != LENGTH:
            raise RuntimeError(f"A batch has the shape {tokens.shape}.")
        if positions[:, 1:][(tokens[:, :-1] == EOS) & (tokens[:, 1:] != EOS)].any():
            raise RuntimeError("Positions do not restart with each document.")
        counts += np.bincount(tokens.ravel(), minlength=VOCABULARY)
    lost = (np.asarray(expected) - counts)[:EOS]
    if lost.min() < 0 or lost.sum() > BATCH * LENGTH:
        raise RuntimeError(f"The pass lacks {lost.sum()} tokens, or has some twice.")
