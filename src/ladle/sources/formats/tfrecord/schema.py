"""Chooses how each feature is read, from what the files hold and what the user asks for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ladle._casts import exact_array
from ladle._checks import one_of, whole
from ladle.sources.formats.tfrecord.fallback import (
    BYTES,
    CONTEXT,
    FLOATS,
    INTS,
    NO_KIND,
    PAYLOAD,
    RAW,
    SEQUENCE,
)
from ladle.sources.formats.tfrecord.indexing import MOST_FEATURES, FeatureCounts, Survey
from ladle.sources.schema.whole_column import MissingColumn

Shape = tuple[int | None, ...]

KINDS = {BYTES: "bytes", FLOATS: "floats", INTS: "integers", RAW: "bytes"}
STORED = {FLOATS: np.dtype("<f4"), INTS: np.dtype("<i8")}

_OPTIONS = ("shape", "dtype", "default", "decode")
_SHOWN = 20


class FeatureSpec(NamedTuple):
    """How one feature is read into a column.

    Attributes:
        dtype: a NumPy dtype, or `bytes` or `str`.
        shape: the shape of one Feature's values. A first axis of None has any length.
        steps: for a sequence, the number of Features in each record, or None if it varies.
        fill: a 1-tuple with the value for a missing Feature. If empty, a missing one is an error.
        image: the shape to which the bytes are decoded.
        pixel_type: for an image, the dtype that is to hold its stored values. None gives uint8.
    """

    section: int
    name: str
    kind: int
    dtype: Any
    shape: Shape
    steps: int | None = None
    fill: tuple[Any, ...] = ()
    image: Shape | None = None
    pixel_type: Any = None


WHOLE_RECORD = FeatureSpec(CONTEXT, "", PAYLOAD, bytes, ())


def requested(features: Any) -> dict[str, Mapping[str, Any]] | None:
    """Check the outline of a user's `features`, before any file is read."""
    if features is None:
        return None
    if isinstance(features, (list, tuple)):
        features = {name: {} for name in features}
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise TypeError(
            f"features is {features!r}. Give a list of names, a dict of options by name, or bytes."
        )
    if not features:
        raise ValueError("features is empty. Name a feature, or leave it out to get all.")
    for name, options in features.items():
        if not isinstance(options, Mapping):
            raise TypeError(
                f"features[{name!r}] is {options!r}. Give a dict with any of {_listed(_OPTIONS)}, "
                "as in {'shape': (3,), 'dtype': 'float32'}."
            )
        for option in options:
            one_of(f"An option of the feature {name!r}", option, _OPTIONS)
    return dict(features)


def forms(asked: dict[str, Mapping[str, Any]] | None, survey: Survey) -> dict[str, FeatureSpec]:
    """Return the form of each column, by its name in a sample."""
    if len(survey.tallies) > MOST_FEATURES:
        raise ValueError(
            f"These records have more than {MOST_FEATURES:,} names of features, which is the "
            "limit. Pass features=bytes, and parse each record in `prepare`."
        )
    found = {}
    for section, name in sorted(survey.tallies):
        found[f"feature_lists/{name}" if name in found else name] = section, name
    chosen = {}
    for name, options in (asked or {name: {} for name in found}).items():
        if name not in found and survey.records and "default" not in options:
            raise MissingColumn(
                f"No record has the feature {name!r}. Use one of {_listed(found)}, "
                "or give it a default."
            )
        key = found.get(name, (CONTEXT, name))
        try:
            chosen[name] = _form(*key, survey.tallies.get(key, FeatureCounts(gaps=1)), options)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"For the feature {name!r}: {error}") from None
    return chosen


def cast(values: Any, dtype: np.dtype[Any]) -> Any:
    """Return numbers as `dtype`, or None if that would do more than round a float."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            same = np.isinf(result) == np.isinf(values)
        else:
            same = (result == values) & (result.astype(values.dtype) == values)
    return result if same.all() else None


def _form(section: int, name: str, tally: FeatureCounts, options: Mapping[str, Any]) -> FeatureSpec:
    decode = options.get("decode")
    if decode is not None:
        one_of("decode", decode, ("raw", "image"))
    dtype = None if options.get("dtype") is None else _dtype(options["dtype"])
    shape = None if options.get("shape") is None else _shape(options["shape"])
    required = dtype is not None or shape is not None or decode is not None
    kind = _kind(tally, decode, dtype, options.get("default"))

    steps = tally.most_steps if tally.fewest_steps == tally.most_steps else None
    if section == SEQUENCE and shape is not None:
        if not shape:
            raise ValueError("it is a sequence, so its shape starts with the steps. Use (None,).")
        steps, shape = shape[0], shape[1:]
    if decode == "image":
        return _image(FeatureSpec(section, name, BYTES, bytes, (), steps), dtype, shape, options)
    if shape is None:
        count = None if kind == RAW or tally.low < tally.high else tally.high
        shape = () if count in (1, -1) else (count or None,)
        if kind != RAW and tally.high < 0 and options.get("default") is not None:
            shape = np.shape(options["default"])
    if None in shape[1:] or (kind == BYTES and len(shape) > 1):
        raise ValueError(
            f"the values of a Feature cannot take the shape {shape}. "
            "Only the first axis may be None, and bytes have only one."
        )
    if dtype is None:
        dtype = bytes if kind == BYTES else np.dtype(np.uint8) if kind == RAW else STORED[kind]
    form = FeatureSpec(section, name, kind, dtype, shape, steps)
    if "default" in options:
        return form._replace(fill=(_default(form, options["default"]),))
    if None in shape:
        return form._replace(fill=(_default(form, []),))
    if required or not tally.gaps:
        return form
    if kind == BYTES:
        return form._replace(fill=(None,))
    form = form._replace(dtype=np.dtype(np.float64) if kind == INTS else dtype)
    return form._replace(fill=(_default(form, np.nan),))


def _kind(tally: FeatureCounts, decode: str | None, dtype: Any, default: Any) -> int:
    """Choose bytes, floats or ints: the commonest kind among those that can give `dtype`."""
    votes = dict(zip((BYTES, FLOATS, INTS), tally[:3], strict=True))
    if decode or dtype in (bytes, str):
        fitting = [BYTES]
    elif dtype is not None:
        fitting = [FLOATS, INTS] if dtype.kind == "f" else [INTS]
    else:
        fitting = list(votes)
    kind = max(fitting, key=lambda kind: (votes[kind], kind == tally.kind))
    if any(votes.values()) and not votes[kind]:
        held = max(votes, key=votes.__getitem__)
        remedy = "Add decode='raw' to view them as numbers" if held == BYTES else "Change that"
        raise ValueError(f"it holds {KINDS[held]}, and {decode or dtype} was asked for. {remedy}.")
    if tally.kind == NO_KIND and len(fitting) == 3:
        kind = {"f": FLOATS, "i": INTS, "b": INTS}.get(np.asarray(default).dtype.kind, BYTES)
    if decode == "raw" and dtype in (bytes, str):
        raise ValueError("decode='raw' gives numbers. Use a dtype such as 'uint8'.")
    return RAW if decode == "raw" else kind


def _image(
    form: FeatureSpec, dtype: Any, shape: Shape | None, options: Mapping[str, Any]
) -> FeatureSpec:
    if dtype in (bytes, str) or (dtype is not None and dtype.kind not in "iu"):
        raise ValueError("an image is uint8, or another type of integer. Convert it afterwards.")
    form = form._replace(pixel_type=None if dtype in (None, np.uint8) else dtype)
    if shape is None:
        shape = (None, None, 3 if form.pixel_type is None else None)
    if len(shape) != 3 or shape[2] not in (1, 3, 4, None):
        raise ValueError("an image has the shape (height, width, 1, 3 or 4). Use that.")
    if "default" not in options:
        return form._replace(image=shape)
    pixels = form._replace(dtype=np.dtype(np.uint8) if dtype is None else dtype, shape=shape)
    default = None if options["default"] is None else _default(pixels, options["default"])
    return form._replace(image=shape, fill=(default,))


def _default(form: FeatureSpec, default: Any) -> Any:
    """Return a default as one Feature's value."""
    if form.dtype in (bytes, str):
        items = list(default) if isinstance(default, (list, tuple)) else [default]
        if default is None:
            return None
        if not all(isinstance(item, (bytes, str)) for item in items):
            raise TypeError(f"it holds bytes, and its default is {default!r}. Give bytes or text.")
        items = [item.encode() if isinstance(item, str) else item for item in items]
        items = [item.decode() for item in items] if form.dtype is str else items
        count = form.shape[0] if form.shape else 1
        if count is not None and len(items) not in (1, count):
            raise ValueError(f"its default has {len(items)} values. Give it 1 or {count}.")
        items *= count if count and len(items) == 1 else 1
        return items if form.shape else items[0]
    given = exact_array(default)
    values = cast(given, form.dtype) if given.dtype.kind in "biuf" else None
    if values is None:
        raise ValueError(f"its default, {default!r}, does not fit {form.dtype}. Change either.")
    shape = [-1 if size is None else size for size in form.shape]
    try:
        return np.full(shape, values) if values.ndim == 0 else values.reshape(shape).copy()
    except ValueError:
        raise ValueError(
            f"its default has the shape {values.shape}, and it has {form.shape}. Make them agree."
        ) from None


def _dtype(given: Any) -> Any:
    if isinstance(given, (str, type)) and given in ("bytes", "str", bytes, str):
        return bytes if given in ("bytes", bytes) else str
    try:
        dtype = np.dtype(given)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "biuf":
        raise TypeError(f"dtype is {given!r}. Use a NumPy dtype of numbers, bytes or str.")
    return dtype


def _shape(given: Any) -> Shape:
    sizes = given if isinstance(given, (list, tuple)) else [given]
    return tuple(None if size in (None, -1) else whole("a size in shape", size) for size in sizes)


def _listed(names: Any) -> str:
    names = list(names)
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more
