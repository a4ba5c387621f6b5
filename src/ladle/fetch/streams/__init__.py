"""Reads a stream in order, and finds its place again after a resume.

A stream's "own state" is what the user's iterable returns from `state_dict`. A snapshot is that
state, taken just before some item.

`StreamReader` holds the items that the plan needs, and gets them from a `StreamState`. That reads a
whole stream, or each of the rank's parts, one pass at a time with `read_pass`.

In a mix, each stream has a state and a reader of its own, under a `MixState` and a `MixReader`.
"""
