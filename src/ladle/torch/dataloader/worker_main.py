"""The main loop of a `DataLoader`'s worker, with the same seeds and worker info as in torch."""

import os
import pickle
import random
import signal
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import default_collate
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from ladle.fetch.transport import pickling
from ladle.fetch.transport.arena import Bytes, Mappings
from ladle.fetch.transport.basics import LARGE_BYTES
from ladle.fetch.transport.channel import Channel
from ladle.fetch.workers.process_main import die_with, receive
from ladle.torch.dataloader.reader import PLAIN_STACKS, DatasetSpec, Reader

BEGIN, BATCH, RECALL = range(3)


class WorkerConfig(NamedTuple):
    """All that one worker process is told when it starts."""

    spec: DatasetSpec
    number: int
    workers: int
    seed: int
    init: Any


class _Stacker:
    """Stacks tensors straight into shared memory. Torch's own would map fresh memory each time."""

    def __init__(self) -> None:
        self.result_buffer: Bytes | None = None
        self.used = 0

    def __call__(self, batch: Any, *, collate_fn_map: Any = None) -> Any:
        first = batch[0]
        if type(first) is not torch.Tensor or first.layout is not torch.strided or first.is_nested:
            return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
        result_buffer, start, nbytes = self.result_buffer, self.used, len(batch) * first.nbytes
        fits = result_buffer is not None and LARGE_BYTES <= nbytes <= len(result_buffer) - start
        if result_buffer is None or not fits or not first.is_cpu or first.dtype not in _NUMPY_HAS:
            # Given `out`, as in torch's workers, the first sample decides the dtype.
            return torch.stack(batch, out=first.new_empty((len(batch), *first.shape)))
        self.used += pickling.aligned(nbytes)
        out = torch.from_numpy(result_buffer[start : start + nbytes]).view(first.dtype)
        return torch.stack(batch, out=out.view(len(batch), *first.shape))


_NUMPY_HAS = {torch.from_numpy(np.zeros(1, code)).dtype for code in "?bBhilefdFD"}


def main(config: WorkerConfig, connection: socket.socket, arena: Any) -> None:
    """`arena` is a descriptor, or under another start method than fork, a handle to one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=die_with, args=(os.getppid(),), daemon=True).start()
    torch.set_num_threads(1)
    seed = config.seed + config.number
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(torch_worker._generate_state(config.seed, config.number))  # noqa: SLF001
    torch_worker._worker_info = torch_worker.WorkerInfo(  # noqa: SLF001
        id=config.number, num_workers=config.workers, seed=seed, dataset=config.spec.dataset
    )
    connection.setblocking(True)
    mappings = Mappings(arena if isinstance(arena, int) else arena.detach())
    with connection, suppress(EOFError, ConnectionError):
        _serve(config, Channel(connection), mappings)


def _serve(config: WorkerConfig, channel: Channel, mappings: Mappings) -> None:
    reader, stacker, init = Reader(config.spec), _Stacker(), config.init
    if default_collate_fn_map[torch.Tensor] is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = stacker
        PLAIN_STACKS.append(stacker)
    where, fault = f"in DataLoader worker process {config.number}", None
    while True:
        command, *details = pickle.loads(receive(channel))
        if command == BEGIN:
            position, saved, answers = details
            fault = first = None
            try:
                if init is not None:
                    init(config.number)
                init = None
                first = reader.begin(position, saved)
            except Exception:
                fault = ExceptionWrapper(where=where)
            if answers:
                channel.send(pickle.dumps((None, 0, (position, first)), 5))
            continue
        if command == RECALL:
            kept, answer = reader.recall(*details), pickle.dumps([])
            with suppress(Exception):  # Samples that cannot travel are read again.
                answer = pickling.dumps(kept)
            channel.send(answer)
            continue
        index, ready, delivered, address = details
        reader.release(delivered)
        result_buffer = None if address is None else mappings.view(address)
        # A user's collate might keep a tensor, whose memory would then be reused under it.
        stacker.result_buffer = result_buffer if config.spec.collate is default_collate else None
        stacker.used = 0
        try:
            data = fault or reader.batch(index, ready)
            frames, wanted = pickling.pickle_result(data, result_buffer, stacker.used)
        except Exception:
            frames, wanted = pickling.pickle_result(ExceptionWrapper(where=where), None)
        reached = (position, None) if fault else reader.reached()
        channel.send(pickle.dumps((frames, wanted, reached), 5))
