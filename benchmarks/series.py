"""Windows and runs over a long series, and draws."""

ROWS = {}
