"""Defines `Profile` and `Trial`, the results of `ladle.profile`, and formats them as text."""

import textwrap
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from ladle.fetch.workers.kinds import Workers, spelled

_WIDTH = 96


class Trial(NamedTuple):
    """The measured speed of one `workers` setting, with no training step. It is a named tuple.

    Attributes:

    - `loader`: `"ladle"`, or `"torch"` for torch's `DataLoader`.
    - `workers`: the setting, as text.
    - `samples_per_second`: the throughput, or `None` if the trial failed or ran out of time.
    - `first_batch_seconds`: the time until the first batch arrived, or `None` likewise.
    - `note`: why the setting could not be timed, or a caveat about its figures. Otherwise empty.
    """

    loader: str
    workers: str
    samples_per_second: float | None = None
    first_batch_seconds: float | None = None
    note: str = ""


@dataclass(frozen=True, repr=False)
class Profile:
    """The result of `ladle.profile`. Print it for a readable report.

    Attributes:

    - `bottleneck`: `"step"` if loading keeps up with training. Otherwise the kind of work that
      limits loading: `"memory"`, `"python"`, `"native"`, `"latency"` or `"transfer"`.
    - `summary`: the bottleneck in plain words.
    - `stages`: the seconds that a sample spends in each stage, measured without workers.
    - `stage`: the name of the slowest stage.
    - `batch_size`: the number of rows in a batch on this rank.
    - `cores`: the number of cores that this rank may use.
    - `step_seconds`: the time of one training step, or `None` if it is unknown.
    - `wait_seconds`: how long the loop waits for each batch with the loader's current workers, or
      `None` if that is unknown.
    - `trials`: a `Trial` for each setting that was tried.
    - `workers`: the recommended setting, which you can pass to `Loader(workers=...)`.
    - `advice`: a list of sentences on what else might help, and on what the trials left out.
    """

    bottleneck: str
    stage: str
    summary: str
    stages: dict[str, float]
    batch_size: int
    cores: int
    step_seconds: float | None
    wait_seconds: float | None
    trials: list[Trial]
    workers: Workers | Literal[0]
    advice: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as plain JSON values."""
        return {field.name: getattr(self, field.name) for field in fields(self)} | {
            "stages": dict(self.stages),
            "trials": [trial._asdict() for trial in self.trials],
            "workers": spelled(self.workers),
            "advice": list(self.advice),
        }

    def __repr__(self) -> str:
        setting = spelled(self.workers)
        setting = setting if setting in ("0", "None") else f"ladle.{setting}"
        parts = [
            [_wrapped(self.summary)],
            self._stage_lines(),
            self._wait_lines(),
            self._trial_lines(),
            [f"Use workers={setting}.", *(_wrapped(line, "- ") for line in self.advice)],
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _stage_lines(self) -> list[str]:
        total = sum(self.stages.values())
        rows = [
            [stage, duration(own), duration(own * self.batch_size), f"{own / total:.0%}"]
            for stage, own in self.stages.items()
            if own
        ]
        return _table(["Stage, inline", "a sample", f"a batch of {self.batch_size}", "share"], rows)

    def _wait_lines(self) -> list[str]:
        step, wait = self.step_seconds, self.wait_seconds
        if step is None or wait is None:
            return []
        return [
            f"For each step of {duration(step)} the loop waits {duration(wait)}: "
            f"{wait / ((step + wait) or 1):.0%} of its time."
        ]

    def _trial_lines(self) -> list[str]:
        rows, notes = [], []
        for loader, workers, rate, first, note in self.trials:
            figures = ["-", "-"]
            if rate is not None and first is not None:
                figures = [f"{rate:,.{0 if rate >= 100 else 1}f}", duration(first)]
            rows.append([f"{loader}, {workers}", *figures])
            notes += [_wrapped(f"{loader}, {workers}: {note}", "- ")] if note else []
        cores = f"{self.cores} core{'s' * (self.cores > 1)}"
        return _table([f"Workers, on {cores}", "samples/s", "first batch"], rows) + notes


def duration(seconds: float) -> str:
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}" if seconds else "0 s"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def _wrapped(text: str, bullet: str = "") -> str:
    indent = " " * len(bullet)
    return textwrap.fill(text, _WIDTH, initial_indent=bullet, subsequent_indent=indent)


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "   ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for name, *figures in (header, *rows)
        if rows
    ]
