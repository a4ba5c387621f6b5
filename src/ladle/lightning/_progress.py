"""Rewrites Lightning's progress counters in a checkpoint, to match the loader's state.

On resuming, Lightning guesses from the counters in which hook the checkpoint was made. A wrong
guess skips a validation, counts an interrupted epoch as finished, or runs an empty epoch. So the
counters are put in one of two forms that resume correctly: before an epoch, or between two batches.
"""

from typing import Any

_STAGES = ("ready", "started", "processed", "completed")


def settle(loop: dict[str, Any], back_to: int | None, *, validating: bool) -> None:
    """Rewrite the fit loop's state. `back_to` is the first batch that is to be run again."""
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    validation = loop["epoch_loop.val_loop.batch_progress"]
    ready, started, epoch, _ = (epochs["current"][stage] for stage in _STAGES)
    current = batches["current"]
    done = current["ready"] if back_to is None else back_to
    total = batches["total"]["ready"] - current["ready"] + done
    is_last = batches["is_last_batch"] and back_to is None
    validated = validation["is_last_batch"] and len(set(validation["current"].values())) == 1
    may_owe_validation = back_to is None and (
        current["completed"] < current["processed"] or (validating and not validated)
    )
    if started <= epoch:
        may_owe_validation = False
        if is_last or ready > started or not current["ready"]:
            started, done, is_last = epoch, 0, False
        else:
            # `max_steps` or `should_stop` ended it early.
            started, epoch = epoch, epoch - 1
    epochs.update(total=_counts(started, epoch), current=_counts(started, epoch))
    batches.update(total=_counts(total, total), current=_counts(done, done), is_last_batch=is_last)
    # An unfinished batch there makes Lightning validate, if that is due at this place.
    unfinished = _counts(int(may_owe_validation), 0)
    validation.update(total=unfinished, current=_counts(0, 0), is_last_batch=False)


def _counts(begun: int, finished: int) -> dict[str, int]:
    return dict(zip(_STAGES, (begun, begun, finished, finished), strict=True))
