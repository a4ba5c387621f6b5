"""Builds the warnings given when a loaded state overrides the script's batch size or weights."""

import math

from ladle.orders.mixture import Mixture
from ladle.plan.plan import Plan
from ladle.plan.schedules import Sizing, Tokens, schedule_spec
from ladle.sources.combine.mix_arguments import weights_as_text

# Users filter the warnings by these words.
_OPENING = "The loaded state overrides"


def overrides(given: Sizing, loaded: Plan, ranks: int) -> dict[str, str]:
    """Return the warnings by topic. `given` is the size that the loader had before it loaded."""
    found, order = {}, loaded.timeline.order
    if not _is_same(given, loaded.sizing, loaded.place.samples, ranks):
        found["size overridden"] = (
            f"{_OPENING} {given.name}={_spelled(given)} with "
            f"{loaded.sizing.name}={_spelled(loaded.sizing)}. To keep your own, set "
            f"loader.{given.name} after load_state_dict."
        )
    if isinstance(order, Mixture) and order.weights.chosen[1] not in ((), order.weights.shares):
        chosen, saved = (
            weights_as_text(order.names, shares, 6)
            for shares in (order.weights.chosen[1], order.weights.shares)
        )
        found["weights overridden"] = (
            f"{_OPENING} the weights {chosen} with {saved}. To keep your own, set mix.weights "
            "after load_state_dict."
        )
    return found


def _is_same(one: Sizing, other: Sizing, samples: int, ranks: int) -> bool:
    """Tell whether two sizings give the same steps from here on."""
    if one.tokens != other.tokens:
        return False
    if (
        (one.per_rank == other.per_rank or ranks == 1)
        and not (isinstance(one.size, int) or isinstance(other.size, int))
        and schedule_spec(one.size).saved == schedule_spec(other.size).saved
    ):
        return True
    size = _settled(one, samples, ranks)
    return size is not None and size == _settled(other, samples, ranks)


def _settled(sizing: Sizing, samples: int, ranks: int) -> int | None:
    """Return the global size, if it is known never to change again."""
    if sizing.steps_unchanged(samples, 1) != math.inf:
        return None
    return sizing.for_copy().given(samples) * (ranks if sizing.per_rank else 1)


def _spelled(sizing: Sizing) -> str:
    size = sizing.size
    if isinstance(size, int):
        return repr(Tokens(size) if sizing.tokens else size)
    return str(getattr(size, "__name__", None) or repr(size))
