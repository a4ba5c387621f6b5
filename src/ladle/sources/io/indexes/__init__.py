"""Builds the index of each file once, and keeps it."""

from ladle.sources.io.indexes.building import Build, Outcome, Request, indexes
from ladle.sources.io.indexes.container import Index, decode, encode
from ladle.sources.io.indexes.user_cache import cache_folder

__all__ = ["Build", "Index", "Outcome", "Request", "cache_folder", "decode", "encode", "indexes"]
