"""Tell discs from crosses, from random resized crops of JPEGs that a table lists.

The program draws its own data. Needs torch and the extra `images`.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import ladle

SIZE = 24
CLASSES = ["disc", "cross"]


def draw(folder, rng):
    """Write images of several sizes, and return a table of their paths and shapes."""
    table = {"path": [], "shape": []}
    for number in range(300):
        shape, (width, height) = CLASSES[number % 2], rng.integers(80, 120, 2)
        image = Image.new("RGB", (width, height), tuple(rng.integers(0, 80, 3)))
        pen, colour = ImageDraw.Draw(image), tuple(rng.integers(150, 256, 3))
        x, y, radius = width / 2, height / 2, rng.uniform(18, 30)
        if shape == "disc":
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        else:
            pen.line((x - radius, y, x + radius, y), colour, 8)
            pen.line((x, y - radius, x, y + radius), colour, 8)
        image.save(path := folder / f"{number}.jpg")
        table["path"].append(path)
        table["shape"].append(shape)
    return table


torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Conv2d(3, 16, 5, stride=2),
    torch.nn.ReLU(),
    torch.nn.AdaptiveMaxPool2d(1),
    torch.nn.Flatten(),
    torch.nn.Linear(16, len(CLASSES)),
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
options = {"batch_transform": ladle.Normalize(0.3, 0.3, channels_first=True), "to": "torch"}

with tempfile.TemporaryDirectory() as folder:
    table = draw(Path(folder), np.random.default_rng(0))
    paths, shapes = table["path"], table["shape"]
    train = ladle.Images(paths[:240], shapes[:240], classes=CLASSES)
    test = ladle.Images(paths[240:], shapes[240:], classes=CLASSES, resize=SIZE, crop=SIZE)

    crop = ladle.RandomCrop(SIZE, area=(0.5, 1), flip=True)
    with ladle.Loader(train, 24, shuffle=True, augment=crop, **options) as loader:
        for _ in range(6):
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()

    with ladle.Loader(test, 30, **options) as loader:
        right = sum(int((model(x).argmax(dim=1) == y).sum()) for x, y in loader)

print(f"Test accuracy on {len(test)} images: {right / len(test):.0%}")
assert right >= 0.9 * len(test)
