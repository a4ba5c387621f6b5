"""Validates the sources and the weights of a `Mix`, and formats the weights for display."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ladle.orders import per_sample
from ladle.orders.mixture import Proportions, as_proportions
from ladle.sources.adapt import as_reader
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream, labelled


def spelled_weights(names: Sequence[str] | None, shares: Sequence[int]) -> Any:
    """Return whole-number proportions as `Mix.weights` shows them."""
    total = sum(shares)
    weights = tuple(share / total for share in shares)
    return weights if names is None else _Weights(zip(names, weights, strict=True))


def weights_as_text(names: Sequence[str] | None, shares: Sequence[int], digits: int = 3) -> str:
    texts = [f"{weight:.{digits}g}" for weight in spelled_weights(None, shares)]
    if names is None:
        return f"[{', '.join(texts)}]"
    return f"{{{', '.join(f'{name!r}: {text}' for name, text in zip(names, texts, strict=True))}}}"


class _Weights(dict[str, float]):
    """The weights by name. It refuses changes, since the mix would never see them."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "The weights of a Mix are set all at once. Assign a dict, as in "
            "mix.weights = mix.weights | {name: 0}."
        )

    __setitem__ = __delitem__ = update = pop = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def checked_sources(sources: Any) -> tuple[tuple[str, ...] | None, list[Reader | Stream]]:
    if not isinstance(sources, (Mapping, list, tuple)) or not sources:
        raise TypeError(
            f"Mix takes a list of sources, or a dict of them by name, not {sources!r:.80}."
        )
    names = None
    if isinstance(sources, Mapping):
        for name in sources:
            if not isinstance(name, str):
                raise TypeError(f"A source's name is {name!r:.80}. Name each source with a string.")
        # A state holds plain strings, and NumPy's or an enum's are subclasses.
        names, sources = tuple(map(str.__str__, sources)), list(sources.values())
    checked: list[Reader | Stream] = []
    for key, source in zip(names or range(len(sources)), sources, strict=True):
        label = f"sources[{key!r}]"
        if isinstance(source, Stream):
            checked.append(labelled(source, label))
        elif len(reader := as_reader(source, label)):
            checked.append(reader)
        else:
            raise ValueError(f"{label} is empty. Leave it out of the Mix.")
    return names, checked


def checked_weights(weights: Any, names: tuple[str, ...] | None, count: int) -> Proportions:
    """Return the weights of `count` sources as whole numbers, in the order of the sources."""
    checked = _listed_weights(weights, count) if names is None else _by_name(weights, names)
    if not any(checked):
        raise ValueError("All the weights are 0. Give at least one source a weight above 0.")
    return as_proportions(checked)


def _listed_weights(weights: Any, count: int) -> list[float]:
    if isinstance(weights, Mapping):
        raise TypeError(
            f"weights is {weights!r:.200}, and the sources have no names. Give both as lists, or "
            "both as dicts."
        )
    if np.shape(weights) != (count,):
        raise ValueError(
            f"weights is {weights!r}. Give one number for each of the {count} sources."
        )
    checked: list[float] = per_sample.numbers("weights", weights, least=0).tolist()
    return checked


def _by_name(weights: Any, names: tuple[str, ...]) -> list[float]:
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights is {weights!r:.200}, and the sources have names. Give a dict with a weight "
            f"for each of {list(names)}."
        )
    faults = []
    if unknown := [name for name in weights if name not in names]:
        faults.append(f"has the unknown name(s) {unknown}")
    if missing := [name for name in names if name not in weights]:
        faults.append(f"lacks {missing}")
    if faults:
        raise ValueError(
            f"weights {' and '.join(faults)}. Give a weight for each of {list(names)}, and 0 to "
            "pause a source."
        )
    return [_weight(name, weights[name]) for name in names]


def _weight(name: str, weight: Any) -> float:
    rule = f"weights[{name!r}] is {weight!r:.80}. Give a finite number of 0 or more."
    if isinstance(weight, (str, bytes)) or np.ndim(weight) or not hasattr(weight, "__float__"):
        raise TypeError(rule)
    if not 0 <= (number := float(weight)) < math.inf:
        raise ValueError(rule)
    return number
