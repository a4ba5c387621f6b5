"""Each library's way to read a dataset in workers.

A contender is a generator of shuffled `(x, y)` batches that takes `(dataset, passes)`. It crosses
from one pass to the next without a stop, so nobody's queues drain at the end of an epoch.
"""

import gc
import itertools
import math
import mmap
import multiprocessing
import os
import queue
import threading
from contextlib import closing
from functools import partial

import numpy as np

BATCH_SIZE = 64
PROCESSES = 2


def id_batches(length, passes):
    rng = np.random.default_rng(0)
    for _ in itertools.count() if passes == math.inf else range(passes):
        ids = rng.permutation(length).tolist()
        for start in range(0, length, BATCH_SIZE):
            yield ids[start : start + BATCH_SIZE]


def share(length, passes, worker):
    return itertools.islice(id_batches(length, passes), worker, None, PROCESSES)


def collate(samples, out=None):
    rows, labels = zip(*samples, strict=True)
    return np.stack(rows, out=out), np.array(labels)


def read_batch(dataset, ids, out=None):
    return collate([dataset[i] for i in ids], out)


def with_ladle(dataset, passes, *, pool="Processes", count=PROCESSES, **options):
    import ladle

    loader = ladle.Loader(
        dataset,
        batch_size=BATCH_SIZE,
        shuffle=True,
        seed=0,
        epoch_length=ladle.Passes(passes),
        workers=getattr(ladle, pool)(count, **options),
    )
    with closing(loader):
        yield from loader


def with_torch(dataset, passes, *, workers=PROCESSES, tensors=False, in_order=False):
    from torch.utils.data import DataLoader

    # Forked workers copy every page that the garbage collector touches.
    gc.freeze()
    # One unbroken loop keeps the workers alive, as persistent_workers would, and also busy.
    # Tensors are stacked straight into shared memory, which suits large batches; small ones
    # travel faster pickled as NumPy arrays. Out of order, no worker waits for another, but
    # handing out each task costs more with every worker.
    yield from DataLoader(
        dataset,
        batch_sampler=id_batches(len(dataset), passes),
        num_workers=workers,
        prefetch_factor=2,
        in_order=in_order,
        collate_fn=None if tensors else collate,
    )


def with_grain(dataset, passes, *, batch_fn=None):
    import grain

    samples = grain.MapDataset.source(dataset).shuffle(seed=0)
    samples = samples.repeat(None if passes == math.inf else passes)
    # Reader threads only contend for the GIL here. With batching as the last step, Grain's own
    # batch_fn stacks straight into shared memory.
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    options = grain.MultiprocessingOptions(num_workers=PROCESSES, per_worker_buffer_size=4)
    batches = samples.batch(BATCH_SIZE, batch_fn=batch_fn).to_iter_dataset(inline)
    with closing(iter(batches.mp_prefetch(options))) as iterator:
        yield from iterator


def with_nodes(dataset, passes):
    from torchdata import nodes

    # A task is a whole batch, so one message each way carries 64 samples.
    batches = nodes.ParallelMapper(
        nodes.IterableWrapper(id_batches(len(dataset), passes)),
        partial(read_batch, dataset),
        num_workers=PROCESSES,
        method="process",
        in_order=False,
        snapshot_frequency=0,
    )
    yield from nodes.Loader(batches)


def spdl_subprocesses(produce, dataset, passes, *, buffer_size, arena=lambda: None):
    """Run `produce(dataset, id_batches)` in each process, on that process's share of the ids."""
    from spdl.pipeline import iterate_in_subprocess

    return [
        iterate_in_subprocess(
            partial(produce, dataset, share(len(dataset), passes, worker)),
            buffer_size=buffer_size,
            mp_context="fork",
            arena=arena(),
        )
        for worker in range(PROCESSES)
    ]


def in_turn(sources):
    for batches in zip(*sources, strict=True):
        yield from batches


def as_completed(sources):
    from spdl.pipeline import build_pipeline
    from spdl.pipeline.defs import Merge, PipelineConfig, SinkConfig, SourceConfig

    branches = [PipelineConfig(SourceConfig(source), [], SinkConfig(4)) for source in sources]
    config = PipelineConfig(Merge(branches), [], SinkConfig(8))
    pipeline = build_pipeline(config, num_threads=PROCESSES, use_thread_output_queue=True)
    with pipeline.auto_stop():
        yield from pipeline


def with_spdl_arena(dataset, passes):
    from spdl.pipeline import SharedMemorySegmentPool

    def produce(dataset, todo):
        # The arena copies a batch before it asks for the next, so one buffer serves them all.
        # A fresh buffer for each batch costs a third of the speed.
        out = np.stack([dataset[0][0]] * BATCH_SIZE)
        return (read_batch(dataset, ids, out) for ids in todo)

    # An arena has one writer, so each process gets its own. The pool hands out views, where the
    # ring buffer copies out and is ten times slower.
    pool = partial(SharedMemorySegmentPool, dataset[0][0].nbytes * BATCH_SIZE + 4096, count=3)
    yield from in_turn(spdl_subprocesses(produce, dataset, passes, buffer_size=2, arena=pool))


def with_spdl_processes(dataset, passes):
    def produce(dataset, todo):
        return (read_batch(dataset, ids) for ids in todo)

    # Workers that know their own ids need no messages from the consumer's process, as a
    # pipeline with a process pool does. Merged as they finish, neither waits for the other.
    yield from as_completed(spdl_subprocesses(produce, dataset, passes, buffer_size=8))


def with_spdl_threads(dataset, passes, *, threads, pinned=False):
    from spdl.pipeline import PipelineBuilder

    each, turns = threads // PROCESSES, multiprocessing.get_context("fork").SimpleQueue()
    for turn in range(PROCESSES):
        turns.put(turn)

    def produce(dataset, todo):
        if pinned:
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, {cores[turns.get() % len(cores)]})
        # A task per batch is several times as fast as a task per sample.
        builder = PipelineBuilder().add_source(todo)
        builder = builder.pipe(partial(read_batch, dataset), concurrency=each).add_sink(each)
        pipeline = builder.build(num_threads=each, use_thread_output_queue=True)
        with pipeline.auto_stop():
            yield from pipeline

    # The threads are split over processes because one GIL cannot wake them all in time.
    yield from in_turn(spdl_subprocesses(produce, dataset, passes, buffer_size=each))


def with_bare_processes(dataset, passes, *, slots):
    """Forked workers write rows into reused shared memory; a batch lasts until the next."""
    context = multiprocessing.get_context("fork")
    row = dataset[0][0]

    def shared(dtype, *shape):
        memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(memory, dtype).reshape(shape)

    x = shared(row.dtype, PROCESSES, slots, BATCH_SIZE, *row.shape)
    y = shared(np.int64, PROCESSES, slots, BATCH_SIZE)
    free = [context.Semaphore(slots) for _ in range(PROCESSES)]
    done = context.SimpleQueue()

    def work(worker):
        for step, ids in enumerate(share(len(dataset), passes, worker)):
            free[worker].acquire()
            rows, labels = x[worker, step % slots], y[worker, step % slots]
            for place, index in enumerate(ids):
                rows[place], labels[place] = dataset[index]
            done.put((worker, step % slots))
        done.put(None)

    for worker in range(PROCESSES):
        context.Process(target=work, args=(worker,), daemon=True).start()
    # In the order they finish, so that a slow core does not hold back the other.
    for _ in range(PROCESSES):
        for worker, slot in iter(done.get, None):
            yield x[worker, slot], y[worker, slot]
            free[worker].release()


def with_bare_threads(dataset, passes, *, threads):
    """Each thread reads whole batches, which are handed over in whatever order they finish."""
    todo, lock, done = id_batches(len(dataset), passes), threading.Lock(), queue.SimpleQueue()

    def take():
        with lock:
            return next(todo, None)

    def work():
        for ids in iter(take, None):
            done.put(read_batch(dataset, ids))
        done.put(None)

    for _ in range(threads):
        threading.Thread(target=work, daemon=True).start()
    for _ in range(threads):
        yield from iter(done.get, None)
