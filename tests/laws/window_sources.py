"""Windows, as sources of the samples in rows.py."""

SOURCES = {}
