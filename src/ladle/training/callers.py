"""Finds out what a trainer wants batches for, from the calls that it is in.

Keras and Lightning use one protocol to train, to validate and to probe, and a user's own look at a
batch uses it too. None of them says which it is.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

KerasUse = Literal["build", "fit", "evaluate", "predict"]
_USES: dict[str, KerasUse] = {
    "_maybe_symbolic_build": "build",
    "_symbolic_build": "build",
    "fit": "fit",
    "evaluate": "evaluate",
    "predict": "predict",
}


class KerasCall(NamedTuple):
    """The loop of a Keras model that is asking for data, and its local variables."""

    use: KerasUse
    variables: dict[str, Any]


def keras_call(thread: int) -> KerasCall | None:
    """Return the innermost loop of a model that a thread is in, or None if a callback is asking."""
    for module, frame in _calls(sys._current_frames().get(thread)):  # noqa: SLF001
        if module.startswith("keras.src.callbacks."):
            return None
        is_trainer = module.startswith("keras.src.") and module.endswith(".trainer")
        if is_trainer and (use := _USES.get(frame.f_code.co_name)):
            variables = dict(frame.f_locals)
            # On JAX, `predict` builds a model by itself, before it begins to collect outputs.
            probes = use == "predict" and "outputs" not in variables
            return KerasCall("build" if probes else use, variables)
    return None


def lightning_is_fetching() -> bool:
    """Tell whether one of Lightning's loops is asking for data, on this thread."""
    calls = _calls(sys._getframe())  # noqa: SLF001
    return any(module == "lightning.pytorch.utilities.combined_loader" for module, _ in calls)


def _calls(frame: FrameType | None) -> Iterator[tuple[str, FrameType]]:
    while frame is not None:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back
