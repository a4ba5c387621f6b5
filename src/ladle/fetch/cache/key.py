"""Computes a disk cache's key: a digest of all the data and code that decide a prepared sample.

A cache must never be stale. So in doubtful cases the digest changes, which only costs a cold cache.

The digest is taken in two rounds. The first round covers what Ladle 0.1.0 covered. It must never
change, because existing cache files are named after it. Inputs that the first round misses are *set
aside*, and the second round adds them. A file that is named after the first round's digest is
reused only if that round missed nothing.
"""

from contextlib import suppress

from ladle.fetch.cache.parts import ObjectWalk
from ladle.fetch.cache.walk import Key, Trust, WalkContext


def content_key(value: object, ignored: str) -> str:
    """Return the digest after which a new cache is named."""
    return content_keys(value, ignored).digest


def content_keys(value: object, ignored: str) -> Key:
    """Digest values, code and the files that they name. Skip files under the folder `ignored`."""
    context = WalkContext(ignored, enters_libraries=False)
    key = ObjectWalk(context, ()).key(value, Trust.NONE)
    if key.older and context.met_library_elsewhere:
        # Ladle 0.1.0 digested a library outside the main folders as user code. Repeat that to find
        # its cache file. If the walk fails, 0.1.0 failed too, and stored no file.
        with suppress(Exception):
            walk = ObjectWalk(WalkContext(ignored, enters_libraries=True), ())
            return key._replace(older=walk.key(value, Trust.LIBRARY).older)
        return key._replace(older=None)
    return key
