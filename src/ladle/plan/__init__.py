"""Cuts an order's positions into steps and epochs, and divides each step among the ranks.

Nothing here reads a sample.
"""
