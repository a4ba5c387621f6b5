"""Every row that can be named on the command line, with its tables."""

from . import (
    audio,
    augment,
    auto,
    balance,
    drop_in,
    echo,
    files,
    growth,
    imports,
    in_memory,
    opening,
    pairs,
    paths,
    ragged,
    ranks,
    records,
    resize,
    series,
    start,
    step,
    training,
    workers,
)
from .fetching import remote, share
from .language import fill, memory, text, tokens

# The rows that run by default, and that fill the manual's table.
HEADLINES = {
    "arrays": [in_memory.ARRAYS],
    "tabular": [in_memory.TABULAR],
    "transport": [workers.TRANSPORT],
    "python": [workers.PYTHON],
    "latency": [workers.LATENCY],
    "resize": [resize.RESIZE],
    "start": [start.START, start.RESUME],
    "import": [imports.IMPORT],
    "windows": [series.WINDOWS],
    "runs": [series.RUNS],
    "tfrecord": [records.TFRECORD],
    "facts": paths.FACTS,
    "wrapped": paths.WRAPPED,
    "ragged": [ragged.RAGGED],
    "jpeg": [files.JPEG],
    "augment": [augment.AUGMENT],
    "audio": [audio.AUDIO],
    "echo": [echo.TRAINING],
    "pairs": [pairs.READS, pairs.SIAMESE],
    "balance": [balance.BALANCE, balance.EVEN],
    "prune": [training.PRUNE],
    "ranks": [ranks.SCALE],
    "share": [share.SHARES],
    "remote": [remote.REMOTE],
    "text": [text.TEXT],
    "tokens": [tokens.TOKENS],
    "fill": [fill.FILL],
    "auto": auto.TABLES,
    "growth": [growth.GROWTH],
    "drop-in": drop_in.HEADLINES,
    "text-memory": [memory.MEMORY],
    "ledger": [step.LEDGER],
    "draws": series.DRAWS,
    "parquet": [files.VECTORS, files.COLUMNS],
    "accumulate": [step.ACCUMULATE],
    "flipped": [training.FLIPPED],
    "grow": [training.GROW],
    "echo-auto": [echo.AUTO],
    "echo-memory": [echo.MEMORY],
}

ROWS = HEADLINES | {
    "open": opening.TABLES,
    "drop-in-more": drop_in.OTHERS,
}

TABLES = {table.name: table for tables in ROWS.values() for table in tables}
