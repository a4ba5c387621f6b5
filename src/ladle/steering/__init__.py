"""Turns measurements into decisions."""
