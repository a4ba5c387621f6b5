"""One loop over a `DataLoader`. The workers take batches in turn, as torch's do."""

import warnings
from collections import deque
from contextlib import nullcontext
from typing import Any, Self

from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset

from ladle._errors import StateError
from ladle.torch._data.keys import Keys, draw_seed
from ladle.torch._data.reader import End, Job
from ladle.torch._data.replay import Generators
from ladle.torch._data.state import Origin, Place, Progress, checksum
from ladle.torch._data.transfer import Transfer
from ladle.torch._data.workers import Crew, Failed, OwnThread, Request, wait

# Fixed, since it decides how the workers of an iterable interleave, which a saved echo relies on.
_RAW_SIZE = 16


class Epoch:
    def __init__(self, loader: Any, resumed: Progress | None, *, raw: bool = False) -> None:
        """With `raw`, batches are lists of samples, and none is dropped or moved."""
        if loader.timeout and not loader.num_workers:
            raise AssertionError("A DataLoader without workers requires timeout == 0")
        if loader.num_workers and loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._loader, self._size = loader, _RAW_SIZE if raw else loader.batch_size
        self._transfer = None if raw else Transfer.of(loader)
        self._stages = self._transfer is not None and self._transfer.runs_ahead
        self._depth = (loader.prefetch_factor or 2) if loader.num_workers else int(self._stages)
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._job = Job(
            loader.dataset,
            list if raw else loader.collate_fn,
            loader.batch_sampler is not None,
            loader.drop_last and not raw,
            keeps=bool(self._depth and self._size and not raw),
        )
        self._generators, self._raw = Generators(loader), raw
        self._crew: Crew | None = None
        self.progress = Progress()
        self._begin(resumed)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._crew is not None and self._crew.epoch is not self.progress:
            raise StateError("A newer loop has taken this loader's persistent workers.")
        while (found := self._next_request()) is not None:
            hand, request = found
            if request.data is not End:
                return self._hand_over(hand, request)
        if self.progress.loaded and not self._raw:
            # The state was saved after the epoch's last batch.
            self._begin(None)
            return next(self)
        self.progress.origin = None
        if self._crew is not None and self._crew is not self._loader._crew:
            self._crew.close()
        self._crew = None
        raise StopIteration

    def resize(self, size: int) -> None:
        """Cut anew the batches that have been asked for, from the samples that were kept."""
        if size == self._size:
            return
        for hand in self._turn:
            hand.recall()
        kept: dict[Request, Any] = {}
        for hand in self._turn:
            kept.update(zip(list(hand.requests), hand.recalled(), strict=False))
        for request in () if self._iterable else reversed(self._asked):
            samples = kept.get(request)
            self._keys.put_back(request.keys)
            ready = [(one,) for one in samples] if samples else [None] * len(request.keys)
            self._ready.extendleft(reversed(ready))
        self._size = size
        self._asked.clear()
        self._fill()

    def _begin(self, resumed: Progress | None) -> None:
        loader, generators, progress = self._loader, self._generators, self.progress
        persists = loader.persistent_workers and loader.num_workers > 0
        crew = loader._crew if persists and loader._crew and loader._crew.close.alive else None
        origin, progress.loaded = resumed and resumed.origin, resumed is not None
        progress.place, progress.last_key = resumed.place if resumed else Place(), None
        marks = [] if origin else [generators.mark()]
        with generators.at(origin.marks[0]) if origin else nullcontext():
            self._keys = Keys(loader)
        seed = origin.seed if origin else crew.seed if crew else draw_seed(loader.generator)
        if loader.num_workers and not (origin or crew):
            # Torch makes the sampler's iterator twice, which a seeded run may depend on.
            marks, self._keys = [generators.mark()], Keys(loader)
        progress.origin = origin or Origin(seed, marks)
        self._hire(crew, seed, persists)
        self._asked: dict[Request, None] = {}  # in the sampler's order
        self._ready: deque[tuple[Any] | None] = deque()  # for the keys that were put back
        place = progress.place
        with generators.at(origin.marks[-1]) if origin else nullcontext():
            place.by_worker = place.by_worker or [0] * len(self._turn) * self._iterable
            for hand in self._turn:
                hand.begin(place.by_worker[hand.number] if self._iterable else 0)
            self._turn.rotate(-place.turn)
            if origin and not self._iterable:
                self._catch_up()
        self._fill()

    def _hire(self, crew: Crew | None, seed: int, persists: bool) -> None:
        loader = self._loader
        if not loader.num_workers:
            self._turn: deque[Any] = deque([OwnThread(self._job)])
            return
        if crew is None:
            crew = Crew(loader, self._job, seed)
            loader._crew = crew if persists else None
        self._crew, self._turn, crew.epoch = crew, deque(crew.workers), self.progress

    def _catch_up(self) -> None:
        place = self.progress.place
        if not place.taken:
            self._keys.put_back(self._keys.take(1))
        elif list(map(checksum, self._keys.skip(place.taken))) != [place.check]:
            raise StateError(
                f"The sampler does not give the {place.taken} keys that it gave before the state "
                "was saved. Build it as it was, and let it draw all its randomness as it begins, "
                "or from a generator of its own."
            )

    def _fill(self) -> None:
        for _ in range(self._depth):
            for hand in self._turn:
                if len(hand.requests) < self._depth:
                    self._ask(hand)

    def _ask(self, hand: Any) -> None:
        size, origin, ready = self._size, self.progress.origin, None
        if origin is not None and len(origin.marks) == 1:
            origin.marks.append(self._generators.mark())
        if self._iterable:
            keys, index = [None] * (size or 1), size or 1
        else:
            keys = self._keys.take(size or 1)
            if len(keys) < (size if self._job.drop_last else 1):
                # A smaller size may yet make a batch of them.
                self._keys.put_back(keys)
                return
            index = keys if size else keys[0]
            if self._ready:
                found = [self._ready.popleft() for _ in keys if self._ready]
                ready = {row: one[0] for row, one in enumerate(found) if one}
        request = Request(keys, ready)
        hand.ask(request, index)
        self._asked[request] = None

    def _next_request(self) -> tuple[Any, Request] | None:
        """Wait for the next batch, and take it off the books."""
        turn = self._turn
        if turn and not turn[0].requests and not self._depth:
            self._ask(turn[0])
        if not self._asked:
            return None
        hand = turn[0]
        if self._crew is not None:
            busy = (one for one in turn if one.requests)
            hand = wait([next(busy)] if self._loader.in_order else list(busy), _has_batch)
        request = hand.requests.popleft()
        del self._asked[request]
        hand.delivered += 1
        turn.rotate(-turn.index(hand) - 1)
        if request.data is End:
            turn.pop()
            for later in hand.requests:
                del self._asked[later]
        return hand, request

    def _hand_over(self, hand: Any, request: Request) -> Any:
        progress, place, data = self.progress, self.progress.place, request.data
        progress.loaded = False
        place.steps += 1
        if self._iterable:
            place.taken += request.count
            place.by_worker[hand.number] += request.count
            place.turn = hand.number + 1
            self._check_length(place.steps)
        else:
            place.taken += len(request.keys)
            progress.last_key = request.keys[-1]
        failed = isinstance(data, (ExceptionWrapper, Failed))
        if self._transfer is not None and not failed:
            data = self._transfer.finish(request.staged or self._transfer.start(data))
        if self._depth:
            self._ask(hand)
        if self._stages:
            self._stage_next()
        return data.reraise() if failed else data

    def _stage_next(self) -> None:
        hand = self._turn[0]
        hand.collect()
        if self._transfer is not None and hand.requests and (request := hand.requests[0]).done:
            good = request.data is not End and not isinstance(
                request.data, (ExceptionWrapper, Failed)
            )
            if good and request.staged is None:
                request.staged = self._transfer.start(request.data)

    def _check_length(self, steps: int) -> None:
        told = self._loader._IterableDataset_len_called
        if told is not None and steps > told:
            warnings.warn(
                f"Length of IterableDataset {self._job.dataset} was reported to be {told}, and it "
                f"has given {steps} batches. Use get_worker_info() to give each worker its part.",
                stacklevel=4,
            )


def _has_batch(worker: Any) -> bool:
    return bool(worker.requests[0].done)
