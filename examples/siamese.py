"""Train a siamese network on triplets: a digit, another of its class, and one of another class.

Echo uses each loaded digit 4 times, as one would with slow storage. Each use has its own noise, and
its own partners from the echo buffer, which cost no further reads. Needs torch and scikit-learn.

The data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository.
"""

import torch
from sklearn.datasets import load_digits

import ladle

images, labels = load_digits(return_X_y=True)
train, test = ladle.split(images.astype("float32") / 16, [0.8, 0.2], stratify=labels)


def triplets(part, within=None, **options):
    classes = labels[part.ids]
    draws = {
        "positive": ladle.Draws(1, same=classes, exclude_self=True, within=within),
        "negative": ladle.Draws(1, other=classes, within=within),
    }
    return ladle.Loader(part, 64, draws=draws, to="torch", **options)


def add_noise(image, rng):
    return image + 0.1 * rng.standard_normal(image.shape, image.dtype)


torch.manual_seed(0)
embed = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
optimizer = torch.optim.Adam(embed.parameters(), lr=0.005)


def margins(anchors, draws):
    """Return how much farther each anchor is from its negative than from its positive."""
    points = embed(anchors)
    near, far = (embed(draws[name][:, 0]) - points for name in ("positive", "negative"))
    return far.norm(dim=1) - near.norm(dim=1)


def accuracy():
    loader = triplets(test, epoch_length=ladle.Passes(3))
    return torch.cat([margins(*batch) > 0 for batch in loader]).float().mean()


untrained = accuracy()
echo = ladle.Echo(4, buffer=512)
loader = triplets(train, within="echo", shuffle=True, augment=add_noise, echo=echo)
for _ in range(3):
    for anchors, draws in loader:
        optimizer.zero_grad()
        (1 - margins(anchors, draws)).relu().mean().backward()
        optimizer.step()

trained = accuracy()
print(f"Test triplets in the right order: {trained:.1%}, from {untrained:.1%} before training.")
print(f"{loader.stats.samples:,} triplets took {loader.stats.reads:,} reads.")
assert loader.stats.reads < 1.05 * 3 * len(train)
assert trained > 0.95 and untrained < 0.85
