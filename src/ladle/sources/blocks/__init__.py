"""Holds the decoded blocks of the current shuffle window, and prefetches the next."""
