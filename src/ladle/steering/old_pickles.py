"""Upgrades a loader that was pickled before loaders kept their arguments and a history.

The plans, orders and draws in such a pickle have the attributes of that older release. Each is
rebuilt from those attributes, so that the loader continues at the same step with the same ids.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np

from ladle.fetch.draws.origins import origins
from ladle.fetch.iterators import LoaderCore
from ladle.orders.drawing import Classes, Drawing, Places
from ladle.orders.mixture import MixIds, Mixture
from ladle.orders.spec import order_spec
from ladle.orders.stripes import StripedSources
from ladle.plan.bucket_plan import BucketPlan
from ladle.plan.timelines.base import Timeline
from ladle.plan.timelines.buckets import BucketTimeline
from ladle.plan.timelines.mix.listed import MixTimeline
from ladle.plan.timelines.stripes import StripedTimeline
from ladle.plan.timelines.weighted import WeightedTimeline
from ladle.sources.reader import Reader


def renew(core: LoaderCore) -> None:
    plan, fetcher = core.cursor.plan, core.fetcher
    if hasattr(plan.timeline, "loads"):
        plan.timeline = plan.timeline.with_loads(_timeline(plan.timeline.without_echo()))
    else:
        plan.timeline = _timeline(plan.timeline)
    if isinstance(plan.timeline, BucketTimeline):
        new = BucketPlan(plan.timeline, plan.sizing, plan.epoch_length, plan.last)
        del vars(plan)["_grouping"]
        plan.__class__, plan.__dict__ = BucketPlan, vars(new) | vars(plan)
    rows = fetcher.spec.source
    fetcher.draws = [draw._replace(drawing=_drawing(draw.drawing, rows)) for draw in fetcher.draws]
    fetcher.forget()


def _timeline(old: Any) -> Timeline:
    own, spec = vars(old), order_spec(old.order)
    if isinstance(old, SimpleNamespace):  # stands in for the timelines of a mix
        order = vars(old.order)
        ids, orders = MixIds(order["sizes"]), order["_orders"]
        mixture = Mixture(order["weights"], order["length"], ids, None, orders, order["_name"])
        mix = MixTimeline(
            mixture, old.seed, _stripes(own["_sources"]) if "_sources" in own else None
        )
        changes = (change._replace(stripes=mix.stripes) for change in own["_changes"])
        return mix.replaced(changes=tuple(changes))
    if isinstance(old, StripedTimeline):
        return StripedTimeline(_stripes(old.order), old.samples, old.seed)
    if spec.grouping is not None and spec.grouping.sorting is not None:
        return BucketTimeline(old.order, spec.grouping, own["_segments"], old.seed, old.group_size)
    if spec.weighing is not None:
        return WeightedTimeline(spec.weighing, old.seed)
    assert isinstance(old, Timeline)
    return old


def _stripes(old: StripedSources) -> StripedSources:
    own = vars(old)
    sources = [(samples, blocks, None) for samples, blocks in own["_sources"]]
    return StripedSources(own["_striping"], sources, old.count, in_mix=own["_in_mix"])


def _drawing(old: Any, rows: Reader) -> Drawing:
    each, samples, replace, own_places, classes, same_class, ledger = old
    codes = None
    if classes is not None:
        codes = np.empty(samples, np.int64)
        codes[classes.members] = np.repeat(np.arange(len(classes.sizes)), classes.sizes)
        classes = Classes(classes.labels, classes.of_rows, codes)
    # In that release, `exclude_self` worked only for draws from the rows' own source.
    found = None if own_places is None else origins(rows, rows)
    of_rows, of_samples = found or (None, None)
    places = Places(samples, codes, of_samples, finds_origins=found is not None)
    return Drawing(each, places, replace, of_rows, classes, same_class, ledger)
