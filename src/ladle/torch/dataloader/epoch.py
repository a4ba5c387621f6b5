"""One loop over a `DataLoader`. The workers take batches in turn, as torch's do."""

import warnings
from collections import deque
from contextlib import nullcontext, suppress
from typing import Any, Self

from torch._utils import ExceptionWrapper
from torch.utils.data import IterableDataset

from ladle._errors import StateError
from ladle.torch.dataloader.internals import internals_of
from ladle.torch.dataloader.keys import Keys, draw_seed, index_sampler, own_batch_sampler
from ladle.torch.dataloader.progress import Origin, Place, Progress
from ladle.torch.dataloader.reader import DatasetSpec, End
from ladle.torch.dataloader.replay import Generators, sampler_epochs, set_epochs
from ladle.torch.dataloader.snapshots import SELDOM, Snapshot, Tracker, has_state
from ladle.torch.dataloader.state import present_place
from ladle.torch.dataloader.transfer import Delivery
from ladle.torch.dataloader.workers import Failed, InlineWorker, Request, WorkerGroup, wait

# Fixed, since it decides how the workers of an iterable interleave, which a saved echo relies on.
_RAW_SIZE = 16


class Epoch:
    """The iterator of a `DataLoader`. It records each batch that it hands over in `progress`."""

    _place: Place  # after the batches taken so far. `progress` gets it as a batch is returned

    def __init__(self, loader: Any, before: Progress, *, raw: bool = False) -> None:
        """Go on from `before` if that was loaded in mid-epoch, or else begin the epoch after it.

        With `raw`, batches are lists of samples, in order, and none is dropped or moved.
        """
        if loader.timeout and not loader.num_workers:
            raise AssertionError("A DataLoader without workers requires timeout == 0")
        if loader.num_workers and loader.prefetch_factor == 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        self._loader, self._raw, self._batches = loader, raw, own_batch_sampler(loader)
        self._internals = internals_of(loader)
        self._delivery = delivery = None if raw else Delivery.of(loader)
        # Without workers nothing is read ahead, or the dataset's random draws would not be torch's.
        self._stages = delivery is not None and delivery.runs_ahead and loader.num_workers > 0
        self._depth = (loader.prefetch_factor or 2) if loader.num_workers else 0
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._in_order = loader.in_order or raw or not loader.num_workers
        self._persists = loader.persistent_workers and loader.num_workers > 0
        drops = self._batches is not None and self._batches.drop_last
        self._spec = DatasetSpec(
            loader.dataset,
            list if raw else loader.collate_fn,
            loader.batch_sampler is not None,
            (loader.drop_last if self._iterable else drops) and not raw,
            keeps=bool(self._depth and loader.batch_size and not raw),
            ahead=bool(self._depth),
        )
        self._group: WorkerGroup | None = None
        self.progress = Progress()
        # The epochs that the program has given its samplers since the state was loaded.
        now = zip(sampler_epochs(loader), before.epochs, strict=False) if before.loaded else ()
        self._epochs_set = [None if epoch == saved else epoch for epoch, saved in now]
        self.progress.epochs = before.epochs
        self._begin(before, before.loaded)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return length_of_loop(self._loader)

    def __next__(self) -> Any:
        progress = self.progress
        if self._group is not None and self._group.epoch is not progress:
            raise StateError("A newer loop has taken this loader's persistent workers.")
        progress.idle = None, None
        while (found := self._next_request()) is not None:
            worker, request = found
            if request.data is not End:
                return self._hand_over(worker, request)
            self._place = self._place._replace(datasets=self._datasets_after(worker, request))
        self._finish()
        if progress.loaded and not self._raw:
            # The state was saved after the epoch's last batch.
            self._begin(progress, False, self._epochs_set)
            return next(self)
        raise StopIteration

    def resize(self, size: int) -> None:
        """Cut anew the batches that have been asked for, from the samples that were kept."""
        if size == self._batches.batch_size:
            return
        for worker in self._turn:
            worker.recall()
        kept: dict[Request, Any] = {}
        for worker in self._turn:
            kept.update(zip(list(worker.requests), worker.recalled(), strict=False))
        for request in () if self._iterable else reversed(self._asked):
            samples = kept.get(request)
            self._keys.put_back(request.keys, request.positions)
            ready = [(one,) for one in samples] if samples else [None] * len(request.keys)
            self._ready.extendleft(reversed(ready))
        self._batches.batch_size, self.progress.uneven = size, True
        self._asked.clear()
        self._fill()

    def _shutdown_workers(self) -> None:
        """End the workers now. Programs call this method of torch's iterator."""
        if self._group is not None:
            self._asked.clear()
            self._turn.clear()
            self._group.close()
            self.progress = Progress()  # The loader keeps the place where this loop stopped.
            self._group = None

    def _begin(self, before: Progress, resumes: bool, epochs: Any = ()) -> None:
        loader, generators = self._loader, Generators(self._loader)
        set_epochs(loader, epochs)
        self._generators, old = generators, before.place
        marks = [] if resumes else [generators.mark()]
        if not old.in_epoch:
            # A state that is taken while this epoch starts must see none of its draws and reads.
            before.place = present_place(loader, before)._replace(origin=Origin(None, marks * 2))
        # This lets go of the last loop's iterators, whose cleanup must run before new ones do.
        before.idle = None, None
        group = self._internals.group if self._persists else None
        group = group if group is not None and group.close.alive else None
        sampler, datasets = self._snapshots_to_begin_with(old, resumes, group is not None)
        every = 1 if self._depth else SELDOM
        if resumes:
            assert old.origin is not None and old.origin.seed is not None
            seed, marks = old.origin.seed, old.origin.marks
            with generators.at(marks[0]):
                self._keys = Keys(loader, sampler, every)
            place = old
        else:
            self._keys = Keys(loader, sampler, every)
            # Workers that replace the persistent ones of a saved run take their seed, and no draw.
            kept = group.seed if group else before.persistent_seed if self._persists else None
            seed = draw_seed(loader.generator) if kept is None else kept
            if loader.num_workers and kept is None:
                # Torch makes the sampler's iterator twice, which a seeded run may depend on.
                marks, self._keys = [generators.mark()], Keys(loader, sampler, every)
            place = Place(Origin(seed, marks))
        self._marks = marks
        self._start_workers(group, seed)
        self._asked: dict[Request, None] = {}  # in the sampler's order
        self._ready: deque[tuple[Any] | None] = deque()  # for the keys that were put back
        workers = list(self._turn)
        if self._iterable and not place.by_worker:
            place = place._replace(by_worker=(0,) * len(workers))
        self._start_reading(place, datasets, resumes)
        first_sampler = self._keys.snapshot_at(-1)
        self._fill()
        firsts = tuple(worker.first_snapshot() for worker in workers)
        self._place = place._replace(sampler=first_sampler, datasets=firsts)
        # Until a batch is handed over, another loop must be able to resume from the same place.
        self.progress.place = old if resumes else self._place
        self.progress.loaded = self.progress.uneven = resumes

    def _snapshots_to_begin_with(
        self, old: Place, resumes: bool, same_workers: bool
    ) -> tuple[Snapshot | None, list[Snapshot | None]]:
        workers = self._loader.num_workers or 1
        datasets = list(old.datasets) if len(old.datasets) == workers else [None] * workers
        if resumes:
            sampler, *datasets = (
                one and one._replace(pending=True) for one in (old.sampler, *datasets)
            )
            return sampler, datasets
        if self._loader.num_workers and not same_workers:
            datasets = [one if one and one.pending else None for one in datasets]
        sampler, *datasets = (one and one.inherited() for one in (old.sampler, *datasets))
        return sampler, datasets

    def _start_workers(self, group: WorkerGroup | None, seed: int) -> None:
        loader = self._loader
        self._own_dataset: Tracker | None = None
        if not loader.num_workers:
            self._turn: deque[Any] = deque([InlineWorker(self._spec)])
            self._own_dataset = self._turn[0].tracker
            return
        if group is None:
            group = WorkerGroup(loader, self._spec, seed, self._internals.row_bytes)
            self._internals.group = group if self._persists else None
        self._group, self._turn, group.epoch = group, deque(group.workers), self.progress

    def _start_reading(self, place: Place, datasets: list[Snapshot | None], resumes: bool) -> None:
        generators, mark = self._generators, self._marks[-1]
        answers = any(datasets) or has_state(self._spec.dataset)
        for worker, saved in zip(self._turn, datasets, strict=True):
            position = place.by_worker[worker.number] if self._iterable else 0
            # Only a replay sees the old generators. A dataset's own state may set the global ones.
            replays = resumes and self._iterable and (saved is None or saved.at == 0 < position)
            with generators.at(mark) if replays else nullcontext():
                worker.begin(position, saved, answers)
        self._turn.rotate(-place.turn)
        if resumes and not self._iterable:
            # A sampler that has been given its own state has set its own generators.
            restored = self._keys.started and place.sampler and place.sampler.states
            with generators.at(mark, own=not restored):
                self._keys.catch_up(place)

    def _fill(self) -> None:
        for _ in range(self._depth):
            for worker in self._turn:
                if len(worker.requests) < self._depth:
                    self._ask(worker)

    def _ask(self, worker: Any) -> None:
        batches, ready = self._batches, None
        # Programs change the size on the BatchSampler, since torch refuses it on the loader.
        size = _RAW_SIZE if self._raw else None if batches is None else batches.batch_size
        if len(self._marks) == 1:
            self._marks.append(self._generators.mark())
        if self._iterable:
            index: Any = size or self._loader.batch_size or 1
            request = Request([None] * index, (), None)
        else:
            keys, positions = self._keys.take(size or 1)
            if len(keys) < (size if size and self._spec.drop_last else 1):
                # A smaller size may yet make a batch of them.
                self._keys.put_back(keys, positions)
                return
            # The list is copied because `__getitems__` may sort it or empty it.
            index = keys.copy() if size else keys[0]
            if self._ready:
                found = [self._ready.popleft() for _ in keys if self._ready]
                ready = {row: one[0] for row, one in enumerate(found) if one}
            request = Request(keys, positions, ready)
        worker.ask(request, index)
        self._asked[request] = None

    def _next_request(self) -> tuple[Any, Request] | None:
        """Wait for the next batch, and remove its request from those pending."""
        turn = self._turn
        if turn and not turn[0].requests and not self._depth:
            self._ask(turn[0])
        if not self._asked:
            return None
        worker = turn[0]
        if self._group is not None:
            busy = (one for one in turn if one.requests)
            worker = wait([next(busy)] if self._in_order else list(busy), _has_batch)
        request = worker.requests.popleft()
        del self._asked[request]
        worker.delivered += 1
        turn.rotate(-turn.index(worker) - 1)
        if request.data is End:
            turn.pop()
            for later in worker.requests:
                del self._asked[later]
        return worker, request

    def _hand_over(self, worker: Any, request: Request) -> Any:
        progress, data = self.progress, request.data
        self._place = place = self._place_after(worker, request)
        if self._iterable:
            self._check_length(place.steps)
        failed = isinstance(data, (ExceptionWrapper, Failed))
        if self._delivery is not None and not failed:
            try:
                data = self._delivery.deliver(data, request.staged)
            except Exception as error:
                # Like an error in reading, it takes this batch's place, and the epoch can go on.
                data, failed = Failed(error), True
        if self._depth:
            self._ask(worker)
        if self._stages:
            self._stage_next()
        # This comes last, so that a state taken after an interrupt above still has the batch ahead.
        progress.place, progress.loaded = place, False
        if not self._depth and (place.sampler or place.datasets[0]):
            exact = self._keys.tracker.count == place.taken and not place.owed
            progress.idle = _if_stateful(self._keys.tracker, exact), _if_stateful(self._own_dataset)
        return data.reraise() if failed else data

    def _place_after(self, worker: Any, request: Request) -> Place:
        origin, steps, taken, last_key, check, owed, by_worker, turn, sampler, _ = self._place
        datasets, number = self._datasets_after(worker, request), worker.number
        if self._iterable:
            by_worker = (*by_worker[:number], request.reached[0], *by_worker[number + 1 :])
            taken, turn = sum(by_worker), number + 1
        else:
            if request.positions[-1] >= taken:
                taken, last_key, check = request.positions[-1] + 1, request.keys[-1], None
            if owed or not self._in_order:
                waiting = [position for other in self._asked for position in other.positions]
                waiting += self._keys.returned_positions()
                owed = tuple(sorted(position for position in waiting if position < taken))
            sampler = self._keys.snapshot_at(owed[0] if owed else taken)
            # It matters which worker is next only where each has a state.
            turn = number + 1 if datasets[number] else 0
        return Place(
            origin, steps + 1, taken, last_key, check, owed, by_worker, turn, sampler, datasets
        )

    def _datasets_after(self, worker: Any, request: Request) -> tuple[Snapshot | None, ...]:
        datasets, snapshot = self._place.datasets, request.reached[1]
        if snapshot is None:
            return datasets
        return (*datasets[: worker.number], snapshot, *datasets[worker.number + 1 :])

    def _finish(self) -> None:
        """Record that the epoch is over, and end the workers unless they persist."""
        keys, own = self._keys, self._own_dataset
        # The next epoch's workers start from the loader's own dataset, unless these persist.
        datasets = self._place.datasets if self._persists or own is not None else ()
        sampler, *rest = (
            one and one.for_next_epoch()
            for one in (keys.snapshot_at(keys.tracker.count), *datasets)
        )
        self.progress.place = Place(sampler=sampler, datasets=tuple(rest))
        self.progress.idle = _if_stateful(keys.tracker), _if_stateful(own)
        if self._group is not None and self._group is not self._internals.group:
            self._group.close()
        self._group = None
        if self._delivery is not None:
            self._delivery.rest()

    def _stage_next(self) -> None:
        """Start to pin or copy the next batch, if its worker has sent it."""
        worker = next((one for one in self._turn if one.requests), None)
        if worker is None or self._delivery is None:
            return
        # If that worker has died, the wait for its batch will say so.
        with suppress(RuntimeError):
            worker.collect()
        request = worker.requests[0]
        good = request.data is not End and not isinstance(request.data, (ExceptionWrapper, Failed))
        if request.done and good and request.staged is None:
            request.staged = self._delivery.stage(request.data)

    def _check_length(self, steps: int) -> None:
        told = self._loader._IterableDataset_len_called  # noqa: SLF001
        if told is not None and steps > told:
            warnings.warn(
                f"Length of IterableDataset {self._spec.dataset} was reported to be {told}, and it "
                f"has given {steps} batches. Use get_worker_info() to give each worker its part.",
                stacklevel=4,
            )


def length_of_loop(loader: Any) -> int:
    """Return an iterator's `len`. As in torch, that of an iterable raises TypeError."""
    if isinstance(loader.dataset, IterableDataset):
        return len(index_sampler(loader))
    return internals_of(loader).count_steps(loader)


def _if_stateful(tracker: Tracker | None, wanted: bool = True) -> Tracker | None:
    return tracker if wanted and tracker is not None and tracker.stateful else None


def _has_batch(worker: Any) -> bool:
    return bool(worker.requests[0].done)
