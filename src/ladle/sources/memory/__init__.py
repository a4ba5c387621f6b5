"""Readers of objects that the program already holds: arrays, data frames and datasets."""
