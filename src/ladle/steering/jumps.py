"""Implements `Loader.ids_at`, `seek` and `skip`: finds a step's plan, and moves the fetcher."""

from collections.abc import Iterator
from contextlib import contextmanager

from ladle._keys import Ids
from ladle.fetch.iterators import LoaderCore
from ladle.plan import seeking
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing


def ids_at(core: LoaderCore, step: int) -> Ids:
    plan = core.cursor.next_plan(after_break=False)
    if step >= plan.place.step and not plan.history.future:
        # A `break` changes future steps, but not the steps that the history has recorded.
        plan = core.cursor.next_plan()
    return seeking.ids_at(plan, step)


def seek(core: LoaderCore, step: int, first: Sizing) -> None:
    """Move the loader to `step`. `first` is the batch size that the loader was built with."""
    plan, fetcher = core.cursor.next_plan(after_break=False), core.fetcher

    def read(found: Plan) -> None:
        if fetcher.stream_state and found.place.pass_index < plan.place.pass_index:
            fetcher.stream_state.check_way_back(found.place.pass_index)
        fetcher.read_stream_ahead(found)

    fetcher.forget()
    with _passing_over(core):
        core.cursor.jump_to(seeking.sought(plan, step, first, read))


def skip(core: LoaderCore, steps: int) -> None:
    if core.cursor.dropped_look():
        core.undo_look()
    plan = core.cursor.next_plan()
    with _passing_over(core):
        found = seeking.skipped(plan, steps, core.fetcher.read_stream_ahead)
        core.cursor.jump_to(found, ends_loop=found.epoch != plan.epoch)


@contextmanager
def _passing_over(core: LoaderCore) -> Iterator[None]:
    try:
        yield
    except BaseException:
        core.fetcher.forget()  # The cursor has stayed, and a stream may have been read past it.
        raise
    core.fetcher.pass_over()
