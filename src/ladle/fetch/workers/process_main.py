"""The entry point of a worker process: load the spec, then run tasks until the socket closes."""

import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import cast

from ladle._errors import LadleError, WorkerError
from ladle.fetch.pipeline.context import Heartbeat, WorkerContext
from ladle.fetch.pipeline.global_seeds import GlobalSeeds
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.read_threads import stay_on_one_core
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Address, Bytes, Mappings
from ladle.fetch.transport.channel import Channel
from ladle.fetch.workers import messages, spec_pickling

HEARTBEAT_BYTES = 16
IN_WORKER = "LADLE_WORKER"


def as_heartbeat(memory: Bytes | None) -> Heartbeat:
    """View shared memory as a heartbeat. With None, the loader cannot see the worker's row."""
    return [0, 0] if memory is None else cast(Heartbeat, memory.data.cast("B").cast("q"))


def main(number: int, connection: int, arena: int, parent: int) -> None:
    """Serve the loader. `connection` and `arena` are file descriptors, and `parent` is a pid."""
    for descriptor in (connection, arena):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=die_with, args=(parent,), daemon=True).start()
    channel = Channel(socket.socket(fileno=connection))
    with closing(channel.socket), suppress(EOFError, ConnectionError):
        _serve(number, channel, Mappings(arena))


def die_with(parent: int) -> None:
    """End this process if it is orphaned while it is too busy to notice the closed socket."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)
    os._exit(1)


def _serve(number: int, channel: Channel, mappings: Mappings) -> None:
    pickling.mappings = mappings
    address: Address | None = pickle.loads(receive(channel))
    pickled_spec = pickle.loads(receive(channel))
    heartbeat = as_heartbeat(address and mappings.view(address))
    stops: list[int] = []
    try:
        spec, _classes = spec_pickling.unpack(pickled_spec, mappings)
        if spec.read_threads is not None and spec.can_use_read_threads:
            stay_on_one_core(number, spec.read_threads[1])
        seeds = GlobalSeeds(spec.seed)
        # A stop waits for the open hooks, so that whatever they open is closed.
        signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
        pipeline = Pipeline(spec, number, WorkerContext(heartbeat, seeds))
    except Exception as error:
        channel.send(pickling.dumps(_start_failure(number, error)))
        return
    del pickled_spec
    with _closed_at_exit(pipeline):
        if stops:
            return
        seeds.start()
        channel.send(pickling.dumps(None))
        while True:
            channel.send(messages.answer(receive(channel), pipeline, mappings))


@contextmanager
def _closed_at_exit(pipeline: Pipeline) -> Iterator[None]:
    """Run the close hooks at the end, or when told to stop in the middle of a sample."""

    def close() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pipeline.close()

    def terminate(number: int, frame: object) -> None:
        try:
            close()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        close()


def receive(channel: Channel) -> bytearray:
    message = channel.receive()
    assert message is not None  # This end blocks.
    return message


def _start_failure(number: int, error: Exception) -> Failure:
    if isinstance(error, LadleError):
        return Failure(error)
    message = (
        f"Worker {number} could not load the source and the callbacks: {describe(error)}. "
        "What they refer to must be defined in the main script, or be importable from sys.path."
    )
    return Failure(WorkerError(message), error)
