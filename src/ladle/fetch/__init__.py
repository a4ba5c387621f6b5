"""Turns planned steps into batches: prefetching, workers, shared memory and collation.

A `for` loop over a loader runs in `iterators`, which asks the `Fetcher` for each step. The fetcher
passes the step to an engine, which decides what is read when. Start reading at those three.
"""
