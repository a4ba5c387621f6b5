"""TFRecord files."""

ROWS = {}
