"""JPEG files and Parquet."""

ROWS = {}
