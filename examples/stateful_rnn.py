"""Train a recurrent network whose state carries over from one batch to the next.

The task is to repeat a sequence of symbols 3 steps late. Sequences of unequal length are cut into
chunks of 8, so the first 3 answers of a chunk lie in the chunk before it. `Lanes` keeps each
sequence in one row of the batch, and `batch.resets` says where a new one begins. Needs torch.
"""

import numpy as np
import torch

import ladle

SYMBOLS, DELAY, CHUNK, LANES, HIDDEN = 4, 3, 8, 16, 32
rng = np.random.default_rng(0)


def chunks(sequences):
    symbols = [rng.integers(SYMBOLS, size=rng.integers(40, 200)) for _ in range(sequences)]
    pairs = [(own, np.pad(own, (DELAY, 0))[:-DELAY]) for own in symbols]
    windows = ladle.Windows(pairs, CHUNK, shift=CHUNK)
    return ladle.Loader(windows, LANES, order=ladle.Lanes(), to="torch")


torch.manual_seed(0)
rnn, head = torch.nn.RNN(SYMBOLS, HIDDEN, batch_first=True), torch.nn.Linear(HIDDEN, SYMBOLS)
optimizer = torch.optim.Adam([*rnn.parameters(), *head.parameters()], lr=0.01)


def predictions(loader, remember=True):
    """Yield each batch of an epoch, with the network's logits for it."""
    state = torch.zeros(1, LANES, HIDDEN)
    for batch in loader.batches():
        state = state.detach() * ~batch.resets[:, None] * remember
        outputs, state = rnn(torch.eye(SYMBOLS)[batch.data[0]], state)
        yield batch, head(outputs)


def accuracy(loader, remember):
    right = [
        (logits.argmax(dim=2) == batch.data[1])[batch.mask]
        for batch, logits in predictions(loader, remember)
    ]
    return torch.cat(right).float().mean()


train, test = chunks(150), chunks(30)
for _ in range(2):
    for batch, logits in predictions(train):
        losses = torch.nn.functional.cross_entropy(logits.mT, batch.data[1], reduction="none")
        optimizer.zero_grad()
        # A lane that has run out of sequences holds padding, whose weight is 0.
        (losses.mean(dim=1) * batch.loss_weights).sum().backward()
        optimizer.step()

carried, forgotten = accuracy(test, remember=True), accuracy(test, remember=False)
print(f"Test accuracy: {carried:.1%} with the state carried over, {forgotten:.1%} without.")
assert carried > 0.98 and forgotten < 0.8
