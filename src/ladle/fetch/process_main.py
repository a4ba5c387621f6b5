"""The life of a worker process."""

import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, cast

from ladle._errors import LadleError, WorkerError
from ladle.fetch import pickling, shipping
from ladle.fetch.arena import Address, Bytes, Mappings
from ladle.fetch.channel import Channel
from ladle.fetch.failure import Failure, describe
from ladle.fetch.global_seeds import GlobalSeeds
from ladle.fetch.pipeline import Beacon, Pipeline
from ladle.fetch.table import Table
from ladle.fetch.tasks import Outcome, Read, Task, perform

BEACON_BYTES = 16
IN_WORKER = "LADLE_WORKER"


class Reply(NamedTuple):
    outcome: Outcome  # whose value is a list of frames
    envelope_wanted: int


def as_beacon(memory: Bytes | None) -> Beacon:
    """Without shared memory there is no telling which sample a worker is at."""
    return [0.0, 0.0] if memory is None else cast(Beacon, memory.data.cast("B").cast("d"))


def main(number: int, connection: int, arena: int, parent: int) -> None:
    for descriptor in (connection, arena):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    channel = Channel(socket.socket(fileno=connection))
    with closing(channel.socket), suppress(EOFError, ConnectionError):
        _serve(number, channel, Mappings(arena))


def _die_with(parent: int) -> None:
    """End this process if it is orphaned while it is too busy to notice the closed socket."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)
    os._exit(1)


def _serve(number: int, channel: Channel, mappings: Mappings) -> None:
    pickling.mappings = mappings
    address: Address | None = _receive(channel)
    shipment = _receive(channel)
    beacon = as_beacon(address and mappings.view(address, BEACON_BYTES))
    try:
        recipe, _classes = shipping.unpack(shipment, mappings)
        seeds = GlobalSeeds(recipe.seed)
        pipeline = Pipeline(recipe, number, beacon, seeds)
    except Exception as error:
        channel.send(pickling.dumps(_start_failure(number, error)))
        return
    del shipment
    with _closed_at_exit(pipeline):
        seeds.notice_torch()
        channel.send(pickling.dumps(None))
        while True:
            task, envelope = _receive(channel)
            outcome = perform(task, pipeline)
            if seeds.notice_torch():
                # The task itself imported torch, too late for it to be seeded.
                first, outcome = outcome, perform(task, pipeline)
                outcome.tally.add(first.tally)
            channel.send(pickle.dumps(_reply(task, outcome, envelope), 5))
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


def _receive(channel: Channel) -> Any:
    return pickle.loads(channel.receive() or b"")


def _start_failure(number: int, error: Exception) -> Failure:
    if isinstance(error, LadleError):
        return Failure(error)
    message = (
        f"Worker {number} could not load the source and the callbacks: {describe(error)}. "
        "What they refer to must be defined in the main script, or be importable from sys.path."
    )
    return Failure(WorkerError(message), error)


def _reply(task: Task, outcome: Outcome, envelope: Bytes | None) -> Reply:
    value = outcome.value
    try:
        frames, wanted = pickling.seal(_without_slab(task, value), envelope)
    except Exception as error:
        stage = "the transfer from its worker process"
        if isinstance(task, Read):
            samples = value.samples(0, len(task.ids)) if isinstance(value, Table) else value
            value = [_sendable(*pair, stage) for pair in zip(task.ids, samples, strict=True)]
        else:
            value = Failure.of_batch(task.ids, stage.capitalize(), error)
        frames, wanted = pickling.seal(value, envelope)
    return Reply(outcome._replace(value=frames), wanted)


def _without_slab(task: Task, value: Any) -> Any:
    """Leave out the columns that already lie in shared memory. `with_slab` puts them back."""
    if not (isinstance(task, Read) and isinstance(value, Table) and value.in_slab):
        return value
    return Table(
        cast(Any, None),
        [
            own if shared is None else None
            for own, shared in zip(value.columns, task.slab, strict=True)
        ],
        in_slab=True,
    )


def with_slab(task: Task, value: Any) -> Any:
    if not (isinstance(task, Read) and isinstance(value, Table) and value.in_slab and task.layout):
        return value
    pairs = zip(value.columns, task.slab, strict=True)
    return Table(task.layout, [own if shared is None else shared for own, shared in pairs], True)


def _sendable(index: int, sample: Any, stage: str) -> Any:
    try:
        pickling.dumps(sample)
    except Exception as error:
        return Failure.of_sample(index, stage, error)
    return sample
