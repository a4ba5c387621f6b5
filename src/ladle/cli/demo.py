"""The `ladle demo` command. It also runs this module as the child process that resumes."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np

from ladle.batch import Batch
from ladle.cli import digits, options
from ladle.cli.output import note_missing_kernel, print_table, progress
from ladle.fetch.workers.kinds import Threads
from ladle.loader import Loader
from ladle.plan.echo import Echo
from ladle.report import Report
from ladle.steering.ledger.ledger import Ledger

_EXAMPLES = """\b
Examples:
  ladle demo
  ladle demo --report demo.html
"""
_TRAIN, _TEST, _WRONG = 2400, 500, 24
_READ_SECONDS = 0.005
# The echo factor and the batch size from each step on.
_STEERING = {0: (1, 32), 80: (4, 32), 360: (4, 64)}
_STOP, _STEPS = 333, 520


class SlowStorage:
    """A dataset that sleeps in each read, to imitate slow storage."""

    def __init__(self, images: Any, labels: Any) -> None:
        self._images, self._labels = images, labels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Any:
        time.sleep(_READ_SECONDS)
        return self._images[index], self._labels[index]


@click.command("demo", epilog=_EXAMPLES)
@options.report_file
def command(report_path: str | None) -> None:
    """Train a small network, steering its loader as it runs.

    It echoes slow samples, grows the batch, finds wrong labels, and then stops and resumes in a
    new process. It takes some seconds, and downloads nothing.
    """
    note_missing_kernel()
    rng = np.random.default_rng(0)
    (images, labels), test = digits.drawn(_TRAIN, rng), digits.drawn(_TEST, rng)
    wrong = rng.choice(_TRAIN, _WRONG, replace=False)
    labels[wrong] = (labels[wrong] + rng.integers(1, 10, _WRONG)) % 10
    click.echo(
        f"The data is {_TRAIN:,} digits, drawn just now. {_WRONG} were given a wrong label.\n"
        f"Each read is made to take {_READ_SECONDS * 1000:g} ms, as if from slow storage."
    )

    _heading("1. Steer a running loader: echo the slow reads, then grow the batch")
    unbroken, ledger = digits.new_model(), Ledger(_TRAIN)
    with _loader(SlowStorage(images, labels), Threads(8)) as loader:
        report = Report(loader, ledger, title="Ladle's demo", hardest=_WRONG)
        _watched_run(unbroken, loader, ledger, report)

    _heading("2. Ask the ledger for the hardest samples")
    found = np.isin(ledger.hardest(_WRONG), wrong).sum()
    click.echo(f"{found} of the {_WRONG} hardest are among the {_WRONG} with a wrong label.")

    _heading(f"3. Train again, stop at step {_STOP}, and resume in a new process")
    with progress("Training", None):
        resumed = _broken_run(images, labels)
    runs = {
        "unbroken, on 8 threads": unbroken,
        "inline, then on 2 workers": resumed,
    }
    rows = [(name, *_score(model, *test)) for name, model in runs.items()]
    print_table(rows, ("", "cyan", "cyan"), header=("Run", "Test accuracy", "Hash of the weights"))
    if any(not np.array_equal(unbroken[name], resumed[name]) for name in unbroken):
        raise click.ClickException("The two runs differ. That is a fault in Ladle: report it.")
    click.echo("The two runs are identical, bit for bit.")

    if report_path is None:
        click.echo("\nFor charts and pictures of the first run: ladle demo --report demo.html")
    else:
        report.save(report_path)
        click.echo(f"\nThe report on the first run is in {report_path}.")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def _loader(source: Any, workers: Threads | int) -> Loader:
    echo = Echo(1, buffer=512)
    return Loader(
        source,
        32,
        shuffle=True,
        batch_transform=digits.add_noise,
        echo=echo,
        workers=workers,
        shard=None,
    )


def _steered(loader: Loader) -> Iterator[Batch]:
    while True:
        for batch in loader.batches():
            if batch.step + 1 in _STEERING:
                loader.echo_factor, loader.batch_size = _STEERING[batch.step + 1]
            yield batch


def _watched_run(model: digits.Model, loader: Loader, ledger: Ledger, report: Report) -> None:
    rows, batches = [], _steered(loader)
    with progress("Training", _STEPS) as advance:
        for first, end in zip(_STEERING, [*list(_STEERING)[1:], _STEPS], strict=True):
            settings = f"{first + 1}-{end}", f"{loader.echo_factor:g}", f"{loader.batch_size}"
            before, started = loader.stats, time.perf_counter()
            for batch in islice(batches, end - first):
                ledger.record(batch, *digits.learn(model, batch))
                report.record()
                advance(1)
            after, seconds = loader.stats, time.perf_counter() - started
            samples, reads = after.samples - before.samples, after.reads - before.reads
            rows.append((*settings, f"{reads:,}", f"{samples:,}", f"{samples / seconds:,.0f}"))
    header = "Steps", "Echo", "Batch", "Read", "Trained on", "Samples a second"
    print_table(rows, ("", "", "", "", "", "cyan"), header=header)


def _broken_run(images: Any, labels: Any) -> digits.Model:
    model, loader = digits.new_model(), _loader((images, labels), 0)
    batches = _steered(loader)
    for batch in islice(batches, _STOP):
        digits.learn(model, batch)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "loader.json").write_text(json.dumps(loader.state_dict()))
        np.savez(folder / "data.npz", images=images, labels=labels)
        _save(model, folder)
        # -P, so that no file in the working folder is imported in place of a library.
        child = [sys.executable, "-P", "-m", __name__, scratch]
        done = subprocess.run(child, capture_output=True, text=True, check=False)
        if done.returncode:
            raise click.ClickException(f"The new process failed: {done.stderr.strip()[-300:]}")
        return _load(folder / "model.npz")


def _resume(folder: Path) -> None:
    model, data = _load(folder / "model.npz"), _load(folder / "data.npz")
    workers = 2 if os.name == "posix" else Threads(2)  # Windows has no worker processes.
    with _loader((data["images"], data["labels"]), workers) as loader:
        loader.load_state_dict(json.loads((folder / "loader.json").read_text()))
        for batch in islice(_steered(loader), _STEPS - _STOP):
            digits.learn(model, batch)
    _save(model, folder)


def _save(model: digits.Model, folder: Path) -> None:
    np.savez(folder / "model.npz", hidden=model["hidden"], output=model["output"])


def _load(path: Path) -> dict[str, Any]:
    with np.load(path) as archive:
        return dict(archive)


def _score(model: digits.Model, images: Any, labels: Any) -> tuple[str, str]:
    digest = hashlib.sha256(model["hidden"].tobytes() + model["output"].tobytes()).hexdigest()
    return f"{np.mean(digits.predict(model, images) == labels):.1%}", digest[:16]


if __name__ == "__main__":
    _resume(Path(sys.argv[1]))
