"""Weights that the user may set while loaders run: those of a `Mix`, and of `Weighted`."""

from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class Watcher(Protocol):
    """Holds ids that were worked out under the present weights."""

    def withdraw(self) -> None: ...


class LiveWeights(Generic[T]):
    """The present weights, which the user's object and its loaders share."""

    _watchers: WeakSet[Watcher] | None = None

    def __init__(self, shares: T, unset: T) -> None:
        """`unset` stands for the chosen weights until the user has chosen any."""
        self._shares = shares
        # How often the user has set the weights, and to what. Loading a state leaves this alone.
        self._chosen = (0, unset)

    @property
    def shares(self) -> T:
        return self._shares

    @property
    def chosen(self) -> tuple[int, T]:
        return self._chosen

    def choose(self, shares: T) -> None:
        """Take weights from the user. Copies of a loader follow these."""
        self._chosen = (self._chosen[0] + 1, shares)
        self.restore(shares)

    def restore(self, shares: T) -> None:
        """Take weights from a loaded state. Copies of a loader ignore these."""
        self._shares = shares
        for watcher in vars(self).pop("_watchers", ()):
            watcher.withdraw()

    def watch(self, watcher: Watcher) -> None:
        """Have `watcher` withdraw its ids at the next change."""
        if self._watchers is None:
            self._watchers = WeakSet()
        self._watchers.add(watcher)

    def for_copy(self) -> "LiveWeights[T]":
        """Return the weights for a copy of a loader."""
        return WeightsOfCopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name != "_watchers"}


class WeightsOfCopy(LiveWeights[T]):
    """Follows the weights that the user sets, and keeps those of a loaded state to itself."""

    def __init__(self, original: LiveWeights[T]) -> None:
        self._original = original
        self.restore(original.shares)

    @property
    def shares(self) -> T:
        times, shares = self.chosen
        return self._shares if times == self._times else shares

    @property
    def chosen(self) -> tuple[int, T]:
        return self._original.chosen

    def restore(self, shares: T) -> None:
        self._shares, self._times = shares, self.chosen[0]

    def watch(self, watcher: Watcher) -> None:
        self._original.watch(watcher)
