"""Summarises and verifies images for `ladle inspect`, in image files or in other formats."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ladle._errors import FormatError
from ladle.cli.contents import Contents
from ladle.cli.output import Output
from ladle.report.formatting import count
from ladle.sources.formats.file_reader import FileReader
from ladle.sources.formats.images import decoding
from ladle.sources.formats.images.crops import EncodedImage
from ladle.sources.formats.images.fields import fields_of, is_file_record
from ladle.sources.formats.images.modes import UnsupportedError


def encoded_images(contents: Contents) -> dict[str, list[bytes]]:
    """Return the undecoded image files in the inspected samples, by field."""
    found: dict[str, list[bytes]] = {}
    for parts in contents.sound:
        for name, data in _files(parts):
            if decoding.is_image_file(data):
                found.setdefault(name, []).append(data)
    try:
        return found if found and decoding.libraries() else {}
    except ImportError:
        return {}


def describe_images(contents: Contents, output: Output) -> None:
    facts: dict[str, Any] = {}
    for name, files in encoded_images(contents).items():
        seen = []
        for data in files:
            with suppress(ValueError):
                seen.append(decoding.format_and_size(data))
        if not seen:
            continue
        formats, heights, widths = zip(*seen, strict=True)
        facts[name] = {
            "formats": dict(Counter(formats).most_common()),
            "height": [min(heights), max(heights)],
            "width": [min(widths), max(widths)],
        }
        sides = f"{_range(heights)} high and {_range(widths)} wide"
        working = f"in {name!r}: {sides}, among {count(len(seen), 'image')}"
        output.add("Images", ", ".join(facts[name]["formats"]), working, images=facts)


def check_images(reader: FileReader, index: int, sample: Any, names: Container[str]) -> None:
    """Decode the images in the fields of those `names`, or raise a `FormatError`."""
    for name, data in _files(reader.named(sample)):
        try:
            if name in names:
                decoding.decode_image(data, channels=decoding.STORED)
        except UnsupportedError:
            continue
        except ValueError as error:
            (path,), (row,) = reader.locate(np.array([index]))
            message = f'In {path}, {name!r} of row {row}: {error}. Mend it, or use on_error="skip".'
            raise FormatError(message, path) from None


def _files(parts: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
    for name, value in fields_of(parts):
        value = value["bytes"] if is_file_record(value) else value
        value = value.data if isinstance(value, EncodedImage) else value
        if isinstance(value, bytes):
            yield name, value


def _range(lengths: tuple[int, ...]) -> str:
    least, most = min(lengths), max(lengths)
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"
