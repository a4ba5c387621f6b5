"""Cuts the stream of positions into steps. Nothing here reads a sample."""
