"""Sliding windows over one series or many."""

from ladle.sources.windows.source import Windows

__all__ = ["Windows"]
