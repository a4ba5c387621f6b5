"""Saves and restores the generators that a sampler may draw from, so that it can be run again."""

import base64
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# The states of the global generators, and then those of the loader's and the samplers' own.
Mark = tuple[Any, Any, Any, list[Any]]


def samplers(loader: Any) -> list[Any]:
    """Return the batch sampler, the sampler, and any that they wrap."""
    found: list[Any] = []
    for sampler in (loader.batch_sampler, loader.sampler):
        while sampler is not None and not any(sampler is known for known in found):
            found.append(sampler)
            sampler = getattr(sampler, "sampler", None)
    return found


def sampler_epochs(loader: Any) -> list[int | None]:
    epochs = (getattr(sampler, "epoch", None) for sampler in samplers(loader))
    return [epoch if isinstance(epoch, int) else None for epoch in epochs]


def set_epochs(loader: Any, epochs: list[int | None]) -> None:
    for sampler, epoch in zip(samplers(loader), epochs, strict=False):
        if epoch is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


class Generators:
    """The global generators, the loader's, and those that are attributes of its samplers."""

    def __init__(self, loader: Any) -> None:
        self._of_loader = int(loader.generator is not None)
        owned = (value for sampler in samplers(loader) for value in _attributes(sampler))
        kinds = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
        found = (one for one in (loader.generator, *owned) if isinstance(one, kinds))
        self._own = list({id(one): one for one in found}.values())

    def mark(self) -> Mark:
        return (*map(_get, _GLOBALS), list(map(_get, self._own)))  # type: ignore[return-value]

    def check(self, mark: Mark) -> None:
        if len(mark[3]) != len(self._own):
            raise ValueError(
                f"it has {len(mark[3])} random generators, and this loader {len(self._own)}."
            )

    def restore_own(self, mark: Mark) -> None:
        # A sampler that has a state may make its generators late, and restores them itself.
        own = self._own if len(mark[3]) == len(self._own) else self._own[: self._of_loader]
        for generator, saved in zip(own, mark[3], strict=False):
            _set(generator, saved)

    @contextmanager
    def at(self, mark: Mark, *, own: bool = True) -> Iterator[None]:
        """Set the generators to a saved mark. The global ones are restored when the block ends."""
        now = list(map(_get, _GLOBALS))
        try:
            if own:
                self.restore_own(mark)
            for generator, saved in zip(_GLOBALS, mark, strict=False):
                _set(generator, saved)
            yield
        finally:
            for generator, saved in zip(_GLOBALS, now, strict=True):
                _set(generator, saved)


_GLOBALS = torch.default_generator, random, np.random


def _attributes(sampler: Any) -> list[Any]:
    return [value for _, value in sorted(getattr(sampler, "__dict__", {}).items())]


def _get(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state(legacy=False)


def _set(generator: Any, saved: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(saved))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    elif hasattr(generator, "setstate"):
        generator.setstate((saved[0], tuple(saved[1]), saved[2]))
    else:
        generator.set_state(saved)


def to_json(node: Any) -> Any:
    if isinstance(node, np.ndarray):
        return {"dtype": node.dtype.str, "base64": base64.b64encode(node.tobytes()).decode()}
    if isinstance(node, dict):
        return {key: to_json(value) for key, value in node.items()}
    return list(map(to_json, node)) if isinstance(node, (tuple, list)) else node


def from_json(node: Any) -> Any:
    if isinstance(node, dict) and "base64" in node:
        return np.frombuffer(base64.b64decode(node["base64"], validate=True), node["dtype"])
    if isinstance(node, dict):
        return {key: from_json(value) for key, value in node.items()}
    return list(map(from_json, node)) if isinstance(node, list) else node
