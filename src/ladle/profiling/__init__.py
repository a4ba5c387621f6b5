"""Finds where a loader's time goes, and which workers it should have."""

from ladle.profiling.session import profile

__all__ = ["profile"]
