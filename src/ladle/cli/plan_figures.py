"""Computes the steps, memory and time for `ladle plan`, each with the arithmetic behind it."""

from fractions import Fraction
from typing import Any, NamedTuple

from ladle.cli.counting import Run
from ladle.cli.output import Output
from ladle.loader import Loader
from ladle.plan.echo import Echo, echo_spec
from ladle.plan.epochs import Passes, epoch_spec
from ladle.plan.shard import Shard
from ladle.report.formatting import count, duration, size
from ladle.steering.loader_view import view_of

KEYS = (
    *("samples", "replicas", "batch_size", "global_batch_size", "epochs", "steps_per_epoch"),
    *("last_batch", "dropped", "padded", "total_steps", "passes", "micro_batches"),
    *("sample_bytes", "batch_bytes", "micro_batch_bytes", "read_ahead_bytes", "echo_buffer_bytes"),
    *("seconds", "steps_that_fit", "epochs_that_fit"),
    *("order", "stripes", "stored_bytes", "blocks", "share_bytes", "fetch_bytes"),
    *("least_fetch_bytes", "most_fetch_bytes", "job_fetch_bytes"),
    *("window_bytes", "index_bytes", "order_bytes", "advice"),
)
# A placeholder for the number of samples, when the user asks only about memory.
_PLENTY = 2**50


class Question(NamedTuple):
    """The options of `ladle plan` that decide the steps of a run."""

    batch_size: int | None
    global_batch_size: int | None
    replicas: int
    passes_per_epoch: Fraction | float
    epochs: int
    micro_batch_size: int | None
    echo: Fraction | float | None
    last: Any


class Answer:
    """The figures for a `Question`. They come from a real plan; the text only explains them."""

    def __init__(self, asked: Question, samples: int | None, origin: str) -> None:
        self.output, self._asked = Output(KEYS), asked
        length = Passes(asked.passes_per_epoch)
        passes = epoch_spec(length).passes
        assert passes is not None
        self._passes = passes
        rows = asked.batch_size or -(-(asked.global_batch_size or 0) // asked.replicas)
        # The default buffer, or the least that will do.
        self._buffer = max(echo_spec(Echo(1)).samples or 0, 2 * rows * asked.replicas)
        self._loader = Loader(
            range(samples or _PLENTY),
            asked.batch_size,
            global_batch_size=asked.global_batch_size,
            epoch_length=length,
            last=asked.last,
            shard=Shard(0, asked.replicas),
            echo=Echo(asked.echo, buffer=self._buffer) if asked.echo else None,  # type: ignore[arg-type]
        )
        self._rows, self._global_rows = self._loader.batch_size, self._loader.global_batch_size
        self._run = Run(self._loader, self._passes)
        if samples:
            self.output.add("Samples", f"{samples:,}", origin, samples=samples, epochs=asked.epochs)
        self._add_batch()
        if samples:
            self._add_epoch(samples)
            self._add_last_batch()
            self._add_run()
        if asked.micro_batch_size:
            self._add_micro_batches(asked.micro_batch_size)

    def add_memory(self, each: int, working: str) -> None:
        from ladle.fetch.engines.prefetch_policy import PrefetchPolicy
        from ladle.fetch.pipeline.tasks import Outcome
        from ladle.fetch.samples.stats import Counters

        add, asked, batch = self.output.add, self._asked, self._rows * each
        where = ", on each replica" * (asked.replicas > 1)
        add("Sample memory", size(each), working, sample_bytes=each)
        working = f"{self._rows:,} x {size(each)} = {count(batch, 'byte')}{where}"
        add("Batch memory", size(batch), working, batch_bytes=batch)
        if asked.micro_batch_size:
            rows = min(asked.micro_batch_size, self._rows)
            working = f"{rows:,} x {size(each)}"
            add("Micro-batch memory", size(rows * each), working, micro_batch_bytes=rows * each)
        policy = PrefetchPolicy(view_of(self._loader).spec, 1, None)
        policy.update(self._rows)
        usual = policy.budget
        policy.measure_read(Outcome(None, each, 0.0, Counters()), 1)
        policy.update(self._rows)
        working = f"the larger of {size(usual)} and 2 x {size(batch)}{where}; none without workers"
        add(
            "Read-ahead memory",
            f"up to {size(policy.budget)}",
            working,
            read_ahead_bytes=policy.budget,
        )
        if asked.echo:
            held = min(self._buffer, self.output.facts["samples"] or self._buffer)
            working = f"{count(held, 'sample')} x {size(each)}"
            working += ", over all replicas" * (asked.replicas > 1)
            add("Echo buffer", f"up to {size(held * each)}", working, echo_buffer_bytes=held * each)

    def add_time(self, each: Fraction, limit: Fraction | None) -> None:
        add, epochs, steps = self.output.add, self._asked.epochs, self.output.facts["total_steps"]
        step, seconds = f"{float(each):g} s", float(steps * each)
        working = f"{count(steps, 'step')} x {step}"
        if epochs > 1:
            working += f", or {duration(seconds / epochs)} an epoch"
        add("Time", duration(seconds), working, seconds=seconds)
        if limit is None:
            return
        fitting = limit // each
        whole, rest = self._run.within(fitting)
        working = f"{float(limit):,.12g} s / {step}" + ", rounded down" * bool(limit % each)
        add("Steps that fit", f"{fitting:,}", working, steps_that_fit=fitting)
        working = f"{count(fitting - rest, 'step')}, with {rest:,} left over"
        if fitting < steps:
            working += f"; {duration(seconds - float(limit))} too little for the whole run"
        add("Epochs that fit", f"{whole:,}", working, epochs_that_fit=whole)

    def _add_batch(self) -> None:
        replicas, rows, whole = self._asked.replicas, self._rows, self._global_rows
        if replicas == 1:
            working = "on one replica"
        elif self._asked.batch_size:
            working = f"{count(rows, 'row')} x {replicas:,} replicas"
        else:
            each = f"{rows - 1:,} or " * bool(whole % replicas) + count(rows, "row")
            working = f"{whole:,} / {replicas:,} replicas = {each} each"
        facts = {"replicas": replicas, "batch_size": rows, "global_batch_size": whole}
        self.output.add("Global batch", f"{whole:,}", working, **facts)

    def _add_epoch(self, samples: int) -> None:
        asked, first = self._asked, self._run.epoch(0)
        working = f"{count(samples, 'sample')} x {_passes(self._passes)}"
        if asked.echo:
            working += f" x {float(asked.echo):g} uses"
        self.output.add("Rows per epoch", f"{first.rows:,}", working + self._others("rows"))
        working = f"{first.rows:,} / {self._global_rows:,}"
        if rest := first.rows % self._global_rows:
            way = "down" if asked.last == "drop" else "up"
            working += f" = {first.rows // self._global_rows:,} with {rest:,} over, rounded {way}"
        working += self._others("steps")
        self.output.add("Steps per epoch", f"{first.steps:,}", working, steps_per_epoch=first.steps)

    def _add_last_batch(self) -> None:
        asked, first = self._asked, self._run.epoch(0)
        working = "full"
        if first.last < self._global_rows:
            working = f"{first.rows:,} - {first.steps - 1:,} x {self._global_rows:,}"
        if asked.replicas > 1:
            parts = sorted(first.last_by_rank.items(), reverse=True)
            dealt = (f"{count(ranks, 'replica')} x {count(rows, 'row')}" for rows, ranks in parts)
            working += f", as {' + '.join(dealt)}"
        working += self._others("last")
        self.output.add("Last batch", f"{first.last:,}", working, last_batch=first.last)

        used, working = first.rows - first.dropped, f"--last {asked.last} drops nothing"
        if asked.last == "drop":
            working = f"{first.rows:,} - {first.steps:,} x {self._global_rows:,}"
        self._add_total("Dropped", "dropped", working)
        if asked.last == "pad":
            working = f"{first.steps:,} x {self._rows * asked.replicas:,} - {used:,}"
        elif self._run.total("padded", asked.epochs):
            working = "a row for each replica that the last batch leaves empty"
        else:
            working = "no replica is left empty" if asked.replicas > 1 else "only --last pad pads"
        self._add_total("Padded", "padded", working)

    def _add_total(self, label: str, field: str, working: str) -> None:
        epochs = self._asked.epochs
        total = self._run.total(field, epochs)
        if total and epochs > 1:
            each = self._others(field) or f" in each of {epochs:,} epochs"
            working += f" = {getattr(self._run.epoch(0), field):,}{each}"
        self.output.add(label, f"{total:,}", working, **{field: total})

    def _add_run(self) -> None:
        epochs, passes = self._asked.epochs, self._passes
        steps = self._run.total("steps", epochs)
        working = f"{count(epochs, 'epoch')} x {self._range('steps')}"
        self.output.add("Optimiser steps", f"{steps:,}", working, total_steps=steps)
        working = f"{count(epochs, 'epoch')} x {passes}"
        if passes.denominator > 1:
            made = "one pass" if passes.numerator == 1 else f"{passes.numerator:,} passes"
            working += f"; {passes.denominator:,} epochs make {made}"
        total = float(epochs * passes)
        self.output.add("Passes over the data", f"{total:,.10g}", working, passes=total)

    def _add_micro_batches(self, rows: int) -> None:
        parts = -(-self._rows // rows)
        working = f"{count(self._rows, 'row')} / {rows:,}" + ", rounded up" * bool(
            self._rows % rows
        )
        working += "; their gradients add up to one optimiser step"
        self.output.add("Micro-batches per step", f"{parts:,}", working, micro_batches=parts)

    def _others(self, field: str) -> str:
        """Return a suffix that gives the range of a count if it differs between epochs, or ""."""
        same = len(set(self._run.each(field, self._asked.epochs))) == 1
        return "" if same else f" in the first epoch, and {self._range(field)} over the run"

    def _range(self, field: str) -> str:
        """Spell a count that may differ between the epochs."""
        counts = self._run.each(field, self._asked.epochs)
        low, high = min(counts), max(counts)
        return f"{low:,}" + f" to {high:,}" * (high > low)


def _passes(passes: Fraction) -> str:
    return f"{passes} {'passes' if passes > 1 else 'pass'}"
