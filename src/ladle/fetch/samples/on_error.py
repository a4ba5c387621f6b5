"""Repairs a batch in which samples have failed, by skipping, masking or replacing their rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ladle.fetch.samples.failure import Failure


class Repair(NamedTuple):
    """Maps each row of a repaired batch to the rows that were planned."""

    places: list[int]  # the planned row whose place it takes, padding included
    rows: list[int]  # the planned row whose data it holds
    ids: list[int]
    real: list[bool]
    failures: list[Failure]

    @classmethod
    def of(cls, failed: Mapping[int, Failure], count: int, ids: Sequence[int]) -> "Repair":
        """Plan the repair of `count` rows, padded to `ids`. Raise any failure that must stand."""
        first = failed[min(failed)]
        for row in sorted(failed):
            if failed[row].handling == "raise":
                failed[row].throw()
        places = list(range(len(ids)))
        rows, real = [place % count for place in places], [True] * len(ids)
        if first.handling != "replace":
            good = [row for row in range(count) if row not in failed]
            if not good and first.substitute_id is None:
                first.throw()
            if first.handling == "skip":
                places = good or [0]
            real = [place not in failed for place in places]
            rows = [(good or [0])[0] if rows[place] in failed else rows[place] for place in places]
        own: list[Any] = [failed[row].substitute_id if row in failed else ids[row] for row in rows]
        return cls(places, rows, own, real, list(failed.values()))


class Repaired(NamedTuple):
    """A batch's data with its `Repair`, passed on in place of the data. See `split_repair`."""

    data: Any
    repair: Repair


def filled(samples: list[Any], ids: Sequence[int]) -> tuple[list[Any], Repair | None]:
    """Return one sample for each row of the batch of `ids`, and the repair if any failed."""
    if Failure not in map(type, samples):
        short = len(samples) < len(ids)
        return (samples * -(-len(ids) // len(samples)))[: len(ids)] if short else samples, None
    failed = {row: sample for row, sample in enumerate(samples) if type(sample) is Failure}
    repair = Repair.of(failed, len(samples), ids)
    return [
        failed[row].substitute if row in failed else samples[row] for row in repair.rows
    ], repair


def with_repair(data: Any, repair: Repair | None) -> Any:
    return data if repair is None else Repaired(data, repair)


def split_repair(data: Any) -> tuple[Any, Repair | None]:
    return (data.data, data.repair) if type(data) is Repaired else (data, None)
