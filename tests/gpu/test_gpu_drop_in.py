"""`ladle.torch.DataLoader` with `to` and `pin_memory`."""

import gc
import os
import pickle
import weakref

import pytest
import torch
from support import Calls, until
from support.links import settle
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

import ladle
from ladle.torch import DataLoader
from ladle.torch.dataloader import transfer

# JAX warns of every fork, if another test has started it in this process.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork", "ignore:.*use of fork")

X = torch.arange(24 * 50.0).reshape(24, 50)
some_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.fixture
def pins(device, monkeypatch):
    """Without a GPU, let torch's `pin_memory` run on objects that pin themselves."""
    if device == "cpu":
        monkeypatch.setattr(transfer, "pinning_device", lambda: 0)


class Own:
    """A batch that pins and moves itself."""

    def __init__(self, rows):
        self.rows, self.calls = rows, []

    def pin_memory(self):
        if 5 in self.rows:
            raise MemoryError("cannot pin")
        self.calls.append(("pin_memory", torch.get_num_threads()))
        return self

    def to(self, device):
        if 5 in self.rows:
            raise MemoryError("cannot move")
        self.calls.append(("to", device.type))


@some_workers
def test_one_stream_serves_every_epoch_and_size(device, tally, workers):
    loader, kept = DataLoader(TensorDataset(X), 4, num_workers=workers, to=device), []
    for _ in range(2):
        for (x,) in loader:
            assert len(x) == loader.batch_size or x[-1, 0] == X[-1, 0]
            kept.append(x)
            loader.batch_size = [4, 4, 3][len(kept) % 3]
    assert torch.equal(torch.cat(kept).cpu(), X.repeat(2, 1)) and kept[0].device.type == device
    assert len(tally.links) == 1 and len(tally.buffers) <= 4
    assert torch.equal(next(iter(pickle.loads(pickle.dumps(loader))))[0][0].cpu(), X[0])


def test_a_workers_batch_is_copied_during_the_step_before(device, tally):
    loader = DataLoader(TensorDataset(X), 4, num_workers=1, to=device)
    loop = iter(loader)
    worker = loop._turn[0]
    until(lambda: worker.collect() or worker.requests[1].done)
    next(loop)
    settle(loader)
    assert tally.tensors == 2
    resumed = DataLoader(TensorDataset(X), 4)
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(next(iter(resumed))[0], X[4:8])
    assert torch.equal(torch.cat([x for (x,) in loop]).cpu(), X[4:]) and tally.tensors == 6


@some_workers
@pytest.mark.parametrize("pin", [False, True])
def test_a_failed_transfer_costs_only_its_own_batch(device, tally, pins, workers, pin):
    options = {"pin_memory": True} if pin else {"to": device}
    loop = iter(DataLoader(range(12), 2, num_workers=workers, collate_fn=Own, **options))
    taken = [next(loop), next(loop)]
    with pytest.raises(MemoryError, match="cannot"):
        next(loop)
    taken += loop
    assert [batch.rows[0] for batch in taken] == [0, 2, 6, 8, 10]
    assert all(len(batch.calls) == 1 for batch in taken)
    assert pin or taken[0].calls == [("to", device)]


@pytest.mark.parametrize("pin", [False, True])
def test_without_workers_random_draws_are_torchs(device, tally, pins, pin):
    def draws(kind, **options):
        torch.manual_seed(0)
        loader = kind(Calls(8, lambda _: torch.rand(()).item()), 2, collate_fn=Own, **options)
        return [(batch.rows, torch.rand(()).item()) for batch in loader]

    options = {"pin_memory": True} if pin else {"to": device}
    assert draws(DataLoader, **options) == draws(torch.utils.data.DataLoader)


@pytest.mark.parametrize("kind", [DataLoader, ladle.Loader])
def test_packed_sequences_and_sparse_tensors(device, tally, kind):
    def collate(rows):
        return pack_sequence([X[0, :2], X[1, :3]], enforce_sorted=False), X[:2].to_sparse(), X[:2]

    option = {"collate_fn" if kind is DataLoader else "collate": collate}
    packed, sparse, dense = next(iter(kind(range(2), 2, to=device, **option)))
    assert {packed.data.device.type, sparse.device.type, dense.device.type} == {device}
    assert packed.batch_sizes.is_cpu and torch.equal(sparse.to_dense(), dense)
    assert tally.tensors == 1
    packed = next(iter(kind(range(2), 2, to=torch.device("meta"), **option)))[0]
    assert packed.data.is_meta and packed.batch_sizes.tolist() == [2, 2, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_does_not_free_its_parents_dropped_batch(device, tally):
    def survives(_):
        gc.collect()
        return dropped() is not None

    cycle = Own(next(iter(DataLoader(TensorDataset(X), 4, to=device))))
    cycle.calls, dropped = cycle, weakref.ref(cycle)
    gc.disable()
    try:
        del cycle
        (alive,) = DataLoader(Calls(1, survives), num_workers=1, multiprocessing_context="fork")
    finally:
        gc.enable()
    assert alive.item()


def test_echo_shares_the_transfer(device, tally):
    loader = DataLoader(TensorDataset(X), 2, echo=ladle.Echo(2, buffer=24), to=device)
    for _ in range(2):
        rows = torch.cat([x for (x,) in loader]).cpu()
        assert torch.equal(rows[rows[:, 0].argsort()], X.repeat_interleave(2, 0))
    assert len(tally.links) == 1


def test_pinned_batches_are_the_callers(device):
    if device == "cpu":
        pytest.skip("only an accelerator can pin memory")
    kept = [x for (x,) in DataLoader(TensorDataset(X), 4, num_workers=2, pin_memory=True)]
    assert all(x.is_pinned() for x in kept) and torch.equal(torch.cat(kept), X)
