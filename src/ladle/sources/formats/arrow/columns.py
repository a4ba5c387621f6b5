"""Chooses the type and form of each column of Arrow files, from the surveys in their indexes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ladle._errors import FormatError
from ladle.sources.formats.arrow.indexing import schema_of
from ladle.sources.formats.columnar.columns import (
    Column,
    as_asked,
    common_type,
    is_python,
    settled,
)
from ladle.sources.io.files import File
from ladle.sources.io.indexes import Index
from ladle.sources.schema.arrow_forms import number_paths
from ladle.sources.schema.arrow_types import Path, Survey, check_nesting, innermost
from ladle.sources.schema.column_type import PYTHON, TEXT, ColumnType, column_type_of


class Schema(NamedTuple):
    """The columns of a file. Files with the same columns share one."""

    file: File  # the first that has it
    names: list[str]
    types: list[Any]
    fields: dict[str, int]  # the place of each name


def schemas_of(files: Sequence[File], found: Sequence[Index]) -> list[Schema]:
    schemas: dict[str, Schema] = {}
    for file, (facts, arrays) in zip(files, found, strict=True):
        if facts["schema"] not in schemas:
            own = schema_of(file, arrays["schema"].tobytes())
            fields = {name: at for at, name in enumerate(own.names)}
            schemas[facts["schema"]] = Schema(file, own.names, own.types, fields)
    return [schemas[index.facts["schema"]] for index in found]


class Columns:
    """Works out column types from the files that have rows. It is used only on opening."""

    def __init__(self, schemas: Sequence[Schema], found: Sequence[Index]) -> None:
        self._schemas = list({id(schema): schema for schema in schemas}.values())
        # A file without a readable row has no surveys.
        saved = (index.facts["surveys"] for index in found)
        self._surveys = [{tuple(path): seen for path, seen in own} for own in saved if own]

    def types(self, name: str) -> dict[Any, File]:
        """Return the distinct types of a column, each with a file that has it."""
        types: dict[Any, File] = {}
        for schema in self._schemas:
            kind = schema.types[schema.fields[name]]
            check_nesting(kind, f"{schema.file.path}: column {name!r}")
            types.setdefault(kind, schema.file)
        return types

    def type_of(self, name: str) -> Any:
        return common_type(name, self.types(name))

    def settled(self, name: str, asked: Mapping[str, ColumnType]) -> Column:
        types, wish, kind, own = self.types(name), asked.get(name), None, None
        try:
            kind = common_type(name, types)
        except FormatError:
            if wish is None:
                raise
        if kind is not None and wish not in (TEXT, PYTHON):
            seen = Survey() if is_python(kind) else self._survey((name,), kind)
            own = column_type_of(kind, seen.gaps, seen.shape())
        column_type = as_asked(own, wish)
        paths = number_paths(kind, (name,)) if kind is not None and column_type == PYTHON else {}
        surveys = {path: self._survey(path, inner) for path, inner in paths.items()}
        return settled(name, kind, types, column_type, wish, surveys)

    def _survey(self, path: Path, kind: Any) -> Survey:
        """Join the surveys of a field, whose type in all the files is `kind`."""
        depth = innermost(kind, views=True)[1]
        total = Survey(lengths=(frozenset(),) * depth)
        for surveys in self._surveys:
            seen = Survey.loaded(surveys[path]) if path in surveys else Survey(gaps=True)
            if len(seen.lengths) < depth:
                # In this file the field has only missing values, where others have lists.
                seen = Survey(False, (*seen.lengths, frozenset([0] * seen.gaps)))
            total |= seen
        return total
