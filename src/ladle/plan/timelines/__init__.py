"""Timelines, which lay an order's passes end to end and map their positions to ids."""
