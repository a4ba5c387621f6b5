"""Chooses the type and batch form of each column, and casts Arrow's values to NumPy."""
