"""Echo for a `DataLoader`: its samples are a stream, which a `Loader` reuses and collates."""

from typing import Any, Self

from ladle._errors import SampleError
from ladle.loader import Loader
from ladle.plan.echo import SCALE, Echo
from ladle.sources.stream import Stream
from ladle.torch._data.epoch import Epoch
from ladle.torch._data.state import Place, Progress, load_place
from ladle.torch._data.transfer import Transfer


class _Samples:
    """An epoch's samples, one by one. They can be taken up again at any of them."""

    _samples: list[Any]  # the list that the epoch gave last
    _place: dict[str, Any]  # before that list
    _used: int

    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        self._loader = loader
        self._epoch = None if resumed else Epoch(loader, None, raw=True)
        self.origin = (resumed or self._epoch.progress).origin  # type: ignore[union-attr]
        self._start(Place(), 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._epoch is None:
            resumed = Progress()
            resumed.origin, resumed.place = self.origin, load_place(self._place)
            self._epoch = Epoch(self._loader, resumed, raw=True)
        while self._used >= len(self._samples):
            self._used -= len(self._samples)
            self._place, self._samples = self._epoch.progress.saved_place(), []
            self._samples = next(self._epoch)
        self._used += 1
        return self._samples[self._used - 1]

    def state_dict(self) -> dict[str, Any]:
        return {"place": self._place, "used": self._used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch = None
        self._start(load_place(state["place"]), state["used"])

    def _start(self, place: Place, used: int) -> None:
        self._place, self._used, self._samples = vars(place), used, []


class EchoedEpoch:
    def __init__(self, loader: Any, resumed: Progress | None) -> None:
        self._loader, self._transfer = loader, Transfer.of(loader)
        self.progress = Progress()
        samples = _Samples(loader, resumed)
        assert samples.origin is not None
        echoing = _echoing(loader, samples, samples.origin.seed)
        if resumed is not None:
            echoing.load_state_dict(resumed.saved_echo())
            echoing.batch_size = loader.batch_size
        self.progress.origin, self.progress.echo = samples.origin, echoing
        self.progress.loaded, self._batches = resumed is not None, iter(echoing)

    @staticmethod
    def check(loader: Any) -> None:
        """Refuse a buffer that is too small for the batch."""
        _echoing(loader, [], 0)

    @staticmethod
    def uses(echo: Echo, samples: int) -> int:
        if echo._auto:
            raise TypeError("Under Echo('auto') an epoch has no length. Give a fixed factor.")
        return samples * echo._factor // SCALE

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.progress.loaded = False
        try:
            data = next(self._batches)
        except StopIteration:
            self.progress.origin = None
            raise
        except SampleError as error:
            # The kind of error that torch would have raised. The epoch cannot go on without it.
            self._batches = iter(())
            raise error.__cause__ or error from None
        if self.progress.echo.epoch:
            self.progress.origin = None
        return data if self._transfer is None else self._transfer.finish(self._transfer.start(data))

    def resize(self, size: int) -> None:
        self.progress.echo.batch_size = size


def _echoing(loader: Any, samples: Any, seed: int) -> Loader:
    return Loader(
        Stream(lambda: samples),
        loader.batch_size,
        seed=seed,
        last="drop" if loader.drop_last else "keep",
        collate=loader.collate_fn,
        shard=None,
        echo=loader.echo,
    )
