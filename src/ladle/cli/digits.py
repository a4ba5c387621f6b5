"""The demo's data and model: synthetic handwritten digits, and a two-layer network."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle.batch import Batch

SIDE = 16
_HIDDEN, _RATE, _DOTS = 40, 0.2, 40
# The path of the pen for each digit, as "xy" on a grid that is 5 wide and 9 high.
_STROKES = (
    "20 01 04 07 28 47 44 41 20",
    "12 20 28",
    "02 10 30 42 34 08 48",
    "01 20 41 43 14 45 47 28 07",
    "38 30 05 45",
    "40 10 04 23 45 47 28 07",
    "30 12 05 07 28 47 45 24 05",
    "00 40 24 18",
    "20 01 03 45 47 28 07 05 43 41 20",
    "43 24 03 01 20 41 43 36 18",
)

Model = dict[str, NDArray[Any]]


def drawn(count: int, rng: np.random.Generator) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return images and their labels."""
    labels, images = rng.integers(10, size=count), np.empty((count, SIDE, SIDE), np.uint8)
    pixels = np.arange(SIDE) - (SIDE - 1) / 2
    for digit, stroke in enumerate(_STROKES):
        own = np.flatnonzero(labels == digit)
        corners = np.array([divmod(int(xy), 10) for xy in stroke.split()]) - (2, 4)
        lengths = np.append(0, np.hypot(*np.diff(corners, axis=0).T).cumsum())
        along = np.linspace(0, lengths[-1], _DOTS)
        blend = np.stack([np.interp(along, lengths, one) for one in np.eye(len(corners))], axis=1)
        shaken = corners + rng.normal(0, 0.3, (len(own), *corners.shape))
        slant = 1.35 * np.eye(2) + rng.normal(0, 0.14, (len(own), 2, 2))
        dots = blend @ shaken @ slant + rng.normal(0, 0.6, (len(own), 1, 2))
        across, down = np.exp(-1.5 * (dots[..., None] - pixels) ** 2).transpose(2, 0, 1, 3)
        images[own] = 255 * np.tanh(down.transpose(0, 2, 1) @ across * lengths[-1] / 20)
    return images, labels


def add_noise(data: Any, rng: np.random.Generator) -> Any:
    images, labels = data
    return images + 80 * (rng.random(images.shape) - 0.5), labels


def new_model() -> Model:
    rng = np.random.default_rng(0)
    shapes = {"hidden": (SIDE * SIDE, _HIDDEN), "output": (_HIDDEN, 10)}
    return {name: rng.normal(0, 0.1, shape) for name, shape in shapes.items()}


def predict(model: Model, images: NDArray[Any]) -> Any:
    return _forward(model, images)[2].argmax(axis=1)


def learn(model: Model, batch: Batch) -> tuple[NDArray[Any], NDArray[Any]]:
    """Take one step down the cross-entropy. Return each row's loss and prediction."""
    images, labels = batch.data
    inputs, hidden, logits = _forward(model, images)
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    error = (chances - np.eye(10)[labels]) * batch.loss_weights[:, None]
    model["hidden"] -= _RATE * _product(inputs.T, _product(error, model["output"].T) * (hidden > 0))
    model["output"] -= _RATE * _product(hidden.T, error)
    return -np.log(chances[np.arange(len(batch)), labels]), logits.argmax(axis=1)


def _forward(model: Model, images: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    inputs = images.reshape(len(images), -1) / 255
    hidden = np.maximum(_product(inputs, model["hidden"]), 0)
    return inputs, hidden, _product(hidden, model["output"])


def _product(left: NDArray[Any], right: NDArray[Any]) -> Any:
    # Not `@`: BLAS may round otherwise in another process, and its threads spin on a busy machine.
    return np.einsum("ij,jk->ik", left, right)
