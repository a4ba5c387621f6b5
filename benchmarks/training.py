"""The training step: accumulation, the ledger, and growing the batch."""

ROWS = {}
