"""Readers of files, and what they share: finding files, reading them and keeping indexes."""
