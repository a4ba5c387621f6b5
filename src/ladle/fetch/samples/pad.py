"""Defines `Pad`, the collator for samples of unequal size, with its masks and lengths."""

import numbers
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ladle import _warnings
from ladle._assignments import Settings
from ladle._checks import one_of, whole
from ladle.fetch.samples.collate import MOST_AXES, PADDED_LABELS, OwnCollate, pending_warnings
from ladle.fetch.samples.pad_columns import pad_columns
from ladle.fetch.samples.pad_rule import MASK, Padded, Rule, Sizes, spell
from ladle.fetch.samples.pad_samples import pad_samples
from ladle.sources.schema.forms import Forms

_VALUES = (numbers.Number, np.generic, str)
_MOST_LENGTH = 100_000_000


class Padding(NamedTuple):
    """The pipeline's view of a `Pad`: a function for samples, one for columns, and their rule."""

    of_rows: Callable[[Forms, Sequence[Any]], Any]
    of_columns: Callable[[Any], Any]
    rule: Rule


class Pad(Settings, OwnCollate):
    """A `collate` that pads each sequence to the longest in its field, or to a fixed length.

    Arrays, tensors and lists of numbers count as sequences. Everything else is collated as by
    default. For example, `Pad({"input_ids": 1, "labels": -100}, mask=True)` pads tokenised text.

    `value`, `length` and `axis` may each be a dict by field. A field that the dict leaves out gets
    the default. The fields of a tuple are 0, 1 and so on.

    - `value`: the value to pad with. In a dict, `None` leaves a field unpadded.
    - `length`: a fixed length to pad to, or one length for each padded axis. A longer sample is an
      error. By default, the longest sequence in the batch decides.
    - `axis`: the axis of a sample to pad along, or a tuple of axes.
    - `side`: whether the padding goes on the `"right"` or on the `"left"`.
    - `multiple_of`: the padded length is rounded up to a multiple of this number.
    - `mask`: `True` adds a boolean mask, which is true at the real values. A list of fields adds a
      mask for each. Name a nested field as error messages do: `"sample[1]['boxes']"`.
    - `lengths`: `True` adds each row's length before padding. A list of fields works as for `mask`.

    A dict batch gets the keys `"attention_mask"` and `"lengths"`, or `"<field>_mask"` and
    `"<field>_lengths"` for listed fields. Any other batch becomes a tuple that ends with the masks
    and then the lengths.
    """

    # These defaults also serve a `Pad` that was pickled before it had these attributes.
    _length: Any = None
    _axis: Any = 0
    _lengths: bool | list[Any] = False
    # Whether it has warned of its labels, and whether it has left that warning to a loader.
    _warned = _told_loader = False

    def __init__(
        self,
        value: Any = 0,
        *,
        length: int | Sequence[int | None] | Mapping[Any, Any] | None = None,
        axis: int | Sequence[int] | Mapping[Any, Any] = 0,
        side: Literal["right", "left"] = "right",
        multiple_of: int = 1,
        mask: bool | Sequence[Any] = False,
        lengths: bool | Sequence[Any] = False,
    ) -> None:
        self._value = _by_field(value, _checked_value, 0)
        if self._value is None:
            raise TypeError("value is None, which would pad nothing. Give a number.")
        self._length = _by_field(length, _checked_length, None)
        self._axis = _by_field(axis, _checked_axis, 0)
        self._side = one_of("side", side, ("right", "left"))
        self._multiple_of = whole("multiple_of", multiple_of, most=_MOST_LENGTH)
        self._mask, self._lengths = (
            _checked_fields("mask", mask),
            _checked_fields("lengths", lengths),
        )
        if not isinstance(self._length, dict) and not isinstance(self._axis, dict):
            _ = self._rule.fixed  # Refuses lengths that do not pair up with the axes.

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._of_rows(None, samples)

    @cached_property
    def _rule(self) -> Rule:
        return Rule(self._value, self._length, self._axis, self._side == "left", self._multiple_of)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name != "_rule"}

    @property
    def _padding(self) -> Padding:
        return Padding(self._of_rows, self._of_columns, self._rule)

    def _of_rows(self, forms: Forms, samples: Sequence[Any]) -> Any:
        if len(samples) == 0:
            raise ValueError("Pad was given no samples. Pass at least one.")
        padded: Padded = {}
        return self._finished(pad_samples(samples, forms, self._rule, padded), padded)

    def _of_columns(self, data: Any) -> Any:
        padded: Padded = {}
        return self._finished(pad_columns(data, self._rule, padded), padded)

    def _finished(self, batch: Any, padded: Padded) -> Any:
        """Check the labels, and add the masks and the lengths."""
        for rule in padded:
            if rule.trains_on_padding and not self._warned:
                self._check_labels(rule, *padded[rule])
        if not (self._mask or self._lengths):
            return batch
        chosen = _chosen("mask", self._mask, MASK, padded)
        masks = {name: _mask(rule, *padded[rule]) for name, rule in chosen.items()}
        lengths = {}
        if self._lengths:
            chosen = _chosen("lengths", self._lengths, "lengths", padded)
            lengths = {name: _lengths(rule, padded[rule][1]) for name, rule in chosen.items()}
        if not isinstance(batch, MutableMapping):
            own = batch if type(batch) is tuple else [batch]
            return (*own, *masks.values(), *lengths.values())
        for name, mask in masks.items():
            # A tokenizer's own mask stays, since it may hide more than the padding.
            batch.setdefault(name, mask)
        for name, sizes in lengths.items():
            if batch.setdefault(name, sizes) is not sizes:
                raise ValueError(
                    f"lengths would add the key {name!r}, which the samples have already. Rename "
                    "it in `prepare`, or change lengths=."
                )
        return batch

    def _check_labels(self, rule: Rule, batch: NDArray[Any], sizes: Sequence[Sizes]) -> None:
        pending = pending_warnings.get()
        if batch.dtype.kind not in "iu" or (pending is None and self._told_loader):
            return
        if pending is not None and PADDED_LABELS in pending:
            return
        for axis, own in zip(rule.axes, sizes, strict=True):
            shortest = min(own) if isinstance(own, list) else own.item(own.argmin())
            if batch.size and shortest < batch.shape[1:][axis]:
                break
        else:
            return
        remedy: Any = -100
        for name in reversed(rule.path):
            remedy = {name: remedy}
        message = (
            f"Pad fills {rule} with {rule.value!r}, which a loss takes for a real token or class, "
            f"so the model would learn to predict padding. Give the labels the ignore index, as "
            f"in Pad({remedy}). Fields that the dict leaves out are padded with 0."
        )
        if pending is None:
            _warnings.warn(message)
            self._warned = True
        else:
            pending[PADDED_LABELS], self._told_loader = message, True

    def __repr__(self) -> str:
        given = {"length": self._length, "axis": self._axis, "lengths": self._lengths}
        more = "".join(f", {name}={own!r}" for name, own in given.items() if own)
        return (
            f"Pad({self._value!r}, side={self._side!r}, multiple_of={self._multiple_of}, "
            f"mask={self._mask!r}{more})"
        )


def padding_of(pad: Pad) -> Padding:
    return pad._padding  # noqa: SLF001


def varying_axes(pad: Pad) -> int:
    """Count the leading axes of a sample, up to the last one that `pad` may lengthen."""

    def count(axis: Any) -> int:
        if isinstance(axis, (dict, tuple)):
            return max(map(count, axis.values() if isinstance(axis, dict) else axis))
        return MOST_AXES if axis < 0 else int(axis) + 1

    return count(pad._axis)  # noqa: SLF001


def _chosen(argument: str, fields: bool | list[Any], key: str, padded: Padded) -> dict[str, Rule]:
    """Return the name of each mask, or of each array of lengths, and the rule of its field."""
    rules = {rule.path: rule for rule in padded}
    if fields is True:
        paths = {key: ("input_ids",) if ("input_ids",) in rules else next(iter(rules), ())}
    else:
        named = [(field,) for field in fields or ()]
        if not all(path in rules for path in named):
            spelled = {(spell(path),): path for path in rules}
            named = [path if path in rules else spelled.get(path, path) for path in named]
        paths = {f"{'.'.join(map(str, path))}_{argument}": path for path in named}
    try:
        return {name: rules[path] for name, path in paths.items()}
    except KeyError as error:
        raise ValueError(
            f"{argument} is {fields!r}, and {spell(error.args[0])} is not a padded sequence. Those "
            f"are: {', '.join(map(spell, rules)) or 'none'}."
        ) from None


def _mask(rule: Rule, batch: NDArray[Any], sizes: Sequence[Sizes]) -> NDArray[np.bool_]:
    """Return where the real values lie. It has the rows and the padded axes, in their order."""
    if rule.first_axis:
        return _real(sizes[0], batch.shape[1], rule.left)
    along = dict(zip(rule.axes_in(batch.shape[1:]), sizes, strict=True))
    mask = np.ones(len(batch), bool)
    for axis in sorted(along):
        real = _real(along[axis], batch.shape[axis + 1], rule.left)
        mask = mask[..., None] & np.expand_dims(real, tuple(range(1, mask.ndim)))
    return mask


def _real(sizes: Sizes, width: int, left: bool) -> NDArray[np.bool_]:
    steps = np.arange(width, dtype=np.int32)
    return (steps[::-1].copy() if left else steps) < np.array(sizes, np.int32)[:, None]


def _lengths(rule: Rule, sizes: Sequence[Sizes]) -> NDArray[np.int64]:
    if isinstance(rule.axis, tuple):
        return np.array(sizes, np.int64).T.copy()
    return np.array(sizes[0], np.int64)


def _by_field(given: Any, checked: Callable[[Any], Any], default: Any) -> Any:
    if isinstance(given, Mapping):
        return {field: _by_field(own, checked, default) for field, own in given.items()} or default
    return checked(given)


def _checked_value(value: Any) -> Any:
    if value is not None and not isinstance(value, _VALUES):
        raise TypeError(
            f"value is {value!r}. Give a number, or a dict of them by field, such as "
            "{'labels': -100}, or {1: -100} for a tuple."
        )
    return value


def _checked_length(length: Any) -> Any:
    def one(own: Any) -> int | None:
        return None if own is None else whole("length", own, most=_MOST_LENGTH)

    return tuple(map(one, length)) if isinstance(length, (tuple, list)) else one(length)


def _checked_axis(axis: Any) -> int | tuple[int, ...]:
    if not isinstance(axis, (tuple, list)):
        return whole("axis", axis, -MOST_AXES, MOST_AXES - 1)
    axes = tuple(whole("axis", own, -MOST_AXES, MOST_AXES - 1) for own in axis)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis is {axis!r:.80}. Name at least one axis, and each once.")
    return axes


def _checked_fields(argument: str, fields: Any) -> bool | list[Any]:
    if not isinstance(fields, (bool, list, tuple)):
        hint = " For a fixed length, use length=." if argument == "lengths" else ""
        raise TypeError(f"{argument} is {fields!r:.80}. Use True, False or a list of fields.{hint}")
    return fields if isinstance(fields, bool) else list(fields)
