"""Turns planned steps into data: workers, read-ahead, shared memory and collation."""
