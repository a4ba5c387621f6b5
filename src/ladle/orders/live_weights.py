"""Weights that the user may set while loaders run: those of a `Mix`, and of `Weighted`."""

from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class Watcher(Protocol):
    """An object that holds ids computed under the current weights, and drops them on a change."""

    def withdraw(self) -> None: ...


class LiveWeights(Generic[T]):
    """The current weights, shared between the user's `Mix` or `Weighted` and its loaders."""

    _watchers: WeakSet[Watcher] | None = None

    def __init__(self, shares: T, unset: T) -> None:
        """`unset` is the value that `chosen` reports until the user sets any weights."""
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
    """The weights of a copied loader. They follow the user's, but a loaded state's stay local."""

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
