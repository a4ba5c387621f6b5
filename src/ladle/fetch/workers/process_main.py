"""The life of a worker process."""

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
from ladle.fetch.pipeline.context import Beacon, Desk
from ladle.fetch.pipeline.global_seeds import GlobalSeeds
from ladle.fetch.pipeline.pipeline import Pipeline
from ladle.fetch.pipeline.read_threads import stay_on_one_core
from ladle.fetch.pipeline.tasks import perform_seeded
from ladle.fetch.samples.failure import Failure, describe
from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Address, Bytes, Mappings
from ladle.fetch.transport.channel import Channel
from ladle.fetch.workers import messages, spec_pickling

BEACON_BYTES = 16
IN_WORKER = "LADLE_WORKER"


def as_beacon(memory: Bytes | None) -> Beacon:
    """Without shared memory there is no telling which sample a worker is at."""
    return [0, 0] if memory is None else cast(Beacon, memory.data.cast("B").cast("q"))


def main(number: int, connection: int, arena: int, parent: int) -> None:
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
    shipment = pickle.loads(receive(channel))
    beacon = as_beacon(address and mappings.view(address))
    try:
        recipe, _classes = spec_pickling.unpack(shipment, mappings)
        if recipe.fan is not None and recipe.fans:
            stay_on_one_core(number, recipe.fan[1])
        seeds = GlobalSeeds(recipe.seed)
        pipeline = Pipeline(recipe, number, Desk(beacon, seeds))
    except Exception as error:
        channel.send(pickling.dumps(_start_failure(number, error)))
        return
    del shipment
    with _closed_at_exit(pipeline):
        seeds.start()
        channel.send(pickling.dumps(None))
        while True:
            task, envelope = messages.read_task(receive(channel), mappings)
            outcome = perform_seeded(task, pipeline)
            channel.send(messages.write_outcome(task, outcome, envelope))
            del task, envelope, outcome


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
