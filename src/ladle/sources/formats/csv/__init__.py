"""CSV: bytes become cells of `text`, the `header` is found, and `inference` reads the `values`."""

from ladle.sources.formats.csv.source import Csv, is_csv

__all__ = ["Csv", "is_csv"]
