"""Gives files the names and versions used in shared indexes. Stored catalogs depend on these."""

import os
import re

from ladle.sources.io.files import File
from ladle.sources.remote.urls import unsigned

# The ETag of an object store, which is the same through every endpoint, and then any date.
_HASH_STAMP = re.compile(r'"([0-9a-f]{32}(?:-\d+)?)"(?:/.*)?')


def outer_url(file: File) -> str:
    """Return the outer part of a chained URL, such as "s3://b" of "zip://a::s3://b", or else ""."""
    is_inside = file.remote is not None and "::" in file.remote.url
    return unsigned(file.remote.url).partition("::")[2] if file.remote and is_inside else ""


def version(file: File) -> str:
    """Return a text that differs once the file has changed."""
    tag = _HASH_STAMP.fullmatch(file.stamp)
    return f"{file.size}:{tag[1] if tag else file.stamp}"


def names(file: File, folder: str | None) -> list[str]:
    """Return a file's names: its path relative to `folder`, if it has one, and then its full name.

    The relative path stays the same when the file and the folder are moved or mounted together.
    """
    identity, outer = file.identity, outer_url(file)
    whole = f"{identity}::{outer}"
    if folder is None or outer or (file.remote is None) == ("://" in folder):
        return [whole]
    # A URL's first three parts are its scheme, nothing, and its server or bucket.
    slash, root = ("/", 3) if file.remote else (os.sep, 1)
    ours, theirs = folder.rstrip(slash).split(slash), identity.split(slash)
    pairs = enumerate(zip(ours, theirs, strict=False))
    shared = next((at for at, (one, other) in pairs if one != other), min(len(ours), len(theirs)))
    if shared < root:
        return [whole]
    return [f"{len(ours) - shared}:{'/'.join(theirs[shared:])}", whole]
