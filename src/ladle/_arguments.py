"""Checks the loader's arguments, and spells out their short forms.

The timelines of rarer orders are imported at first use, to keep `import ladle` quick.
"""

import inspect
import sys
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ladle._checks import flag, one_of, whole
from ladle.backends.rank_group import WORLD, RankGroup
from ladle.fetch.samples.spec import PipelineSpec
from ladle.orders.basic import Sequential
from ladle.orders.protocol import Order
from ladle.orders.spec import Striping, order_spec
from ladle.plan.echo import Echo, echo_spec
from ladle.plan.epochs import Passes, Steps
from ladle.plan.plan import MOST_EPOCHS, Plan
from ladle.plan.row_plan import RowPlan
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.plan.timelines.base import Timeline
from ladle.sources.combine.mix import Mix, mix_spec
from ladle.sources.reader import Reader

if TYPE_CHECKING:
    from ladle.orders.mixture import Mixture

T = TypeVar("T")
# By default this many samples may fail, or one in this many if that is more.
_ERRORS = 100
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
    shuffle = flag("shuffle", shuffle)
    if shuffle and order is not None:
        raise ValueError(f"shuffle=True and order={order!r} both choose the order. Keep one.")
    if (striping := order_spec(order).striping) is not None:
        return _striped_timeline(given, source, striping, seed)
    if isinstance(given, Mix):
        if order is not None:
            raise ValueError(
                f"A Mix has its own order, not {order!r}. Use shuffle=True or False, or Stripes."
            )
        from ladle.orders.mixture import IN_ORDER, SHUFFLED
        from ladle.plan.timelines.mix import MixTimeline

        orders = [one.shuffle_order() if shuffle else Sequential() for one in mix_spec(given).parts]
        return MixTimeline(_mixture(given, orders, SHUFFLED if shuffle else IN_ORDER), seed)
    if order is None:
        order = source.shuffle_order() if shuffle else Sequential()
    spec = order_spec(order)
    if spec.check is not None:
        spec.check(len(source))
    if spec.grouping is not None:
        from ladle.plan.timelines.group import GroupTimeline

        return GroupTimeline(order, spec.grouping, source.segments(), seed)
    if spec.feedback is not None:
        from ladle.plan.timelines.feedback import FeedbackTimeline

        return FeedbackTimeline(order, spec.feedback, seed)
    if isinstance(order, type) or not callable(getattr(order, "ids", None)):
        raise TypeError(
            f"order is {order!r}. Pass an order such as Shuffle(), or an object with a method "
            "ids(positions, this_pass)."
        )
    return Timeline(order, len(source), seed)


def _striped_timeline(given: Any, source: Reader, striping: Striping, seed: int) -> Timeline:
    from ladle.orders.stripes import StripedSources
    from ladle.plan.timelines.stripes import StripedMixTimeline, StripedTimeline

    in_mix = isinstance(given, Mix)
    parts = mix_spec(given).parts if in_mix else [source]
    blocks = [(len(part), part.stored_blocks()) for part in parts]
    sources = StripedSources(striping, blocks, striping.stripes, in_mix=in_mix)
    if in_mix:
        return StripedMixTimeline(_mixture(given, sources.orders, ""), sources, seed)
    return StripedTimeline(sources, len(source), seed)


def _mixture(mix: Mix, orders: list[Order], name: str) -> "Mixture":
    from ladle.orders.mixture import Mixture

    parts, _, weights = mix_spec(mix)
    return Mixture(weights, len(mix), list(map(len, parts)), orders, name)


def plan(timeline: Timeline, sizing: Sizing, length: Any, last: Any) -> Plan:
    length, last = epoch_length(length), one_of("last", last, ("keep", "drop", "pad"))
    if order_spec(timeline.order).grouping is not None:
        from ladle.plan.group_plan import GroupPlan

        return GroupPlan(cast(Any, timeline), sizing, length, last)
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
    """Return the shard, or None where it is to be looked up, and the ranks that it is one of."""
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
    """Return one of the loader's callbacks, unless it cannot take its arguments."""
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
        return function  # It is written in C, and does not say.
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
