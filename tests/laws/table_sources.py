"""Tables, arrays on disk and images, as sources of the samples in rows.py."""

SOURCES = {}
