"""The timelines of a `Mix`.

A *turn* is a position, counted through all the passes of the mix. Each turn goes to one source, and
takes that source's next position, which is counted through all of the source's own passes.

`turns.py` deals the turns. `listed.py` is the timeline of a list of sources with ids, and
`named.py` extends it to names and streams. `edits.py` fits a loaded state to a mix whose sources
have changed, and `leavers.py` keeps its entries for those that have left. `one_stream.py` shows a
plan as one of the mix's streams sees it. `bucketed.py` sorts either timeline's passes by length.
"""

from types import SimpleNamespace
from typing import Any


def __getattr__(name: str) -> Any:
    # The names in pickles of an earlier release. `steering/old_pickles.py` renews what they hold.
    if name == "WeightChange":
        from ladle.plan.timelines.mix.turns import WeightChange

        return WeightChange
    if name == "MixTimeline":
        return SimpleNamespace
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
