"""The training step: accumulation, the ledger, and growing the batch."""

from . import step

ROWS = {"accumulate": [step.ACCUMULATE], "ledger": [step.LEDGER]}
