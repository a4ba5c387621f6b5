"""Pools that run tasks, inline or on threads or processes, and the queue that feeds them."""
