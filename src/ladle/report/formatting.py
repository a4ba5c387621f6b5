"""Formats numbers, sizes, durations and text for the report and the terminal."""

import re

_BYTES = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_TIMES = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"))
# Control characters, those that turn the direction of writing, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float) -> str:
    """Format a number with three significant digits, or as a whole number from 100 up."""
    if value == 0 or 100 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def count(amount: int, one: str, many: str = "") -> str:
    return f"{amount:,} {one if amount == 1 else many or one + 's'}"


def size(nbytes: int) -> str:
    power = min((nbytes.bit_length() - 1) // 10, len(_BYTES))
    if power < 1:
        return count(nbytes, "byte")
    return f"{number(nbytes / 1024**power)} {_BYTES[power - 1]}"


def duration(seconds: float) -> str:
    """Spell a time in its two largest units."""
    if seconds < 59.95:
        return f"{number(seconds * 1000)} ms" if 0 < seconds < 1 else f"{number(seconds)} s"
    at = next(at for at, (length, _) in enumerate(_TIMES) if round(seconds) >= length)
    (large, name), (small, small_name) = _TIMES[at : at + 2]
    whole, rest = divmod(round(seconds / small), large // small)
    return f"{whole:,} {name}" + f" {rest} {small_name}" * bool(rest)


def printable(text: str, *, lines: bool = False) -> str:
    """Escape control characters and other unprintable ones. `lines` keeps newlines and tabs."""
    kept = "\n\t" if lines else ""
    return _UNPRINTABLE.sub(lambda hit: hit[0] if hit[0] in kept else ascii(hit[0])[1:-1], text)
