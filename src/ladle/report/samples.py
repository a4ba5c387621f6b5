"""Reads the hardest samples from the source again, and shows each as a card."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from ladle import _trees, backends
from ladle.fetch.copying import private_copy
from ladle.fetch.samples.failure import describe
from ladle.report import clips
from ladle.report.formatting import count, number
from ladle.report.markup import Content, Markup, field, tag
from ladle.report.pictures import as_pixels, coloured, holds_classes, png_address
from ladle.sources.combine.concat import ConcatReader
from ladle.sources.combine.origin import origin_of
from ladle.sources.combine.subset import SubsetReader
from ladle.sources.formats.audio.source import AudioReader
from ladle.sources.formats.images.fields import Role, is_file_record, role_of
from ladle.sources.formats.images.reader import ImageReader
from ladle.sources.reader import Reader
from ladle.steering.ledger.ledger import Ledger
from ladle.steering.loader_view import LoaderView

_MOST_PARTS, _MOST_PICTURES, _MOST_CHARACTERS, _MOST_VALUES = 12, 4, 400, 10
# Pictures up to this size are enlarged as squares, and not blurred.
_TINY = 64
_VERDICTS = {True: tag("b", "right", class_="right"), False: tag("b", "wrong", class_="wrong")}

Parts = list[tuple[str, Any]]


def hardest(
    ledger: Ledger, most: int, view: LoaderView, show: Callable[[Any], Any] | None
) -> list[Markup]:
    cards, predictions, correct = [], ledger.predictions, ledger.correct
    spec, own_id = view.spec, _own_ids(view, len(ledger))
    with ExitStack() as closing:
        source = None
        for index in ledger.hardest(most).tolist():
            shown: list[Content] = []
            classes = None
            # A sample that cannot be read now must not cost the whole report.
            try:
                if not spec.streams:
                    source = source or spec.source.open(0, closing)
                    own = own_id(index)
                    classes = getattr(_innermost(source, own)[0], "classes", None)
                    parts = _parts_of(source, own, spec.prepare, show)
                    shown = _shown(clips.with_clips(parts, source))
            except Exception as error:
                shown = [tag("p", _cut(f"Cannot be shown. {describe(error)}"), class_="wrong")]
            text, verdict = "", _VERDICTS.get(correct[index : index + 1].tolist()[0])
            if predictions is not None and not np.any(np.ma.getmask(predictions[index])):
                text = _prediction(predictions.data[index], classes)
            if text or verdict:
                shown.append(field("predicted", text, verdict))
            head = tag(
                "header",
                tag("b", f"loss {number(float(ledger.smoothed_loss[index]))}"),
                tag("span", f"id {index}"),
                title=f"seen {count(int(ledger.times_seen[index]), 'time')}",
            )
            cards.append(tag("li", head, shown, class_="card", data_id=index))
    return cards


def _own_ids(view: LoaderView, samples: int) -> Callable[[int], int]:
    """Return a function from an id in the ledger to the id of that sample in the loader's source.

    They differ for a subset that is as long as its whole, since the ledger keeps the whole's ids.
    """
    follows_ledger = not view.cursor_copy().plan.timeline.foreseeable
    origin = (
        None if view.spec.streams else origin_of(view.spec.source, follows_ledger=follows_ledger)
    )
    if origin is None:
        return int
    recorded = cache(lambda: origin.ids_among(samples, np.arange(samples)))

    def own_id(index: int) -> int:
        if not (found := np.flatnonzero(recorded() == index)).size:
            raise LookupError("The loader's subset does not hold this sample.")
        return int(found[0])

    return own_id


def _parts_of(source: Reader, index: int, prepare: Any, show: Any) -> Parts:
    reader, place = _innermost(source, index)
    if isinstance(reader, AudioReader) and show is None:
        return clips.parts_of_file(reader, place)
    sample = private_copy(source.read(index))
    if show is not None:
        return list(_flat("", show(sample)))
    if isinstance(reader, ImageReader):
        named = reader.named(sample) | {"file": os.path.basename(reader.files[place].path)}
        if reader.classes is not None:
            named["label"] = reader.classes[named["label"]]
        return [("", named.pop("image")), *_flat("", named)]
    parts = _labelled(sample)
    # A path or a record may only become an image in `prepare`. Text is better read before it.
    if prepare is not None and not _has_picture(parts):
        prepared = _labelled(prepare(private_copy(sample)))
        return prepared if _has_picture(prepared) else parts
    return parts


def _innermost(source: Reader, index: int) -> tuple[Reader, int]:
    """Return the reader within any subsets and joins that gives a sample, and its id there."""
    while isinstance(source, (SubsetReader, ConcatReader)):
        if isinstance(source, SubsetReader):
            index = source.in_whole([index])[0]
            source = source.whole
        else:
            number, index = source.runs.locate(index)
            source = source.children[number]
    return source, index


def _labelled(sample: Any) -> Parts:
    if type(sample) is tuple and len(sample) == 2:
        sample = {"input": sample[0], "label": sample[1]}
    return list(_flat("", sample))


def _flat(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    if is_file_record(node) and node["bytes"] is not None:
        node = {"": node["bytes"]} | ({} if node["path"] is None else {"path": node["path"]})
    names = _trees.labels(node)
    if isinstance(node, list) and _trees.holds_arrays(node):
        names = range(len(node))
    if names is None:
        yield name, backends.to_host(node) if backends.is_tensor(node) else node
        return
    for label, child in zip(
        getattr(node, "_fields", names), _trees.children(node, names), strict=True
    ):
        yield from _flat(".".join(filter(None, (name, str(label)))), child)


def _has_picture(parts: Parts) -> bool:
    return any(as_pixels(value) is not None for _, value in parts)


def _shown(parts: Parts) -> list[Content]:
    pictures: list[Content] = []
    fields: list[Content] = []
    for name, value in parts:
        if isinstance(value, clips.Clip):
            fields.append(value.shown(_cut(name)))
            continue
        pixels = as_pixels(value) if len(pictures) < _MOST_PICTURES else None
        if pixels is None:
            fields.append(field(_cut(name), _text(value)))
            continue
        height, width, _ = pixels.shape
        if pictures and role_of(name) is Role.MASK and holds_classes(pixels):
            pixels = coloured(pixels)
        label = f"{name or 'image'}, {height} by {width}"
        kind = "tiny" if max(height, width) <= _TINY else "photo"
        pictures.append(tag("img", src=png_address(pixels), alt=label, title=label, class_=kind))
    if len(fields) > _MOST_PARTS:
        fields[_MOST_PARTS:] = [field(f"and {len(fields) - _MOST_PARTS:,} more", "")]
    return [tag("div", pictures, class_="pictures") if pictures else None, *fields]


def _prediction(value: Any, classes: list[str] | None) -> str:
    if classes and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu":
        return dict(enumerate(classes)).get(int(value), str(value))
    return _text(value)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return count(len(value), "byte")
    if isinstance(value, (float, np.floating)):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray) and value.ndim:
        values = ", ".join(map(_text, value.flat[:_MOST_VALUES]))
        whole = value.ndim == 1 and value.size <= _MOST_VALUES
        more = ", ..." * (value.size > _MOST_VALUES)
        return _cut(f"[{values}{more}]" + ("" if whole else f" {value.dtype} {value.shape}"))
    return _cut(str(value))


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
