"""Data that can only be read from the start, and whose length is unknown."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from ladle._assignments import Settings
from ladle._checks import whole

# The stream's own state is noted before every item whose number is a multiple of this.
SNAPSHOT_EVERY = 64


class Stream(Settings):
    """A source of unknown length: a generator, an `IterableDataset`, a streaming dataset.

    Args:
        make_iterator: a function that starts one pass, or an object that can be iterated again
            and again. It must give the same items on every rank, and again after a restart.
        shuffle_buffer: shuffle within a sliding buffer of this many items.
        keep: `f(item)`, which says whether an item is used at all.
    """

    def __init__(
        self,
        make_iterator: Callable[[], Iterable[Any]] | Iterable[Any],
        *,
        shuffle_buffer: int = 0,
        keep: Callable[[Any], bool] | None = None,
    ) -> None:
        if isinstance(make_iterator, Iterator):
            raise TypeError(
                f"Stream was given a {type(make_iterator).__name__}, which can be read only once. "
                "Pass the function that makes it: Stream(lambda: read(path))."
            )
        if not (isinstance(make_iterator, Iterable) or callable(make_iterator)):
            raise TypeError(f"Stream was given {make_iterator!r}. Pass a function or an iterable.")
        if keep is not None and not callable(keep):
            raise TypeError(f"keep is {keep!r}, which cannot be called. Pass a function.")
        self._make, self._keep = make_iterator, keep
        self._shuffle_buffer = whole("shuffle_buffer", shuffle_buffer, 0)

    def __repr__(self) -> str:
        return f"Stream({getattr(self._make, '__name__', type(self._make).__name__)})"


class Reading:
    """One pass over a stream. `number` is that of the next item that will be kept."""

    def __init__(self, stream: Stream, pass_index: int, number: int, state: Any) -> None:
        """Begin at item `number`, from the stream's own `state` there, or at 0 with None."""
        made: Any = stream._make if isinstance(stream._make, Iterable) else stream._make()
        if hasattr(made, "set_epoch"):
            made.set_epoch(pass_index)
        owner = made if _has_state(made) else None
        if owner is not None and number:
            owner.load_state_dict(copy.deepcopy(state))
        iterator = iter(made)
        if owner is None and _has_state(iterator):
            owner = iterator
            if number:
                owner.load_state_dict(copy.deepcopy(state))
        self._owner = owner
        self._items = iterator if stream._keep is None else filter(stream._keep, iterator)
        self.number = 0 if owner is None else number

    def state(self) -> Any:
        """Return the stream's own state, if it has one."""
        return None if self._owner is None else copy.deepcopy(self._owner.state_dict())

    def snapshot(self) -> Any:
        """Return the stream's own state if one is due here, and None otherwise."""
        return self.state() if self.number and not self.number % SNAPSHOT_EVERY else None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        item = next(self._items)
        self.number += 1
        return item


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
