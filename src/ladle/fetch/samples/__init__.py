"""Samples and batches as values: how they are collated, stored, counted and marked as failed."""
