"""Train on scikit-learn's digits, grow the batch in mid-epoch, stop, and resume elsewhere.

The run is done twice: unbroken, and with a checkpoint that a new process picks up. The two must
end with the same weights, bit for bit.

The data: "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from the UCI
Machine Learning Repository.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import ladle

EPOCHS = 30
GROW_AT, STOP_AT = 400, 600  # steps, both in mid-epoch

digits = load_digits()
train, test = ladle.split((digits.data / 16, digits.target), [0.8, 0.2], stratify=digits.target)


def add_noise(sample, rng):
    image, label = sample
    return image + rng.normal(0, 0.1, image.shape), label


def make_loader(workers):
    return ladle.Loader(train, 16, shuffle=True, augment=add_noise, workers=workers)


def new_model():
    rng = np.random.default_rng(0)
    return {"hidden": rng.normal(0, 0.15, (64, 96)), "output": rng.normal(0, 0.15, (96, 10))}


def forward(model, images):
    hidden = np.maximum(images @ model["hidden"], 0)
    return hidden, hidden @ model["output"]


def learn(model, batch):
    """Take one step of gradient descent on the cross-entropy, and return the loss."""
    images, labels = batch.data
    hidden, logits = forward(model, images)
    chances = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances /= chances.sum(axis=1, keepdims=True)
    error = (chances - np.eye(10)[labels]) * batch.loss_weights[:, None]
    model["hidden"] -= 0.3 * images.T @ (error @ model["output"].T * (hidden > 0))
    model["output"] -= 0.3 * hidden.T @ error
    return -np.log(chances[np.arange(len(batch)), labels]) @ batch.loss_weights


def fit(model, loader, title, done=0, stop_at=None):
    """Train from step `done` until the epochs are over, or until step `stop_at`."""
    with (
        loader,
        tqdm(desc=title, initial=done, total=loader.total_steps(EPOCHS), unit="step") as bar,
    ):
        while loader.epoch < EPOCHS:
            for batch in loader.batches():
                loss = learn(model, batch)
                bar.set_postfix(
                    epoch=batch.epoch, rows=len(batch), loss=f"{loss:.3f}", refresh=False
                )
                bar.update()
                if batch.step + 1 == GROW_AT:
                    loader.batch_size = 64
                    bar.total = loader.total_steps(EPOCHS)
                    bar.write(f"  Step {GROW_AT}, in epoch {batch.epoch}: the batch grows to 64.")
                if batch.step + 1 == stop_at:
                    return


def summary(model):
    right = sum((forward(model, x)[1].argmax(1) == y).sum() for x, y in ladle.Loader(test, 100))
    digest = hashlib.sha256(model["hidden"].tobytes() + model["output"].tobytes()).hexdigest()
    return f"test accuracy {right / len(test):.1%}, weights {digest[:16]}"


def resume(folder):
    model = dict(np.load(folder / "model.npz"))
    loader = make_loader(workers=2)
    loader.load_state_dict(json.loads((folder / "loader.json").read_text()))
    fit(model, loader, "resumed ", done=STOP_AT)
    np.savez(folder / "model.npz", **model)


def main(folder):
    print(make_loader(workers=0), flush=True)
    unbroken = new_model()
    fit(unbroken, make_loader(workers=0), "unbroken")

    model, loader = new_model(), make_loader(workers=0)
    fit(model, loader, "stopped ", stop_at=STOP_AT)
    np.savez(folder / "model.npz", **model)
    (folder / "loader.json").write_text(json.dumps(loader.state_dict()))
    print(f"  Saved at step {STOP_AT}. A new process goes on, with 2 workers.", flush=True)
    subprocess.run([sys.executable, __file__, folder], check=True)
    resumed = dict(np.load(folder / "model.npz"))

    print(f"\nunbroken: {summary(unbroken)}\nresumed:  {summary(resumed)}")
    if not all(np.array_equal(unbroken[name], resumed[name]) for name in unbroken):
        sys.exit("The two runs differ.")
    print("The two runs are identical.")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        resume(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
