"""A sampler's keys for one epoch, from the same generators at the same moments as in torch."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import RandomSampler

_CHUNK = 4096


class Keys:
    """Single keys where the loader cuts the batches, and otherwise whole indices."""

    def __init__(self, loader: Any) -> None:
        self._keys: Iterator[Any]
        if loader.batch_size is None:
            self._keys = iter(loader._index_sampler)
        else:
            # As in torch's BatchSampler, nothing runs before the first key is wanted.
            self._keys = chain.from_iterable(_chunks(loader.sampler))
        self._returned: deque[Any] = deque()

    def take(self, count: int) -> list[Any]:
        if not self._returned:
            return list(islice(self._keys, count))
        keys = [self._returned.popleft() for _ in range(min(count, len(self._returned)))]
        return keys + list(islice(self._keys, count - len(keys)))

    def put_back(self, keys: list[Any]) -> None:
        self._returned.extendleft(reversed(keys))

    def skip(self, count: int) -> list[Any]:
        """Pass over `count` keys. Return a list of the last, or an empty one if too few came."""
        return list(islice(self._keys, count - 1, count))


def _chunks(sampler: Any) -> Iterator[Any]:
    plain = type(sampler) is RandomSampler and not sampler.replacement
    if not plain or sampler.num_samples != len(sampler.data_source):
        yield sampler
        return
    # The same permutation, without a Python int for each sample before the first batch.
    generator, count = sampler.generator, sampler.num_samples
    if generator is None:
        generator = torch.Generator().manual_seed(draw_seed(None))
    order = torch.randperm(count, generator=generator).numpy()
    for start in range(0, count, _CHUNK):
        yield order[start : start + _CHUNK].tolist()
    if sampler.generator is not None:
        # The sampler ends by drawing one more, which the next epoch depends on.
        torch.randperm(count, generator=generator)


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
