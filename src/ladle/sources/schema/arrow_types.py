"""Inspects Arrow types, and surveys a column for missing values and the lengths of lists."""

from collections import Counter
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

from ladle._extras import require

# NumPy's arrays have at most 64 axes, and Ladle adds a few of its own.
MOST_NESTING = 48
# Up to here, float64 holds every whole number.
EXACT_UP_TO = 2**53

# A column's name, and then the name of a field for each record on the way down.
Path = tuple[str, ...]


@cache
def arrow(module: str = "") -> Any:
    """Return pyarrow, or one of its modules."""
    return require(f"pyarrow.{module}".rstrip("."), "tables", "Reading tables")


class Survey(NamedTuple):
    """Facts about a column's values that its Arrow type does not give.

    Readers choose column types and forms from a survey. `|` joins the surveys of a column's parts.

    Attributes:
        gaps: whether any innermost value is missing.
        lengths: for each level of lists, the shortest and the longest. A missing list counts as 0.
        large: whether any whole number is too large for float64 to hold.
    """

    gaps: bool = False
    lengths: tuple[frozenset[int], ...] = ()
    large: bool = False

    def __or__(self, other: "Survey") -> "Survey":
        levels = zip_longest(self.lengths, other.lengths, fillvalue=frozenset[int]())
        joined = (one | two for one, two in levels)
        lengths = tuple(frozenset({min(own), max(own)} if own else ()) for own in joined)
        return Survey(self.gaps or other.gaps, lengths, self.large or other.large)

    def saved(self) -> list[Any]:
        """Return it as JSON values, for an index."""
        return [self.gaps, [sorted(level) for level in self.lengths], self.large]

    @classmethod
    def loaded(cls, saved: list[Any]) -> "Survey":
        gaps, lengths, large = saved
        return cls(gaps, tuple(map(frozenset, lengths)), large)

    def shape(self, level: int = 0) -> tuple[int, ...] | None:
        """Return the shape of the lists from `level` inwards, if they all have one."""
        levels = self.lengths[level:]
        return tuple(map(min, levels)) if all(len(o) == 1 and min(o) for o in levels) else None


def survey(array: Any, depth: int | None = None, *, magnitudes: bool = False) -> Survey:
    """Survey an array. `depth` gives its levels of lists, which an all-null file does not show."""
    array, compute = plain(array), arrow("compute")
    depth = innermost(array.type, views=True)[1] if depth is None else depth
    if not depth:
        large = False
        if magnitudes and arrow().types.is_integer(array.type) and array.type.bit_width == 64:
            ends = compute.min_max(array).as_py().values()
            large = any(abs(end or 0) > EXACT_UP_TO for end in ends)
        return Survey(array.null_count > 0, (), large)
    lengths = {0} if array.null_count else set()
    if is_list(array.type, views=True):
        lengths.update(compute.min_max(compute.list_value_length(array)).as_py().values())
        array = compute.list_flatten(array)
    else:
        array = arrow().nulls(0)
    inner = survey(array, depth - 1, magnitudes=magnitudes)
    return inner._replace(lengths=(frozenset(lengths - {None}), *inner.lengths))


def check_nesting(kind: Any, name: str) -> None:
    """Refuse a type that is nested too deeply, before anything recurses into it."""
    level = [kind]
    for _ in range(MOST_NESTING + 1):
        kinds = map(bare, level)
        level = [own.field(at).type for own in kinds for at in range(own.num_fields)]
        if not level:
            return
    raise ValueError(
        f"{name} has lists or records nested more than {MOST_NESTING} deep, which is Ladle's "
        "limit. Flatten the column, or leave it out."
    )


def bare(kind: Any) -> Any:
    """Return a type without its extension, dictionary or run-end encoding."""
    types = arrow().types
    while True:
        if hasattr(kind, "storage_type"):
            kind = kind.storage_type
        elif types.is_dictionary(kind) or types.is_run_end_encoded(kind):
            kind = kind.value_type
        else:
            return kind


def innermost(kind: Any, *, views: bool = False) -> tuple[Any, int]:
    """Return the type of the innermost values, and the number of lists around them.

    Without `views`, list views and run-end encoding count as values, as they do for a `ColumnType`.
    """
    if not views and arrow().types.is_run_end_encoded(kind):
        return kind, 0
    if not is_list(kind := bare(kind), views=views):
        return kind, 0
    inner, depth = innermost(kind.value_type, views=views)
    return inner, depth + 1


def record_fields(kind: Any) -> dict[str, Any]:
    """Return the types of a record's fields by name, and nothing for any other type."""
    if not arrow().types.is_struct(kind := bare(kind)):
        return {}
    fields = {field.name: field.type for field in kind}
    return fields if len(fields) == kind.num_fields else {}


def paths_of(kind: Any, path: Path) -> dict[Path, Any]:
    """Return the type of each innermost field of records, by path. Lists are not entered."""
    below = (paths_of(own, (*path, name)) for name, own in record_fields(kind).items())
    return {key: own for found in below for key, own in found.items()} or {path: kind}


def field_at(array: Any, names: Path) -> Any:
    """Return a nested field of a struct array. It is null where a record is null or lacks it."""
    for name in names:
        array = plain(array)
        if not arrow().types.is_struct(array.type) or (at := array.type.get_field_index(name)) < 0:
            return arrow().nulls(len(array))
        array = arrow("compute").struct_field(array, [at])
    return array


def plain(array: Any) -> Any:
    """Return the same values in a type that all of Arrow's functions take."""
    pa, kind = arrow(), array.type
    if hasattr(kind, "storage_type"):
        return plain(array.cast(kind.storage_type))
    if pa.types.is_dictionary(kind):
        if isinstance(array, pa.ChunkedArray) and array.num_chunks:
            return pa.chunked_array(map(plain, array.chunks))
        if not len(array):
            return plain(pa.nulls(0, kind.value_type))
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain(arrow("compute").run_end_decode(array))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return array.cast(pa.large_string() if kind == pa.string_view() else pa.large_binary())
    return array


def repeated(names: list[Any]) -> set[Any]:
    """Return the names that occur more than once."""
    return {name for name, count in Counter(names).items() if count > 1}


def is_list(kind: Any, *, views: bool = False) -> bool:
    types = arrow().types
    if views and (types.is_list_view(kind) or types.is_large_list_view(kind)):
        return True
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def is_exact(kind: Any) -> bool:
    """Tell whether a type is integer or boolean, and so has no NaN for a missing value."""
    return bool(arrow().types.is_integer(kind) or arrow().types.is_boolean(kind))


def is_number(kind: Any) -> bool:
    return is_exact(kind) or bool(arrow().types.is_floating(kind))


def is_text(kind: Any) -> bool:
    names = "string", "large_string", "string_view", "binary", "large_binary", "binary_view"
    return any(getattr(arrow().types, f"is_{name}")(kind) for name in (*names, "fixed_size_binary"))
