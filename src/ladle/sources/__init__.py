"""Reads samples by id. Nothing here knows about steps."""
