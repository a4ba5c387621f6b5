"""Echo for a `DataLoader`: its samples are a stream, which a `Loader` reuses and collates."""

from typing import Any, Self

from ladle._errors import SampleError
from ladle.loader import Loader
from ladle.plan.echo import SCALE, Echo, echo_spec
from ladle.sources.stream import Stream
from ladle.torch.dataloader.epoch import Epoch, length_of_loop
from ladle.torch.dataloader.progress import Place, Progress
from ladle.torch.dataloader.state import load_place, save_place
from ladle.torch.dataloader.transfer import Delivery


class _Samples:
    """An epoch's samples, one by one, with a state that can resume at any sample."""

    _samples: list[Any]  # the list that the epoch gave last
    _place: Place  # before that list
    _used: int

    def __init__(self, loader: Any, before: Progress) -> None:
        self._loader = loader
        self.epoch = None if before.loaded else Epoch(loader, before, raw=True)
        self.first = (before if self.epoch is None else self.epoch.progress).place
        self._ended = Progress()
        self._start(self.first, 0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.epoch is None:
            resumed = Progress(self._place)
            resumed.loaded = True
            self.epoch = Epoch(self._loader, resumed, raw=True)
        while self._used >= len(self._samples):
            if not self.epoch.progress.place.in_epoch:
                raise StopIteration
            self._used -= len(self._samples)
            self._place, self._samples = self.epoch.progress.place, []
            try:
                self._samples = next(self.epoch)
            except StopIteration:
                self._ended = self.epoch.progress
                raise
        self._used += 1
        return self._samples[self._used - 1]

    def ended(self) -> Progress:
        """Return the progress after the epoch's last sample."""
        return self._ended

    def state_dict(self) -> dict[str, Any]:
        return {"place": save_place(self._place), "used": self._used}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = None
        self._start(load_place(state["place"])._replace(origin=self.first.origin), state["used"])

    def _start(self, place: Place, used: int) -> None:
        self._place, self._used, self._samples = place, used, []


class EchoedEpoch:
    """The iterator of a `DataLoader` with `echo`. Its progress keeps the epoch's first place."""

    def __init__(self, loader: Any, before: Progress) -> None:
        self._loader, self._delivery = loader, Delivery.of(loader)
        self._samples = samples = _Samples(loader, before)
        assert samples.first.origin is not None and samples.first.origin.seed is not None
        echoing = _echoing(loader, samples, samples.first.origin.seed)
        if before.loaded:
            echoing.load_state_dict(before.saved_echo())
            echoing.batch_size = loader.batch_size
        self.progress = Progress(samples.first)
        self.progress.echo, self.progress.loaded = echoing, before.loaded
        self.progress.after_echo, self._batches = samples.ended, iter(echoing)

    @staticmethod
    def check(loader: Any) -> None:
        """Refuse a buffer that is too small for the batch."""
        _echoing(loader, [], 0)

    @staticmethod
    def uses(echo: Echo, samples: int) -> int:
        if echo_spec(echo).auto:
            raise TypeError("Under Echo('auto') an epoch has no length. Give a fixed factor.")
        return samples * echo_spec(echo).factor // SCALE

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return length_of_loop(self._loader)

    def __next__(self) -> Any:
        self.progress.loaded = False
        try:
            data = next(self._batches)
        except StopIteration:
            self._finish()
            raise
        except SampleError as error:
            # The kind of error that torch would have raised. The epoch cannot go on without it.
            self._batches = iter(())
            raise error.__cause__ or error from None
        if self.progress.echo.epoch:
            self._finish()
        return data if self._delivery is None else self._delivery.deliver(data)

    def resize(self, size: int) -> None:
        self.progress.echo.batch_size = size

    def _shutdown_workers(self) -> None:
        """End the workers now. Programs call this method of torch's iterator."""
        if self._samples.epoch is not None and self._loader.num_workers:
            self._samples.epoch._shutdown_workers()  # noqa: SLF001
            self._batches, self.progress = iter(()), Progress()

    def _finish(self) -> None:
        ended = self._samples.ended()
        self.progress.place, self.progress.idle = ended.place, ended.idle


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
