"""TFRecords and tar shards, as sources of the samples in rows.py."""

SOURCES = {}
