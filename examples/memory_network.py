"""Classify digits by attending to a memory of 80 labelled samples, drawn anew for each row.

The network has no output layer: it can only learn which images are alike. In training, a row never
draws itself. Validation and test rows draw from the training set. Needs torch and scikit-learn.

The data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository.
"""

import torch
from sklearn.datasets import load_digits

import ladle

MEMORY, BATCH = 80, 256

images, labels = load_digits(return_X_y=True)
digits = images.astype("float32") / 16, labels
train, validation, test = ladle.split(digits, [0.7, 0.15, 0.15], stratify=labels)

torch.manual_seed(0)
embed = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 16))
optimizer = torch.optim.Adam(embed.parameters(), lr=0.02)


def chances(images, memory):
    """Let the remembered labels vote, each with the attention that its image gets."""
    keys, votes = memory  # of shapes (rows, 80, 64) and (rows, 80)
    attention = (embed(keys) - embed(images)[:, None]).square().sum(dim=2).neg().softmax(dim=1)
    return torch.zeros(len(images), 10).scatter_add(1, votes, attention)


def accuracy(part):
    loader = ladle.Loader(part, BATCH, draws=ladle.Draws(MEMORY, source=train), to="torch")
    right = sum((chances(x, memory).argmax(dim=1) == y).sum() for (x, y), memory in loader)
    return right / len(part)


untrained = accuracy(test)
draws = ladle.Draws(MEMORY, exclude_self=True)
loader = ladle.Loader(train, BATCH, shuffle=True, draws=draws, to="torch")
for epoch in range(1, 13):
    for (x, y), memory in loader:
        optimizer.zero_grad()
        torch.nn.functional.nll_loss((chances(x, memory) + 1e-6).log(), y).backward()
        optimizer.step()
    if epoch % 4 == 0:
        print(f"Epoch {epoch}: validation accuracy {accuracy(validation):.1%}")

trained = accuracy(test)
print(f"Test accuracy: {trained:.1%}, from {untrained:.1%} before training.")
assert trained > 0.9 > untrained
