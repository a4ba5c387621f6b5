"""Finds, reads, decompresses and indexes files, whatever their format."""
