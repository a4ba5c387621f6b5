"""The types of columns, and the casts from Arrow to NumPy that keep their values."""
