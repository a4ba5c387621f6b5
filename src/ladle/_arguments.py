"""Checks the loader's arguments, and spells out their short forms."""

from typing import Any, TypeVar

from ladle._checks import flag
from ladle.orders.basic import Sequential
from ladle.orders.protocol import Order
from ladle.plan.echo import Echo
from ladle.plan.epochs import Passes, Steps
from ladle.plan.schedules import Sizing
from ladle.plan.shard import Shard
from ladle.sources.base import Source

T = TypeVar("T")


def sizing(batch_size: Any, global_batch_size: Any) -> Sizing:
    if (batch_size is None) == (global_batch_size is None):
        raise ValueError(
            f"batch_size is {batch_size!r} and global_batch_size is {global_batch_size!r}. Give "
            "exactly one: the rows for each rank, or the rows over all ranks."
        )
    per_rank = batch_size is not None
    return Sizing(batch_size if per_rank else global_batch_size, per_rank=per_rank)


def order(shuffle: bool, order: Order | None, source: Source) -> Order:
    shuffle = flag("shuffle", shuffle)
    if order is None:
        return source._shuffle() if shuffle else Sequential()
    if shuffle:
        raise ValueError(f"shuffle=True and order={order!r} both choose the order. Keep one.")
    if isinstance(order, type) or not callable(getattr(order, "ids", None)):
        raise TypeError(
            f"order is {order!r}. Pass Sequential(), Shuffle(), or an object with a method "
            "ids(positions, this_pass)."
        )
    return order


def epoch_length(length: Any) -> Passes | Steps:
    if not isinstance(length, (Passes, Steps)):
        raise TypeError(f"epoch_length is {length!r}. Say which unit: Passes(n) or Steps(n).")
    return length


def shard(shard: Any) -> Shard | None:
    """Return the shard, or None where it is to be looked up."""
    if shard is None or isinstance(shard, Shard):
        return shard or Shard(0, 1)
    if shard != "auto":
        raise ValueError(f"shard is {shard!r}. Use 'auto', Shard(rank, world_size) or None.")
    return None


def callback(name: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise TypeError(f"{name} is {function!r}, which cannot be called. Pass a function.")
    return function


def optional(name: str, value: Any, kind: type[T]) -> T | None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}. Pass ladle.{kind.__name__}(...), or None.")
    return value


def refuse_for_stream(shuffle: bool, order: Order | None, echo: Echo | None, cache: object) -> None:
    if shuffle or order is not None:
        raise ValueError(
            "A stream has no ids to put in order. Use Stream(make_iterator, shuffle_buffer=n)."
        )
    if cache is not None:
        raise ValueError("A stream cannot skip the items that a cache holds. Use echo instead.")
    if echo is not None and echo._samples is None:
        raise ValueError(
            f"{echo!r} cannot weigh a stream's items first. Give the buffer in samples."
        )
