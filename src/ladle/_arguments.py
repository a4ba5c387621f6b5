"""Checks the loader's arguments, and builds its reader, timeline and plan from them.

The timelines of rarer orders are imported at first use, to keep `import ladle` quick.
"""

import inspect
import sys
from typing import Any, TypeVar, cast

from ladle._checks import flag, one_of, whole
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.fetch.samples.spec import PipelineSpec
from ladle.orders.basic import Sequential
from ladle.orders.blocks import Blocks
from ladle.orders.spec import OrderSpec, Striping, order_spec
from ladle.plan.echo import Echo, echo_spec
from ladle.plan.epochs import Passes, Steps
from ladle.plan.plan import MOST_EPOCHS, Plan
from ladle.plan.row_plan import RowPlan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.timelines.base import Timeline
from ladle.sources.adapt import as_reader, as_whole_reader
from ladle.sources.combine.mix import Mix, MixSpec, mix_spec
from ladle.sources.contents import Contents
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream, stream_spec

T = TypeVar("T")
# The default `max_errors` is this number, or the source's length divided by it if that is more.
_ERRORS = 100
_MOST_SORTED = 100_000_000  # samples in a pass of a mix, unless its sources have more
_CALLED_WITH = {
    "prepare": ("sample",),
    "augment": ("sample", "rng"),
    "collate": ("samples",),
    "batch_transform": ("data", "rng"),
}


def sizing(batch_size: Any, global_batch_size: Any) -> Sizing:
    if (batch_size is None) == (global_batch_size is None):
        raise ValueError(
            f"batch_size is {batch_size!r} and global_batch_size is {global_batch_size!r}. Give "
            "exactly one: the rows for each rank, or the rows over all ranks."
        )
    per_rank = batch_size is not None
    return Sizing(batch_size if per_rank else global_batch_size, per_rank=per_rank)


def timeline(given: Any, source: Reader, shuffle: bool, order: Any, seed: int) -> Timeline:
    """Return the timeline of an order. `given` is the source as the user gave it."""
    shuffle, striping = flag("shuffle", shuffle), order_spec(order).striping
    if shuffle and order is not None:
        raise ValueError(f"shuffle=True and order={order!r} both choose the order. Keep one.")
    if isinstance(given, Mix):
        if order is not None and striping is None:
            return _bucketed_mix(mix_spec(given), order, seed)
        return _mix_timeline(mix_spec(given), shuffle, striping, seed)
    if striping is not None:
        from ladle.orders.stripes import StripedSources
        from ladle.plan.timelines.stripes import StripedTimeline

        blocks = [(len(source), source.stored_blocks(), source.stored_order())]
        striped = StripedSources(striping, blocks, striping.stripes, in_mix=False)
        return StripedTimeline(striped, len(source), seed)
    if order is None:
        order = source.shuffle_order() if shuffle else Sequential()
    order, spec = _completed(order, source, None)
    if spec.grouping is not None:
        from ladle.plan.timelines.buckets import BucketTimeline
        from ladle.plan.timelines.group import GroupTimeline

        kind = GroupTimeline if spec.grouping.sorting is None else BucketTimeline
        return kind(order, spec.grouping, source.segments(), seed)
    if spec.weighing is not None:
        from ladle.plan.timelines.weighted import WeightedTimeline

        return WeightedTimeline(spec.weighing, seed, spec.weighing.live.shares)
    if spec.feedback is not None:
        from ladle.plan.timelines.feedback import FeedbackTimeline

        return FeedbackTimeline(order, spec.feedback, seed)
    if isinstance(order, type) or not callable(getattr(order, "ids", None)):
        raise TypeError(
            f"order is {order!r}. Pass an order such as Shuffle(), or an object with a method "
            "ids(positions, this_pass)."
        )
    return Timeline(order, len(source), seed)


def _completed(order: Any, source: Reader, mix: MixSpec | None) -> tuple[Any, OrderSpec]:
    """Look up any column that an order names, and check the order against its source."""
    if (lookup := order_spec(order).lookup) is not None:
        from ladle.sources.combine.order_values import looked_up

        order = lookup.fill(looked_up(lookup, source, mix))
    spec = order_spec(order)
    if spec.check is not None:
        spec.check(len(source))
    return order, spec


def _bucketed_mix(mix: MixSpec, order: Any, seed: int) -> Timeline:
    from ladle.plan.timelines.mix.bucketed import BucketedMixTimeline

    grouping = order_spec(order).grouping
    if grouping is None or grouping.sorting is None:
        raise ValueError(
            f"A Mix has its own order, not {order!r}. Use shuffle=True or False, Stripes or "
            "Buckets."
        )
    if mix.length is None:
        raise ValueError(
            "Buckets needs the length of every sample, which a Mix with streams cannot tell. Use "
            "Pack for rows of one length, or a batch size in rows."
        )
    if not grouping.sorting.reshuffles:
        raise ValueError(
            "The sources of a Mix go on from pass to pass, so Buckets cannot repeat its first. "
            "Leave out reshuffle=False, or use a Concat."
        )
    if mix.length > (most := max(len(mix.joined), _MOST_SORTED)):
        raise ValueError(
            f"The Mix has a length of {mix.length:,}, and Buckets sorts passes of up to {most:,}. "
            "Use a shorter length, and several passes."
        )
    order, spec = _completed(order, mix.joined, mix)
    assert spec.grouping is not None
    turns = cast(Any, _mix_timeline(mix, True, None, seed))
    return BucketedMixTimeline(order, spec.grouping, turns)


def _mix_timeline(mix: MixSpec, shuffle: bool, striping: Striping | None, seed: int) -> Timeline:
    from ladle.orders.mixture import IN_ORDER, SHUFFLED, Mixture
    from ladle.orders.stripes import StripedSources
    from ladle.plan.timelines.mix.listed import MixTimeline

    orders = [part.shuffle_order() if shuffle else Sequential() for part in mix.parts]
    name, striped = SHUFFLED if shuffle else IN_ORDER, None
    order = Mixture(mix.weights, mix.length, mix.ids, mix.names, orders, name)
    if striping is not None:
        blocks = [(len(part), part.stored_blocks(), part.stored_order()) for part in mix.parts]
        striped = StripedSources(striping, blocks, striping.stripes, in_mix=True)
    if mix.stored_names is None:
        return MixTimeline(order, seed, striped)
    from ladle.plan.timelines.mix.named import NamedMixTimeline, StreamShape

    def shape(source: Reader | Stream) -> Blocks | StreamShape | None:
        if isinstance(source, Stream):
            return StreamShape(stream_spec(source).parts, stream_spec(source).shuffle_buffer)
        if striping is not None:
            return source.stored_blocks() if striping.shuffle else None
        blocks = source.traits.blocks
        return blocks if shuffle and blocks and blocks.windows > 1 else None

    shapes = dict(zip(mix.stored_names, map(shape, mix.sources), strict=True))
    return NamedMixTimeline(order, seed, striped, shapes)


def stream_timeline(stream: Stream, seed: int, lengths: dict[int, int]) -> Timeline:
    """Return the timeline of a stream. The stream's reader records pass lengths in `lengths`."""
    from ladle.plan.timelines.stream import StreamTimeline

    spec = stream_spec(stream)
    if spec.parts is None:
        return StreamTimeline(spec.shuffle_buffer, seed, lengths)
    from ladle.plan.timelines.parts import PartsTimeline

    return PartsTimeline(spec.parts, spec.shuffle_buffer, seed)


def contents(given: Any) -> Contents | None:
    """For a mix whose states name each source, return the object that fingerprints them."""
    if not isinstance(given, Mix) or mix_spec(given).stored_names is None:
        return None
    from ladle.sources.combine.mix_contents import MixContents

    return MixContents(mix_spec(given))


def reader(given: Any) -> Reader:
    """Return the reader of the samples that have ids. For a stream, return an empty reader."""
    if isinstance(given, Mix):
        mix = mix_spec(given)
        return mix.joined if mix.streams else as_whole_reader(mix.joined)
    return as_reader([]) if isinstance(given, Stream) else as_whole_reader(given)


def plan(timeline: Timeline, sizing: Sizing, length: Any, last: Any) -> Plan:
    length, last = epoch_length(length), one_of("last", last, ("keep", "drop", "pad"))
    if (grouping := order_spec(timeline.order).grouping) is not None:
        from ladle.plan.bucket_plan import BucketPlan
        from ladle.plan.group_plan import GroupPlan

        kind = GroupPlan if grouping.sorting is None else BucketPlan
        return kind(cast(Any, timeline), sizing, length, last)
    return RowPlan(timeline, sizing, length, last)


def on_error(
    on_error: Any, max_errors: Any, spec: PipelineSpec, order: Any, last: Any
) -> PipelineSpec:
    """Return `spec` with the policy for failed samples filled in."""
    handling = one_of("on_error", on_error, ("raise", "skip", "replace"))
    grouping = order_spec(order).grouping
    if handling == "replace" and (grouping or spec.streams):
        reason = f"would not fit the batches of {order!r}" if grouping else "needs ids to pick from"
        raise ValueError(f"A random substitute for a failed sample {reason}. Use on_error='skip'.")
    if handling == "skip" and (last == "pad" or (grouping and grouping.spans_ranks)):
        handling = "mask"
    most = max(_ERRORS, len(spec.source) // _ERRORS) if max_errors is None else max_errors
    return spec._replace(on_error=handling, max_errors=whole("max_errors", most, 0))


def draws(draws: Any, spec: PipelineSpec, given: Any) -> tuple[PipelineSpec, list[Any]]:
    if draws is None:
        return spec, []
    from ladle.fetch.draws.draws import with_draws

    return with_draws(spec, given, draws)


def refuse_for_echo(order: Any) -> None:
    if not (spec := order_spec(order)).plain:
        reason = "break up its batches" if spec.grouping else "outlast its losses"
        raise ValueError(
            f"Echo cannot follow {order!r}: samples that wait in a buffer would {reason}. "
            "Use a cache instead."
        )


def epoch_length(length: Any) -> Passes | Steps:
    if not isinstance(length, (Passes, Steps)):
        raise TypeError(f"epoch_length is {length!r}. Say which unit: Passes(n) or Steps(n).")
    return length


def epoch_number(name: str, epoch: Any) -> int:
    number = whole(name, epoch, 0)
    if number > MOST_EPOCHS:
        raise ValueError(f"{name} is {number}. Use at most 2**40.")
    return number


def shard(shard: Any) -> tuple[Shard | None, RankGroup]:
    """Return the shard and its group of ranks. The shard is None if it is to be detected later."""
    if shard is None:
        return Shard(0, 1), WORLD
    if isinstance(shard, Shard):
        return shard, RankGroup(stated_size=shard.world_size)
    if isinstance(shard, str) and shard == "auto":
        return None, WORLD
    if (group := RankGroup.of(shard)) is None or group.own is None:
        raise ValueError(
            f"shard is {shard!r}. Use 'auto', Shard(rank, world_size), None, or a torch "
            "DeviceMesh or process group that this rank belongs to."
        )
    return Shard(group.own.rank, group.own.size), group


def callback(name: str, function: Any) -> Any:
    """Return one of the loader's callbacks. Raise `TypeError` if it cannot take its arguments."""
    if function is None:
        return None
    if not callable(function):
        raise TypeError(f"{name} is {function!r}, which cannot be called. Pass a function.")
    if (arguments := _CALLED_WITH.get(name)) is None:
        return function  # It belongs to an adapter or a report, which call it in several ways.
    # A torch module takes anything, and hands it to `forward`.
    torch_module = getattr(sys.modules.get("torch.nn"), "Module", None)
    forwards = torch_module is not None and type(function).__call__ is torch_module.__call__
    try:
        called = function.forward if forwards else function
        signature = inspect.signature(called, follow_wrapped=False)
    except (TypeError, ValueError):
        return function  # It is written in C, and has no signature to check.
    try:
        signature.bind(*arguments)
    except TypeError as error:
        listed = ", ".join(arguments)
        raise TypeError(
            f"{name} is called as f({listed}), and this one takes {signature}: {error}. "
            f"Wrap it, as in {name}=lambda {listed}: f({arguments[0]}, ...)."
        ) from None
    return function


def optional(name: str, value: Any, kind: type[T]) -> T | None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}. Pass ladle.{kind.__name__}(...), or None.")
    return value


def refuse_for_stream(shuffle: bool, order: object, echo: Echo | None, cache: object) -> None:
    if shuffle or order is not None:
        raise ValueError(
            "A stream has no ids to put in order. Use Stream(make_iterator, shuffle_buffer=n)."
        )
    if cache is not None:
        raise ValueError("A stream cannot skip the items that a cache holds. Use echo instead.")
    if echo is not None and echo_spec(echo).samples is None:
        raise ValueError(
            f"{echo!r} cannot weigh a stream's items first. Give the buffer in samples."
        )
