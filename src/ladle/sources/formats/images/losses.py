"""Warns about the values that decoding an image has lost or changed."""

from enum import Enum

from ladle._warnings import warn

_KEEP = "Pass {option} to get the stored values."
_BY_HAND = "To get them all, turn decoding off and decode the file's bytes yourself."


class Loss(Enum):
    """One way in which decoded pixels differ from the file. The value completes the warning."""

    LOW_BITS = f"has 16-bit values, which are cut to 8 bits. {_KEEP}"
    RANGE = f"has values of another range, which are mapped to 0..255. {_KEEP}"
    PALETTE = f"has a palette, and gives its colours' brightness, not its class numbers. {_KEEP}"
    ALPHA = "has transparency, which is dropped. Ask for 4 channels, or pass {option}."
    FRAMES = f"has several frames or pages, and only the first is read. {_BY_HAND}"
    BANDS = f"has extra bands, which are dropped. {_BY_HAND}"


# The losses already reported, by source. A source cannot hold these itself, because an
# `EncodedImage` that comes out of a cache is decoded far from its source.
_reported: dict[str, dict[Loss, object]] = {}


def reset_warnings(source: str) -> None:
    """Let a new source warn, even if an earlier one on the same files has."""
    _reported.pop(source, None)


def warn_once(
    source: str, image: str, losses: list[Loss], option: str = 'channels="stored"'
) -> None:
    """Warn of each loss that this process has not yet reported for `source`.

    `option` is how a user asks that reader for the stored values.
    """
    reported, claim = _reported.setdefault(source, {}), object()
    for loss in losses:
        # `setdefault` is atomic, so only one of several threads warns.
        if reported.setdefault(loss, claim) is claim:
            try:
                warn(f"The image {image} {loss.value.format(option=option)}")
            except Warning:
                # A filter has made this an error, so a second try must fail too.
                del reported[loss]
                raise
