"""The `ladle plan` command and its options. Other modules compute the figures."""

import math
import textwrap
from fractions import Fraction
from typing import Any

import click

from ladle.cli import options, plan_figures
from ladle.cli.options import COUNT, DTYPE, ORDER, RATIO, SHAPE, SIZE, TIME
from ladle.cli.output import Output, print_json
from ladle.report.formatting import count

_ADVICE_WIDTH = 100
_EXAMPLES = """\b
Examples:
  ladle plan --samples 560000 --batch-size 32 --replicas 8 --passes-per-epoch 1/4
  ladle plan --batch-size 16 --shape 256,256,3 --dtype float32
  ladle plan 'train-*.tfrecord' --global-batch-size 1024 --micro-batch-size 64 --epochs 90
  ladle plan --samples 1e6 --batch-size 64 --seconds-per-step 0.4 --time-limit 9h
  ladle plan s3://bucket/train --replicas 48 --order stripes:64
  ladle plan --size 100TB --block-size 128MB --replicas 1024 --order stripes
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
@click.option(
    "--order",
    type=ORDER,
    help="stored, shuffle, stripes or stripes:COUNT, for what a rank fetches. Default: stored.",
)
@click.option("--size", type=SIZE, help="The bytes of the data, in place of files.")
@click.option("--block-size", type=SIZE, help="The bytes of one block or row group, with --size.")
@options.reader_options
@options.as_json
def command(
    paths: tuple[str, ...],
    samples: int | None,
    shape: tuple[int, ...] | None,
    dtype: tuple[str, int] | None,
    seconds_per_step: Fraction | None,
    time_limit: Fraction | None,
    order: tuple[str, int | None] | None,
    size: int | None,
    block_size: int | None,
    settings: tuple[tuple[str, Any], ...],
    as_json: bool,
    **asked: Any,
) -> None:
    """Count a run's steps, memory and time, and what each rank fetches and holds.

    The data is the files at PATH, or --samples, or --size and --block-size. The figures come from
    the loader's own code, and each is shown with its working.
    """
    question, reader_options = plan_figures.Question(**asked), dict(settings)
    has_data, has_bytes = bool(paths or samples), bool(paths or size)
    sizes = bool(question.batch_size) + bool(question.global_batch_size)
    # Where only the bytes are asked about, the batch size makes no difference.
    defaults = plan_figures.Question(None, None, question.replicas, 1, 1, None, None, "keep")
    only_bytes = has_bytes and question == defaults and not (shape or seconds_per_step)
    rules = {
        "Give one of --batch-size and --global-batch-size.": sizes == 1 or only_bytes,
        "Give --samples or a PATH, not both.": not (samples and paths),
        "Give --size or a PATH, not both.": not (size and paths),
        "Give --size and --block-size together.": bool(size) == bool(block_size),
        "Give --samples or a PATH, or --shape for the memory alone.": has_data or shape or size,
        "--order needs a PATH, or --size and --block-size.": has_bytes or not order,
        "--dtype needs --shape.": shape or not dtype,
        "--option is for the reader of a PATH. With --size it takes only shuffle_window.": (
            paths or reader_options.keys() <= ({"shuffle_window"} if size else set())
        ),
        "--time-limit needs --seconds-per-step.": seconds_per_step or not time_limit,
        "--seconds-per-step needs --samples or a PATH.": has_data or not seconds_per_step,
    }
    for rule, kept in rules.items():
        if not kept:
            raise click.UsageError(rule)

    origin, weight, data = "", None, None
    if shape:
        name, item_bytes = dtype or ("float32", 4)
        axes = " x ".join(f"{length:,}" for length in shape)
        weight = math.prod(shape) * item_bytes, f"{axes} x {count(item_bytes, 'byte')} ({name})"
    if paths:
        from ladle.cli import rank_costs
        from ladle.cli.contents import Contents

        contents = Contents(paths, reader_options)
        samples, origin = len(contents.source), contents.origin()
        if not samples:
            raise click.ClickException(f"There are no samples in {origin}. Check the path.")
        data = rank_costs.of_files(contents.reader)
        if not only_bytes:
            weight = weight or contents.weight()
    elif size and block_size:
        from ladle.cli import rank_costs

        data = rank_costs.of_size(size, block_size, samples, **reader_options)

    if only_bytes:
        output = Output(plan_figures.KEYS)
        if samples:
            output.add("Samples", f"{samples:,}", origin, samples=samples)
    else:
        answer = plan_figures.Answer(question, samples, origin)
        if weight:
            answer.add_memory(*weight)
        if seconds_per_step:
            answer.add_time(seconds_per_step, time_limit)
        output = answer.output
    if data:
        from ladle.cli.plan_ranks import add_rank_costs

        add_rank_costs(output, data, question.replicas, *(order or ("stored", None)))
    if as_json:
        print_json(output.facts)
        return
    output.print_lines()
    for advice in output.facts["advice"] or ():
        click.echo(f"\n{textwrap.fill(advice, _ADVICE_WIDTH)}")
