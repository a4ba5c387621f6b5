"""Every row that can be named on the command line, with its tables."""

from . import imports, in_memory, resize, start, workers

ROWS = {
    "arrays": [in_memory.ARRAYS],
    "tabular": [in_memory.TABULAR],
    "transport": [workers.TRANSPORT],
    "python": [workers.PYTHON],
    "latency": [workers.LATENCY],
    "resize": [resize.RESIZE],
    "start": [start.START, start.RESUME],
    "import": [imports.IMPORT],
}

TABLES = {table.name: table for tables in ROWS.values() for table in tables}
