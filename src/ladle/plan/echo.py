"""`Echo`, the user's settings for data echoing, and the shape of its buffer."""

import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from ladle._assignments import Settings
from ladle._checks import byte_count, whole

# Factors are whole multiples of 1 / SCALE, which holds hundredths, thirds and sevenths exactly.
SCALE = 3_603_600
MAX_FACTOR = 256
_DEPTH, _MOST_DEPTH = 4, 8


class Echo(Settings):
    """Reads each sample once a pass and uses it several times, for when loading is the bottleneck.

    Pass it as a loader's `echo`. Samples wait in a sliding buffer, which spreads their uses at
    random, so no batch holds a sample twice. `augment` runs again at each use.

    - `factor`: how many times each sample is used, from 1 to 256. With 2.5, half are used twice and
      half three times. `"auto"` keeps choosing about the least factor at which the training loop
      does not wait.
    - `buffer`: the most that all ranks together keep for later uses. Give an int for samples, or
      text such as `"2GiB"` for bytes. It must hold two global batches, or the whole source. For a
      stream it must be given in samples, and hold five global batches.
    - `max_factor`: the highest factor that `"auto"` may choose.
    """

    def __init__(
        self, factor: float | Literal["auto"], *, buffer: int | str = 4096, max_factor: float = 8
    ) -> None:
        auto = isinstance(factor, str) and factor == "auto"
        self._spec = EchoSpec(
            auto,
            SCALE if auto else scaled("Echo's factor", factor),
            scaled("max_factor", max_factor),
            samples=None if isinstance(buffer, str) else whole("buffer", buffer),
            nbytes=byte_count("buffer", buffer) if isinstance(buffer, str) else None,
        )
        self._given = f"Echo({factor!r}, buffer={buffer!r})"

    def __repr__(self) -> str:
        return self._given


class EchoSpec(NamedTuple):
    """The checked arguments of an `Echo`. The factors are multiplied by `SCALE`."""

    auto: bool
    factor: int
    max_factor: int
    samples: int | None  # the buffer, if it was given in samples
    nbytes: int | None  # the buffer, if it was given in bytes

    def buffer(self, sample_bytes: Callable[[], int]) -> "Buffer":
        """Return the buffer's capacity. `sample_bytes` is called only for a buffer in bytes."""
        if self.nbytes is None:
            return Buffer(self.samples or 0)
        return Buffer(self.nbytes // sample_bytes(), self.nbytes)


def echo_spec(echo: Echo) -> EchoSpec:
    return echo._spec  # noqa: SLF001


def scaled(name: str, factor: Any) -> int:
    """Check an echo factor, and return it multiplied by `SCALE`."""
    if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
        raise TypeError(f"{name} is {factor!r}. Give a number from 1 up, such as 4 or 1.5.")
    if not 1 <= float(factor) <= MAX_FACTOR:
        raise ValueError(f"{name} is {factor}. Use a number from 1 to {MAX_FACTOR}.")
    return round(Fraction(float(factor)) * SCALE)


class BufferShape(NamedTuple):
    """An echo buffer as `queues` queues of `depth` loads. Queue `p % queues` serves position p.

    A load never leaves its queue, so a step of at most `queues` positions cannot hold it twice.
    If the number of ranks divides `queues`, all uses of a load go to the same rank.
    """

    queues: int
    depth: int


class Buffer(NamedTuple):
    """The capacity of an echo buffer, over all ranks."""

    samples: int
    nbytes: int | None = None  # if it was given in bytes

    def shape(self, size: int, largest: int, ranks: int, samples: int | None) -> BufferShape:
        """Choose a shape for steps of `size`, which may later grow to `largest`.

        `samples` is the length of a pass, or None for a stream. The number of queues is a multiple
        of the global size, so that the shape does not depend on the number of ranks.
        """
        multiple = size if size % ranks == 0 else ranks
        least = -(-largest // multiple) * multiple
        if samples is None:
            # To see a stream's end in time, each queue also holds `depth + 3` items read ahead.
            queues = max(least, self.samples // (2 * _DEPTH + 3) // multiple * multiple)
            depth, needed = (self.samples // queues - 3) // 2, 5 * least
        else:
            # More queues let the batch grow further, and a deeper buffer mixes better.
            queues = max(least, min(self.samples // _DEPTH, samples // 5) // multiple * multiple)
            depth, needed = self.samples // queues, min(2 * least, samples)
        if self.samples < needed:
            raise ValueError(
                f"An echo buffer of {self} is too small to keep a sample from standing twice in "
                f"a global batch of {largest}. Use a buffer of at least {self.spell(needed)}."
            )
        return BufferShape(queues, max(1, min(depth, _MOST_DEPTH)))

    def spell(self, samples: int) -> str:
        if self.nbytes is None or not self.samples:
            return f"{samples} samples"
        return f"{samples} samples (about {-(-samples * self.nbytes // self.samples)} bytes)"

    def __str__(self) -> str:
        return self.spell(self.samples)
