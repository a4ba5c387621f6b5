"""The engines, which decide what is read when. Every engine delivers the same batches.

Terms used in this package:
    position: an index into one pass of the order. The timeline maps positions to sample ids.
    span: evenly spaced positions within one pass.
    chunk: the samples that one read task covers: part of a step, or several steps.
    slab: memory allocated ahead for a batch's large columns. Workers write rows straight into it.
    assembly: a task that builds a batch from samples already read, and runs callbacks on it.
    load: one read of a sample into the sample buffer. Under echo, a load has several uses.
    steering: changing a setting, such as the batch size, while the loader runs.
"""
