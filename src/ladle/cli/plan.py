"""`ladle plan`: its options."""

import math
from fractions import Fraction
from typing import Any

import click

from ladle.cli import options, plan_figures
from ladle.cli.options import COUNT, DTYPE, RATIO, SHAPE, TIME
from ladle.cli.output import print_json
from ladle.report.formatting import count

_EXAMPLES = """\b
Examples:
  ladle plan --samples 560000 --batch-size 32 --replicas 8 --passes-per-epoch 1/4
  ladle plan --batch-size 16 --shape 256,256,3 --dtype float32
  ladle plan 'train-*.tfrecord' --global-batch-size 1024 --micro-batch-size 64 --epochs 90
  ladle plan --samples 1e6 --batch-size 64 --seconds-per-step 0.4 --time-limit 9h
"""


@click.command("plan", epilog=_EXAMPLES)
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@click.option("--samples", type=COUNT, help="The length of the data, in place of files.")
@click.option("--batch-size", type=COUNT, help="Rows for each replica.")
@click.option("--global-batch-size", type=COUNT, help="Rows over all replicas.")
@click.option("--replicas", type=COUNT, default=1, help="Ranks that share each step. Default: 1.")
@click.option(
    "--passes-per-epoch", type=RATIO, default=1, help="The length of an epoch. Default: 1."
)
@click.option("--epochs", type=COUNT, default=1, help="The length of the run. Default: 1.")
@click.option("--micro-batch-size", type=COUNT, help="The most rows in one forward pass.")
@click.option("--echo", type=RATIO, help="Uses of each sample that is read.")
@click.option(
    "--last",
    type=click.Choice(["keep", "drop", "pad"]),
    default="keep",
    help="What becomes of a short last batch. Default: keep.",
)
@click.option("--shape", type=SHAPE, help="Of one sample. By default, files are measured.")
@click.option("--dtype", type=DTYPE, help="Of the values in --shape. Default: float32.")
@click.option("--seconds-per-step", type=TIME, help="How long one optimiser step takes.")
@click.option("--time-limit", type=TIME, help="Says what fits, with --seconds-per-step.")
@options.reader_options
@options.as_json
def command(
    paths: tuple[str, ...],
    samples: int | None,
    shape: tuple[int, ...] | None,
    dtype: tuple[str, int] | None,
    seconds_per_step: Fraction | None,
    time_limit: Fraction | None,
    settings: tuple[tuple[str, Any], ...],
    as_json: bool,
    **asked: Any,
) -> None:
    """Count a run's steps, memory and time, with the working.

    The data is --samples, or the files at PATH. The counts come from a real loader's plan.
    """
    question = plan_figures.Question(**asked)
    has_data = bool(paths or samples)
    rules = {
        "Give one of --batch-size and --global-batch-size.": (
            bool(question.batch_size) != bool(question.global_batch_size)
        ),
        "Give --samples or a PATH, not both.": not (samples and paths),
        "Give --samples or a PATH, or --shape for the memory alone.": has_data or shape,
        "--dtype needs --shape.": shape or not dtype,
        "--option is for the reader of a PATH.": paths or not settings,
        "--time-limit needs --seconds-per-step.": seconds_per_step or not time_limit,
        "--seconds-per-step needs --samples or a PATH.": has_data or not seconds_per_step,
    }
    for rule, kept in rules.items():
        if not kept:
            raise click.UsageError(rule)

    origin, weight = "", None
    if shape:
        name, item_bytes = dtype or ("float32", 4)
        sizes = " x ".join(f"{size:,}" for size in shape)
        weight = math.prod(shape) * item_bytes, f"{sizes} x {count(item_bytes, 'byte')} ({name})"
    if paths:
        from ladle.cli.contents import Contents

        contents = Contents(paths, dict(settings))
        samples, origin = len(contents.source), contents.origin()
        if not samples:
            raise click.ClickException(f"There are no samples in {origin}. Check the path.")
        weight = weight or contents.weight()

    answer = plan_figures.Answer(question, samples, origin)
    if weight:
        answer.add_memory(*weight)
    if seconds_per_step:
        answer.add_time(seconds_per_step, time_limit)
    if as_json:
        print_json(answer.output.facts)
    else:
        answer.output.print_lines()
