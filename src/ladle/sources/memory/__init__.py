"""Readers of what the program already holds: arrays, frames and datasets."""
