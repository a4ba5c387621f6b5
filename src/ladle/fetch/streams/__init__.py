"""Reads a stream in order, and finds its place again after a resume."""
