"""The CSV reader.

`text` splits a file's bytes into fields, and `header` finds its delimiter and column names.
`indexing` reads each file once, and stores what `values`, `losses`, `quotes` and `encoding` find in
it. From those findings `inference` chooses each column's type, and `source` decodes the blocks.
"""

from ladle.sources.formats.csv.source import Csv, is_csv

__all__ = ["Csv", "is_csv"]
