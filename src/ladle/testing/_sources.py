"""Defines `check_source`, which tests a source against the guarantees."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from ladle._checks import whole
from ladle._keys import Ids
from ladle.fetch.workers.kinds import Processes, Workers
from ladle.orders.protocol import PassInfo
from ladle.sources.adapt import as_whole_reader
from ladle.sources.combine.mix import Mix, mix_spec
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream
from ladle.testing._streams import check_stream
from ladle.testing._values import Snapshot, require_same, snapshot
from ladle.testing._verdicts import blaming, broken, is_maker
from ladle.testing._workers import check_workers, loader_on

_ONE_PROCESS = Processes(1)


def check_source(source: Any, *, limit: int = 100, workers: Workers | int = _ONE_PROCESS) -> None:
    """Check that a source keeps Ladle's guarantees, and raise `AssertionError` if it does not.

    The message names the guarantee, the failing case and the likely cause.

    - `source`: anything that a `Loader` takes, or a function or class that makes it. With a
      function or class, two separately built sources are also compared, as after a resume or on a
      second rank.
    - `limit`: how many samples to check. They are evenly spaced, or are a stream's first items.
    - `workers`: the workers to read on, as for a `Loader`. With 0, no worker is started.
    """
    limit = whole("limit", limit, 2)
    first, second = (source(), source()) if is_maker(source) else (source, None)
    if isinstance(first, Stream):
        check_stream(first, second, limit, workers)
        return
    if isinstance(first, Mix) and (streams := mix_spec(first).streams):
        for number, stream in streams.items():
            check_stream(stream, second and mix_spec(second).streams[number], limit, workers)
        if not mix_spec(first).parts:
            return
    wrapped = _wrapped(first)
    ids = _spread(len(wrapped), limit)
    loader = loader_on(workers, wrapped, order=_Chosen(ids))
    with ExitStack() as closing:
        opened = _opened(wrapped, 0, closing)
        expected = _check_reads(opened, ids)
        for part in _datasets(opened):
            _check_length(part)
            if part.traits.bulk and hasattr(part.dataset, "__getitem__"):
                _check_bulk(part, _spread(len(part), limit))
        require_same(
            "Invariance",
            "sample {} differs between two workers",
            "open_worker keeps a part of the data for its worker. Each must be able to read all",
            ids,
            expected,
            _read(_opened(wrapped, 1, closing), ids),
        )
        if second is not None:
            _check_rebuilt(_opened(_wrapped(second), 0, closing), len(wrapped), ids, expected)
    check_workers(loader, ids, expected)


class _Chosen:
    """An order of just some ids, so that workers read nothing else."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = np.array(ids, np.int64)

    def length(self, this_pass: PassInfo) -> int:
        return len(self._ids)

    def ids(self, positions: Ids, this_pass: PassInfo) -> Ids:
        return self._ids[positions]


def _wrapped(source: Any) -> Reader:
    return as_whole_reader(mix_spec(source).joined if isinstance(source, Mix) else source)


def _spread(samples: int, limit: int) -> list[int]:
    count = max(2, min(samples, limit))
    return sorted({(samples - 1) * turn // (count - 1) for turn in range(count)})


def _opened(source: Reader, worker: int, closing: ExitStack) -> Reader:
    cause = "it supposes that it is called only once. Each worker calls it on a shallow copy"
    with blaming("Invariance", f"open_worker({worker})", cause):
        return source.open(worker, closing)


def _datasets(source: Reader) -> Iterator[Dataset]:
    """Return the user's own objects within a source."""
    return (leaf for leaf in source.leaves() if isinstance(leaf, Dataset))


def _read_one(source: Reader, index: int) -> Any:
    cause = "that sample is damaged, __len__ counts too many, or a sample can be read only once"
    with blaming("Coverage", f"reading sample {index} of {len(source)}", cause):
        return source.read(index)


def _read(source: Reader, ids: list[int]) -> list[Any]:
    return [_read_one(source, index) for index in ids]


def _check_reads(source: Reader, ids: list[int]) -> list[Snapshot]:
    samples, expected = [], []
    for index in ids:
        samples.append(_read_one(source, index))
        expected.append(snapshot(samples[-1]))
        if samples[-1] is None:
            cause = "the source hides an error. Let it raise, and pass on_error='skip'"
            raise broken("Loud failure", f"sample {index} is None", cause)
    require_same(
        "Ownership",
        "sample {} changed when later samples were read",
        "the source fills one buffer or container again and again. Return a new one each time",
        ids,
        expected,
        samples,
    )
    require_same(
        "Invariance",
        "sample {} differs when it is read again, in another order",
        "the source is random, changes its data in place, or keeps a cursor. Make a sample follow "
        "from its index alone, and move randomness to `augment`",
        ids,
        expected,
        _read(source, ids[::-1])[::-1],
    )
    return expected


def _check_length(part: Dataset) -> None:
    if (length := len(part.dataset)) != len(part):
        case = f"the length of {part!r} became {length} as it was read"
        raise broken("Coverage", case, "it drops samples as it goes. Filter them beforehand")


def _check_bulk(part: Dataset, ids: list[int]) -> None:
    # Neither sorted nor distinct, as a shuffle or `Weighted` would ask.
    ids = [*ids[1::2], *ids[::-2], ids[0], ids[0]]
    cause = "__getitems__ must return a list with a new sample for each id, repeats too, in order"
    with blaming("Invariance", f"comparing __getitem__ and __getitems__ of {part!r}", cause):
        expected = [snapshot(part.dataset[index]) for index in ids]
        found = list(part.read_many(ids))
    case = f"sample {{}} of {part!r} differs between __getitem__ and __getitems__"
    require_same("Invariance", case, cause, ids, expected, found)


def _check_rebuilt(source: Reader, samples: int, ids: list[int], expected: list[Snapshot]) -> None:
    cause = "it is shuffled, split or sampled without a seed as it is built"
    if len(source) != samples:
        case = f"one build of the source has {samples} samples, and the next has {len(source)}"
        raise broken("Resume", case, cause)
    case = "sample {} differs between two builds of the source"
    require_same("Resume", case, cause, ids, expected, _read(source, ids))
