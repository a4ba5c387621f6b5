"""Inspects the user's datasets and callbacks, to tell whether threads or processes can run them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import MethodType
from typing import Any

from ladle.fetch.samples.spec import PipelineSpec
from ladle.sources.memory.dataset import Dataset
from ladle.sources.reader import Reader
from ladle.sources.stream import Stream, stream_spec

_ABSENT: Any = object()


def user_code(spec: PipelineSpec) -> list[Any]:
    """Return the datasets and callbacks that workers would run, and that are not Ladle's own."""
    found = [code for own in (spec, *spec.draw_specs) for code in _datasets(own.source)]
    callbacks = spec.prepare, spec.augment, spec.collate, spec.batch_transform
    found += [code for code in callbacks if code is not None and not _is_ours(code)]
    return list({id(code): code for code in found}.values())


def stream_code(stream: Stream) -> list[Any]:
    """Return the user's code that runs while a stream is read."""
    spec = stream_spec(stream)
    return [code for code in (spec.make, spec.keep) if code is not None]


def is_declared(code: Any) -> bool:
    """Tell whether a dataset or a callback has `thread_safe = True`."""
    # Bypass `__getattr__`: a wrapper that forwards attributes has not declared its own code safe.
    with suppress(AttributeError, TypeError):
        lookup: Any = type.__getattribute__ if isinstance(code, type) else object.__getattribute__
        return lookup(code, "thread_safe") is True
    if isinstance(code, MethodType):
        return is_declared(code.__func__) or is_declared(code.__self__)
    return isinstance(code, partial) and is_declared(code.func)


def name_of(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


def _is_ours(code: Any) -> bool:
    return type(code).__module__.partition(".")[0] == "ladle"


def _datasets(source: Reader) -> Iterator[Any]:
    for leaf in source.leaves():
        if not isinstance(leaf, Dataset) or leaf.traits.layout is not None:
            continue
        if type(leaf.dataset) not in (list, range):
            yield leaf.dataset


class Handles:
    """Removes the handles that a dataset opens on its first read and stores in its attributes.

    Datasets written for torch's workers often open files in that way, and then cannot be pickled
    for a worker process. `AutoPool` watches its inline reads, and calls `release` before it starts
    processes.
    """

    def __init__(self, code: list[Any]) -> None:
        self._owners: dict[int, dict[str, Any]] = {}
        self._before: dict[tuple[int, str], Any] = {}
        waiting = [one.__self__ if isinstance(one, MethodType) else one for one in code]
        while waiting:
            fields = getattr(waiting.pop(), "__dict__", None)
            if type(fields) is dict and id(fields) not in self._owners:
                self._owners[id(fields)] = fields
                # What torch's Subset and ConcatDataset wrap.
                several = fields.get("datasets")
                waiting += [fields.get("dataset"), *(several if type(several) is list else ())]

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the earlier value of each attribute that is set in this block."""
        copies = {key: dict(fields) for key, fields in self._owners.items()}
        try:
            yield
        finally:
            for key, fields in self._owners.items():
                for name, value in list(fields.items()):
                    if (old := copies[key].get(name, _ABSENT)) is not value:
                        self._before.setdefault((key, name), old)

    def release(self) -> None:
        """If any recorded attribute cannot be pickled, restore all, as they may belong together."""
        before, self._before = self._before, {}
        if why_unpicklable([self._owners[key].get(name) for key, name in before]) is None:
            return
        for (key, name), old in before.items():
            if old is _ABSENT:
                self._owners[key].pop(name, None)
            else:
                self._owners[key][name] = old


def why_unpicklable(value: Any) -> Exception | None:
    from ladle.fetch.transport import pickling

    try:
        pickling.dumps(value, buffer_callback=lambda buffer: False)
    except Exception as error:
        return error
    return None
