"""Computes a disk cache's key: a digest of all the data and code that decide a prepared sample.

A cache must never be stale, so when in doubt the digest changes, which costs only a cold cache.

The digest is taken in two rounds. The first is all that Ladle 0.1.0 took, and must never change,
since stored caches are named after it. It sets aside the inputs that it passes over, and the second
round adds those. A file with the first round's name is good only if nothing was set aside.
"""

from contextlib import suppress

from ladle.fetch.cache.parts import ObjectWalk
from ladle.fetch.cache.walk import Key, Trust, WalkContext


def content_key(value: object, ignored: str) -> str:
    """Return the digest after which a new cache is named."""
    return content_keys(value, ignored).digest


def content_keys(value: object, ignored: str) -> Key:
    """Digest values, code and the files that they name, but for the folder `ignored`."""
    context = WalkContext(ignored, enters_libraries=False)
    key = ObjectWalk(context, ()).key(value, Trust.NONE)
    if key.older and context.met_library_elsewhere:
        # Ladle 0.1.0 took such a library for the user's code, and stored nothing if that failed.
        with suppress(Exception):
            walk = ObjectWalk(WalkContext(ignored, enters_libraries=True), ())
            return key._replace(older=walk.key(value, Trust.LIBRARY).older)
        return key._replace(older=None)
    return key
