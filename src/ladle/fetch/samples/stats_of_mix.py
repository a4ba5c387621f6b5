"""Computes the share and passes of a mix's sources from the plan, at no cost to any batch."""

from collections.abc import Callable

from ladle.fetch.samples.stats_snapshot import SourceStats
from ladle.plan.plan import Plan
from ladle.plan.timelines.mix.bucketed import BucketedMixTimeline
from ladle.plan.timelines.mix.listed import MixTimeline


def source_stats(
    plan: Plan, stream_passes: Callable[[int, int], float | None]
) -> dict[str | int, SourceStats]:
    """Describe a mix's sources. `stream_passes` takes a stream's number and its items so far."""
    loads, (pass_index, position) = plan.timeline.without_echo(), plan.place.on_timeline
    if not isinstance(loads, (MixTimeline, BucketedMixTimeline)):
        return {}
    mix = loads.mix if isinstance(loads, BucketedMixTimeline) else loads
    counts = loads.turns_had(pass_index, plan.timeline.oldest_load(pass_index, position))
    shares, sizes, names = mix.order.weights.shares, mix.order.sizes, mix.order.names
    weight, total = sum(shares), sum(counts)
    return {
        names[source] if names else source: SourceStats(
            weight=shares[source] / weight,
            share=count / (total or 1),
            samples=count,
            passes=count / sizes[source] if sizes[source] else stream_passes(source, count),
        )
        for source, count in enumerate(counts)
    }
