"""Holds the decoded blocks of the current shuffle window, and prefetches the next.

A block is a run of samples that can only be decoded together. A window is the set of blocks that
`shuffle=True` mixes at one time. Tables read through `WindowCache`. Tar, TFRecord and JSON Lines
files read through `RecordFiles` and its `RecordCache`.
"""
