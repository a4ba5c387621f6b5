"""The drop-in for torch's DataLoader. Torch decides its order, and Ladle carries its batches.

It has a scheduler of its own, in `epoch.py`, because its contract is not that of Ladle's engines.
Torch gives whole batches to its workers in turn, and each worker has its own seed and its own copy
of the dataset, so a batch depends on which worker made it. The engines give any samples to any
worker, since no result may depend on that. The two share only the handling of a worker process,
and the transport through shared memory.
"""
