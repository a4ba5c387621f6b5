"""Turns Hive-style partition folders, such as `year=2024`, into columns."""

import os
import re
from typing import Any
from urllib.parse import unquote

from ladle._warnings import warn
from ladle.sources.formats.columnar.columns import Column, as_asked
from ladle.sources.io.files import File
from ladle.sources.io.paths import Paths
from ladle.sources.schema.arrow_forms import form_of_column, form_of_type
from ladle.sources.schema.arrow_types import arrow
from ladle.sources.schema.column_type import PYTHON, TEXT, ColumnType, column_type_of
from ladle.sources.schema.forms import LIST

# For each such column, its text in the path of each file.
Partitions = dict[str, list[str | None]]


def partitions(paths: Paths, files: list[File]) -> Partitions:
    """Find the partitions in the files' paths. Folders named in `paths` itself are skipped."""
    given = paths if isinstance(paths, (list, tuple, set)) else [paths]
    texts = [os.fsdecode(path) for path in given if isinstance(path, (str, os.PathLike))]
    above = {part for text in texts for part in re.split(r"[/\\]", os.path.abspath(text))}
    found: list[dict[str, str]] = []
    for file in files if texts else ():
        folders = [part for part in re.split(r"[/\\]", file.path)[:-1] if part not in above]
        pairs = (part.split("=", 1) for part in folders if "=" in part)
        found.append({unquote(name): unquote(value) for name, value in pairs})
    columns = {}
    for name in dict.fromkeys(name for keys in found for name in keys):
        values = [keys.get(name) for keys in found]
        columns[name] = [
            None if value == "__HIVE_DEFAULT_PARTITION__" else value for value in values
        ]
    return columns


def values_of(texts: list[str | None], asked: ColumnType | None) -> Any:
    """Return each file's value of a partition, as an Arrow array of integers or of text."""
    values = arrow().array(texts, arrow().string())
    as_text = asked in (TEXT, PYTHON) and _codes(texts)
    return values.cast("int64") if _are_whole(texts) and not as_text else values


def of_folders(name: str, texts: list[str | None], asked: ColumnType | None) -> tuple[Any, Column]:
    """Return a partition's value in each file, and the `Column` that says how it is read."""
    values, codes = values_of(texts, asked), _codes(texts)
    if codes and asked is None:
        warn(
            f"The folders of {name!r} are read as numbers, so {codes[0]} becomes {int(codes[0])}. "
            f"Pass dtypes={{{name!r}: str}} to keep the text, or 'int64' to confirm the numbers."
        )
    column_type = as_asked(column_type_of(values.type, values.null_count > 0, ()), asked)
    form = form_of_type(column_type) if column_type != PYTHON else form_of_column(values)
    form = LIST if column_type == PYTHON and values.null_count else form
    as_text = bool(codes) and asked in (TEXT, PYTHON)
    return values, Column(column_type, form, column_type, renames_cache=as_text)


def _are_whole(texts: list[str | None]) -> bool:
    return all(text is None or re.fullmatch(r"-?\d{1,15}", text) for text in texts)


def _codes(texts: list[str | None]) -> list[str]:
    """Return the texts that a column of whole numbers would change, such as "007"."""
    return [text for text in texts if text and text != str(int(text))] if _are_whole(texts) else []
