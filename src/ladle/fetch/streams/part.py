"""Reads one part of a stream endlessly, pass after pass, and saves and restores its place."""

import copy
from collections.abc import Mapping
from contextlib import closing
from typing import Any, Self

from ladle._checks import whole
from ladle._errors import SampleError, StateError
from ladle.fetch.streams.pass_records import Notices, PassRecords
from ladle.fetch.streams.stream_pass import SKIPPED, Skipping, read_pass

_PASSES_KEPT = 256


class Part:
    """One part of a stream, read as an endless sequence: each of its own passes follows the last.

    Two kinds of pass meet here. An *own pass* is one iteration over the part. A *lap* is a pass of
    the loader's timeline. A lap never ends, and only a jump such as `set_epoch` begins another. Lap
    `n` begins with own pass `n`, and numbers the items from 0 through all the own passes after it.

    The reading thread adds entries while the training thread may call `save` without a lock.
    """

    def __init__(self, records: PassRecords) -> None:
        self._records = records
        # For each lap, the number of the first item of some own passes.
        self._begins: dict[int, dict[int, int]] = {}
        # For each own pass, how many items it is known to have at least.
        self._seen: dict[int, int] = {}

    def apart(self, notices: Notices) -> Self:
        other: Self = copy.copy(self)
        other._records.notices = notices
        return other

    def __getstate__(self) -> dict[str, Any]:
        begins = {lap: own.copy() for lap, own in self._begins.copy().items()}
        records = self._records.apart(self._records.notices)
        return {"_records": records, "_begins": begins, "_seen": self._seen.copy()}

    def read(self, lap: int, number: int, resumed: bool) -> Skipping[None]:
        """Yield the items from `number` on, after any `SKIPPED`."""
        pass_index, begin = self._pass_of(lap, number)
        while True:
            length = yield from self._read_pass(pass_index, max(0, number - begin), resumed)
            pass_index, begin = pass_index + 1, begin + length
            self._begins.setdefault(lap, {})[pass_index] = begin
            resumed = number > begin

    def _read_pass(self, pass_index: int, number: int, resumed: bool) -> Skipping[int]:
        records, least = self._records, min(number, self._seen.get(pass_index, 0))
        with closing(read_pass(records, pass_index, number, resumed)) as items:
            while True:
                try:
                    item = next(items)
                except StopIteration as end:
                    length: int = end.value
                    break
                if item is not SKIPPED:
                    self._seen[pass_index] = number = number + 1
                yield item
        if not length:
            raise SampleError(
                f"Pass {pass_index} of {records.stream!r} has no items, and it must take its "
                "turn. Check `keep`, and that make_iterator starts a new iterator each time that "
                "it is called. If there are parts, use fewer."
            )
        if length < least:
            raise StateError(
                f"Pass {pass_index} of {records.stream!r} ended after {length} items, before the "
                "place that was saved. Load the state with the stream that it was saved from."
            )
        if (before := records.lengths.get(pass_index, length)) != length:
            records.notices.tell_of_new_length(records.stream, pass_index, before, length)
        records.lengths[pass_index] = self._seen[pass_index] = length
        return length

    def release(self, lap: int, number: int, epoch_start: int) -> None:
        """Drop the records of items before `number`, but keep those that lead to `epoch_start`."""
        (pass_index, begin), (kept, _) = self._pass_of(lap, number), self._pass_of(lap, epoch_start)
        self._records.release(pass_index, number - begin)
        begins = self._begins.get(lap, {})
        for passed in [one for one in list(begins) if one < pass_index and one != kept]:
            del begins[passed]
        # A short stream in a long run goes through millions of passes.
        if len(self._seen) > _PASSES_KEPT:
            for passed in [one for one in list(self._seen) if lap < one < pass_index - 1]:
                if passed != kept:
                    del self._seen[passed]
                    self._records.forget(passed)

    def save(self, lap: int, number: int, epoch_start: int) -> dict[str, Any]:
        """Return the state that restores item `number`, and the pass in which the epoch began."""
        pass_index, begin = self._pass_of(lap, number)
        return {
            "pass": [pass_index, begin],
            "epoch_pass": list(self._pass_of(lap, epoch_start)),
            "seen": min(number - begin, self._seen.get(pass_index, 0)),
            **self._records.save(pass_index, number - begin, begun=number > begin),
        }

    def load(self, lap: int, saved: Mapping[str, Any]) -> None:
        (earlier, earlier_begin), (pass_index, begin) = (
            [whole(key, value, 0) for value in saved[key]] for key in ("epoch_pass", "pass")
        )
        self._records.load(pass_index, saved)
        self._begins[lap] = {earlier: earlier_begin, pass_index: begin}
        self._seen[pass_index] = whole("seen", saved["seen"], 0)

    def passes(self, lap: int, items: float) -> float | None:
        """Convert a count of items to passes. Return None until a pass has been seen to end."""
        pass_index, begin = max(self._begins.get(lap, {}).copy().items(), default=(lap, 0))
        return items * (pass_index - lap) / begin if begin else None

    def _pass_of(self, lap: int, number: int) -> tuple[int, int]:
        """Return the last own pass known to begin before item `number`, and its first item.

        A pass that begins exactly at `number` does not count. Whether it is known yet depends on
        prefetching, and the saved state must not.
        """
        begins = self._begins.get(lap, {}).copy()
        return max((one for one in begins.items() if one[1] < number), default=(lap, 0))
