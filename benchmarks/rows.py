"""Every row that can be named on the command line, with its tables."""

from . import (
    auto,
    balance,
    drop_in,
    echo,
    files,
    imports,
    in_memory,
    records,
    resize,
    series,
    start,
    training,
    workers,
)

ROWS = {
    "arrays": [in_memory.ARRAYS],
    "tabular": [in_memory.TABULAR],
    "transport": [workers.TRANSPORT],
    "python": [workers.PYTHON],
    "latency": [workers.LATENCY],
    "resize": [resize.RESIZE],
    "start": [start.START, start.RESUME],
    "import": [imports.IMPORT],
    "echo": [echo.TRAINING, echo.AUTO, echo.MEMORY],
    **auto.ROWS,
    **balance.ROWS,
    **series.ROWS,
    **records.ROWS,
    **files.ROWS,
    **training.ROWS,
    **drop_in.ROWS,
}

TABLES = {table.name: table for tables in ROWS.values() for table in tables}
