"""Caches the decoded blocks of the current shuffle window, and prefetches the next window.

A block is a run of samples that can only be decoded together. A window is the set of blocks that
`shuffle=True` mixes at one time. A hint is a list of the coming ids, which the loader sends ahead
of its reads. A gather is one read of many ids.

Tables read through `WindowCache`. Tar, TFRecord and JSON Lines files read through `RecordFiles` and
its `RecordCache`.
"""
