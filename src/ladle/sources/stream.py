"""Defines `Stream`, a source that can only be read from the start and has no known length."""

import copy
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from ladle._assignments import Settings
from ladle._checks import whole
from ladle._warnings import warn
from ladle.sources.memory.frames import is_a

# The iterable's `state_dict` is taken before every item whose number is a multiple of this.
SNAPSHOT_EVERY = 64
# A tuple of like arrays may be columns or samples. Up to the first count they are refused as
# columns, and from the second they are samples. In between, they are samples with a warning.
_SURELY_COLUMNS, _SURELY_SAMPLES = 3, 9
_MOST_PARTS = 65_536
# With fewer shards than this in each part, one shard more or less skews the items by over a tenth.
_FEW_SHARDS = 10


class Stream(Settings):
    """A source that is read from its start and has no known length, such as a generator.

    Use it for a generator function, an `IterableDataset` or a Hugging Face streaming dataset.

    - `make_iterator`: a function that returns the items of one pass, or an object that can be
      iterated repeatedly. It must give the same items on every rank, and after a restart.
    - `parts`: divides the stream into this many interleaved parts, so that each rank reads only
      its own. `make_iterator(part)` must then return one pass of the part with that number. A
      Hugging Face streaming dataset is divided by its shards, and needs no function.
    - `shuffle_buffer`: shuffles the items through a buffer of this many items, counted over all
      parts. 0 keeps their order.
    - `keep`: a filter, called as `keep(item)`. Items for which it returns false are left out.
    """

    def __init__(
        self,
        make_iterator: Callable[..., Iterable[Any]] | Iterable[Any],
        *,
        parts: int | None = None,
        shuffle_buffer: int = 0,
        keep: Callable[[Any], bool] | None = None,
    ) -> None:
        if isinstance(make_iterator, Iterator):
            raise TypeError(
                f"Stream was given a {type(make_iterator).__name__}, which can be read only once. "
                "Pass the function that makes it: Stream(lambda: read(path))."
            )
        _refuse_other_than_items(make_iterator)
        if not (isinstance(make_iterator, Iterable) or callable(make_iterator)):
            raise TypeError(f"Stream was given {make_iterator!r}. Pass a function or an iterable.")
        if keep is not None and not callable(keep):
            raise TypeError(f"keep is {keep!r}, which cannot be called. Pass a function.")
        if parts is not None:
            _check_parts(make_iterator, parts := whole("parts", parts, 1, _MOST_PARTS))
        self._spec = StreamSpec(
            make_iterator, keep, whole("shuffle_buffer", shuffle_buffer, 0, 100_000_000), parts
        )

    def __repr__(self) -> str:
        make, parts = self._spec.make, self._spec.parts
        if isinstance(make, _Part):
            return f"part {make.number} of {make.stream!r}"
        name = getattr(make, "__name__", type(make).__name__)
        text = f"Stream({name})" if parts is None else f"Stream({name}, parts={parts})"
        return text if self._spec.label is None else f"{self._spec.label} ({text})"


class StreamSpec(NamedTuple):
    """The checked arguments of a `Stream`. The loader gets them with `stream_spec`."""

    make: Callable[..., Iterable[Any]] | Iterable[Any]
    keep: Callable[[Any], bool] | None
    shuffle_buffer: int
    parts: int | None
    label: str | None = None  # its name in messages, if it is one source of a mix

    def iterable(self) -> Any:
        """Return the iterable of one pass. For a stream in parts, call this on each `part_of`."""
        made: Any = self.make
        if not isinstance(made, Iterable):
            _refuse_other_than_items(made := made())
        if isinstance(made, (set, frozenset)) and not set(map(type, made)) <= {int, float}:
            # Sort it: each process hashes text differently, so ranks would differ in order.
            return _sorted(made)
        return made


def stream_spec(stream: Stream) -> StreamSpec:
    return stream._spec  # noqa: SLF001


def labelled(stream: Stream, label: str | None) -> Stream:
    """Return a copy of the stream that is called `label` in messages."""
    other = copy.copy(stream)
    other._spec = stream_spec(stream)._replace(label=label)  # noqa: SLF001
    return other


def part_of(stream: Stream, number: int) -> Stream:
    """Return one part as a stream of its own. A stream without parts is its own only part."""
    spec = stream_spec(stream)
    return stream if spec.parts is None else Stream(_Part(stream, number), keep=spec.keep)


class _Part:
    """The function that starts a pass of one part of a stream."""

    def __init__(self, stream: Stream, number: int) -> None:
        self.stream, self.number = stream, number

    def __call__(self) -> Any:
        spec = stream_spec(self.stream)
        make: Any = spec.make
        if is_hugging_face(make):
            return make.shard(spec.parts, self.number, contiguous=False)
        return make(self.number)


class Reading:
    """An iterator over one pass of a stream, which applies `keep` and counts the items.

    `fetch/streams/stream_pass.py` makes one to begin or resume a pass. It is not thread-safe.

    Attributes:
        owner: the iterable or its iterator, whichever has `state_dict`, or None.
        number: the number of the next item that will be kept.
    """

    def __init__(
        self, stream: Stream, made: Any, pass_index: int | None, number: int = 0, state: Any = None
    ) -> None:
        """Start iterating over `made`, the iterable of one pass.

        If `made` or its iterator has `state_dict`, and `number` is not 0, `state` is loaded to
        resume at that item. Otherwise items count from 0, and nothing is loaded. First,
        `made.set_epoch(pass_index)` is called, if that method exists and `pass_index` is not None.
        """
        if pass_index is not None and hasattr(made, "set_epoch"):
            made.set_epoch(pass_index)
        self.owner = made if has_state(made) else None
        if self.owner is not None and number:
            made.load_state_dict(copy.deepcopy(state))
        self.iterator = iter(made)
        if self.owner is None and has_state(self.iterator):
            self.owner = self.iterator
            if number:
                self.owner.load_state_dict(copy.deepcopy(state))
        self._keep = stream_spec(stream).keep
        self.number = 0 if self.owner is None else number

    def state(self) -> Any:
        """Return the stream's own state, if it has one."""
        return None if self.owner is None else copy.deepcopy(self.owner.state_dict())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while True:
            item = next(self.iterator)
            try:
                if self._keep is None or self._keep(item):
                    self.number += 1
                    return item
            except StopIteration as error:
                raise RuntimeError("keep raised StopIteration, and must return a bool") from error


def has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def is_hugging_face(value: Any) -> bool:
    return is_a(value, "datasets.iterable_dataset", "IterableDataset")


def _check_parts(make: Any, parts: int) -> None:
    """Raise unless `make` can be divided into this many parts."""
    if is_hugging_face(make):
        _check_shards(make.num_shards, parts)
        return
    rule = f"With parts={parts}, Stream calls make_iterator(part) for parts 0 to {parts - 1}"
    remedy = "Pass a function that reads one part, such as lambda part: read(files[part::parts])."
    if not callable(make):
        raise TypeError(f"{rule}, and a {type(make).__name__} cannot be called. {remedy}")
    try:
        signature = inspect.signature(make, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # A function written in C may have no signature.
    try:
        signature.bind(0)
    except TypeError:
        raise TypeError(f"{rule}, and this one takes {signature}. {remedy}") from None


def _check_shards(shards: int, parts: int) -> None:
    if parts > shards:
        raise ValueError(
            f"parts is {parts}, and the dataset has {shards} shard(s) to deal to them. Use at most "
            f"{shards}, or make more shards with dataset.reshard() or "
            "to_iterable_dataset(num_shards=n)."
        )
    if shards % parts and (each := shards // parts) < _FEW_SHARDS:
        warn(
            f"{shards} shards in {parts} parts give some parts {each} and others {each + 1}. All "
            "parts give items at one rate, so those of the smaller parts come more often. Use a "
            f"number of parts that divides {shards}."
        )


def _sorted(items: Any) -> list[Any]:
    try:
        return sorted(items)
    except TypeError as error:
        raise TypeError(
            "Stream was given a set that cannot be sorted, and a set's own order differs from one "
            "process to another. Pass a list."
        ) from error


def _refuse_other_than_items(data: Any) -> None:
    """Raise for an iterable that would yield letters, names or columns instead of samples."""
    given = f"Stream was given a {type(data).__name__}"
    if isinstance(data, (str, bytes, os.PathLike)):
        raise TypeError(
            f"{given}, {data!r:.80}, which holds no samples. For the lines of a file, pass "
            "lambda: open(path). For other files, give ladle.open(path) to the Loader."
        )
    if is_a(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise TypeError(
            f"{given}, which would yield the names {list(data)}. Pass one split: data['train']."
        )
    if _is_table(data):
        raise TypeError(
            f"{given}, which would yield its columns or their names. Give it to the Loader "
            "itself, after filtering it with its own methods, or pass a function that yields rows."
        )
    if isinstance(data, Mapping) and (rows := _common_length(data.values())):
        raise TypeError(
            f"{given} of columns with {rows} rows, which would yield their names. For the rows, "
            "pass lambda: (dict(zip(data, row)) for row in zip(*data.values())). For the names, "
            "pass list(data)."
        )
    if isinstance(data, tuple) and (rows := _common_length(data)) > 1:
        forms = {(getattr(one, "shape", None), str(getattr(one, "dtype", ""))) for one in data}
        message = (
            f"{given} of {len(data)} sequences of length {rows}. If they are columns, pass "
            "lambda: zip(*data). If they are samples, pass list(data)."
        )
        if len(data) < rows and (len(data) <= _SURELY_COLUMNS or len(forms) > 1):
            raise TypeError(message)
        if len(data) < min(rows, _SURELY_SAMPLES):
            warn(f"{message} They are taken for samples.")


def _is_table(data: Any) -> bool:
    return (
        is_a(data, "pandas", "DataFrame")
        or is_a(data, "polars", "DataFrame", "LazyFrame")
        or is_a(data, "pyarrow", "Table", "RecordBatch")
    )


def _common_length(columns: Iterable[Any]) -> int:
    """Return the one length of some arrays, lists or tables, or 0 if they are anything else."""
    rows = 0
    for column in columns:
        shape = getattr(column, "shape", ())
        is_column = shape or isinstance(column, (list, range))
        if not (is_column or is_a(column, "pyarrow", "Array", "ChunkedArray")):
            return 0
        length = shape[0] if shape else len(column)
        if rows not in (0, length):
            return 0
        rows = length
    return rows
