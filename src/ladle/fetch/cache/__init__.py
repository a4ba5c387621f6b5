"""The cache of prepared samples, in memory or on disk."""
