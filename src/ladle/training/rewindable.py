"""Wraps a loader for tf.data and Keras's own loops, which may start an iterator at any time."""

import math
import threading
from collections.abc import Iterator
from functools import cached_property

from ladle._errors import StateError
from ladle.batch import Batch
from ladle.loader import Loader
from ladle.steering.loader_view import view_of
from ladle.training.callers import KerasUse, keras_call
from ladle.training.looks import AdapterLoop, at_the_start, peek_batch

# How many batches each use may take at no cost to the loader. None is anyone but Keras.
_FREE = {None: 1, "fit": 0, "predict": 0, "evaluate": math.inf}


class RewindableLoader:
    """Hands out iterators, on any thread. A look, a probe and a validation move nothing.

    Attributes:
        thread: the one that runs the consumer. tf.data may iterate on another.
        use: what Keras wants the newest iterator for, or None if someone else is asking.
    """

    def __init__(self, loader: Loader) -> None:
        self.loader, self.thread = loader, threading.get_ident()
        self.use: KerasUse | None = None
        self._lock = threading.Lock()
        self._loop: AdapterLoop | None = None

    @cached_property
    def example(self) -> Batch:
        """The batch that came next when this was first asked for. It tells shapes and types."""
        return peek_batch(self.loader)

    def batches(self, *, repeat: bool) -> Iterator[Batch]:
        """Yield one epoch, or one after another. Nothing is taken before it is asked for."""
        call = keras_call(threading.get_ident()) or keras_call(self.thread)
        use = self.use = None if call is None else call.use
        del call  # It holds the trainer's iterator, which holds this one.
        while use == "build":
            yield self.example
        loader = self.loader
        with self._lock:
            if use == "evaluate":
                view_of(loader).undo_look()
                loader = at_the_start(loader)
            loop = self._loop = AdapterLoop(loader, free=_FREE[use], repeat=repeat)
        try:
            while (batch := self._next(loop)) is not None:
                yield batch
        finally:
            loop.close()
            if loader is not self.loader:
                loader.close()

    def put_back(self) -> None:
        """End a look or a validation whose iterator is still held."""
        with self._lock:
            if self._loop is not None:
                self._loop.close()

    def _next(self, loop: AdapterLoop) -> Batch | None:
        with self._lock:
            if loop is not self._loop:
                raise StateError(
                    "A newer iterator over this data has begun, so this one cannot go on. "
                    "Use loader.copy() for a second loop with its own place."
                )
            return next(loop, None)
