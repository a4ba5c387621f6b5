"""Reads a stream in order, and finds its place again after a resume.

A stream's "own state" is what the user's iterable returns from `state_dict`. A snapshot is that
state, taken just before some item.
"""
