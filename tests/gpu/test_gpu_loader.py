"""`Loader(to=device)` and `Batch.to`."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from support import Calls, every_worker
from support.links import settle

import ladle
from ladle import Loader
from ladle.torch import accumulate
from ladle.training.batches import with_scaled_weights
from ladle.training.epoch import batches_for

pytestmark = pytest.mark.usefixtures("tally")


def table(rows=40, width=50):
    return np.arange(rows * width, dtype=np.float32).reshape(rows, width)


def same(tensor, array):
    return np.array_equal(tensor.cpu().numpy(), array)


def copying_threads():
    return {thread for thread in threading.enumerate() if "ladle-transfer" in thread.name}


@every_worker
def test_kept_batches_are_right_with_one_stream_and_few_buffers(device, tally, workers):
    x, before = table(), copying_threads()
    with Loader(x, 4, shuffle=True, to=device, workers=workers) as loader:
        kept = [batch for _ in range(3) for batch in loader.batches()]
    assert len(kept) == 30 and all(same(batch.data, x[batch.ids]) for batch in kept)
    assert all(batch.data.device.type == device for batch in kept)
    assert 0 < len(tally.buffers) <= 4 and not any(buffer() is not None for buffer in tally.buffers)
    assert copying_threads() <= before
    batch = next(loader.batches())
    assert same(batch.data, x[batch.ids]) and len(tally.links) == 1


def test_a_batch_over_the_bound_goes_in_pieces(device, tally):
    x = table(12, 5001)
    assert all(same(batch.data, x[batch.ids]) for batch in Loader(x, 3, to=device).batches())
    assert len(tally.buffers) == 4


def test_a_dropped_batch_is_not_overwritten_while_the_step_reads_it(device):
    x, sums = table(), []
    for data in Loader(x, 4, to=device):
        if device == "cuda":
            torch.cuda._sleep(20_000_000)
        sums.append(data.sum(1))
    assert same(torch.cat(sums), x.sum(1))


def test_the_next_batch_is_copied_during_the_step_and_only_once(device, tally):
    x = table()
    loader = Loader(x, 4, to=device)
    for step, data in enumerate(loader):
        settle(loader)
        assert same(data, x[4 * step :][:4])
        assert step > 6 or tally.tensors == step + 2
        assert loader.state_dict()["place"]["step"] == step + 1
        assert loader.stats.samples == 4 * step + 4
    assert tally.tensors == 10
    assert {count for name, count in tally.threads if "ladle-transfer" in name} == {1}


def test_a_write_to_the_source_shows_in_the_very_next_batch(device):
    x, names = table(), [f"n{row}" for row in range(40)]
    loader = Loader({"x": x, "name": names}, 4, to=device)
    for batch in loader.batches():
        assert same(batch.data["x"], x[batch.ids])
        assert list(batch.data["name"]) == [names[row] for row in batch.ids]
        settle(loader)
        x += batch.step % 2


def test_inline_code_is_not_run_ahead(device):
    def values(to):
        random.seed(0)
        loader = Loader(Calls(12, lambda index: random.random()), 3, to=to)
        return [(data.tolist(), random.random()) for data in loader]

    assert values(device) == values(None)


STEERING = {
    "resize": lambda loader: setattr(loader, "batch_size", 7),
    "peek": lambda loader: loader.peek(),
    "set_epoch": lambda loader: loader.set_epoch(3),
    "seek": lambda loader: loader.seek(1),
    "skip": lambda loader: loader.skip(2),
    "load": lambda loader: loader.load_state_dict(loader.copy(to=None).state_dict()),
    "close": lambda loader: loader.close(),
}


@pytest.mark.parametrize("workers", [0, ladle.Threads(2)], ids=["inline", "threads"])
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("steer", STEERING.values(), ids=STEERING)
def test_steering_holds_for_the_next_batch(device, steer, breaks, workers):
    def run(to):
        with Loader(table(), 4, shuffle=True, to=to, workers=workers) as loader:
            loop = iter(loader)
            taken = [next(loop) for _ in range(3)]
            steer(loader)
            return [data.tolist() for data in [*taken, *(loader if breaks else loop)]]

    assert run(device) == run(None)


def test_a_failed_copy_is_raised_at_its_own_batch_and_loses_nothing(device, tally):
    x = table()
    loader = Loader(x, 4, to=device)
    loop = iter(loader)
    tally.failures.extend([None, MemoryError("early"), MemoryError("due")])
    taken = [next(loop)]
    with pytest.raises(MemoryError, match="due"):
        next(loop)
    assert loader.state_dict()["place"]["step"] == 1
    assert same(torch.cat([*taken, *loop]), x)


@pytest.mark.parametrize("by_loader", [True, False])
def test_weights_mask_resets_and_draws_travel_once(device, tally, by_loader):
    def batches(to):
        lanes = Loader(table(7), 3, order=ladle.Lanes([3, 2, 2]), to=to)
        drawing = Loader(table(5), 3, last="pad", draws=ladle.Draws(2), to=to)
        return [*lanes.batches(), *drawing.batches()]

    expected = batches(None)
    sent = batches(device) if by_loader else [batch.to(device) for batch in batches(None)]
    before = tally.tensors
    for batch, plain in zip(sent, expected, strict=True):
        batch.mask.zero_(), batch.loss_weights.zero_()
        pairs = [
            (batch.to("torch").to(device), plain),
            (with_scaled_weights(batch, 0.3), with_scaled_weights(plain, 0.3)),
            *zip(batch.microbatches(2), plain.microbatches(2), strict=True),
        ]
        for own, other in pairs:
            for name in ("data", "mask", "loss_weights", "resets", "draws"):
                if (value := getattr(own, name)) is None:
                    assert getattr(other, name) is None
                else:
                    assert value.device.type == device and same(value, getattr(other, name))
    assert tally.tensors == before and len(tally.links) == 2


def test_a_delivered_batch_does_not_wait_for_the_next_ones_copy(device):
    loader, model = Loader(table(), 4, to=device), torch.nn.Linear(50, 1).to(device)
    batch = next(loader.batches())
    with loader._fetcher.destinations.transfer._lock:  # as the copying thread holds it
        assert batch.to("torch").to(device).data is batch.data
        accumulate(model, batch, lambda m, micro: m(micro.data)[:, 0], 2, reduction="none")
    assert np.allclose(model.weight.grad.cpu()[0], table()[:4].mean(0))


def test_a_padding_micro_batch_weighs_nothing(device):
    loader = Loader(table(3), global_batch_size=3, shard=ladle.Shard(1, 2), to=device)
    parts = list(next(loader.batches()).microbatches(1))
    assert [part.mask.tolist() for part in parts] == [[True], [False]]
    assert [part.loss_weights.tolist() for part in parts] == [[2 / 3], [0]]


def test_values_and_memory_formats_are_kept(device):
    images = torch.rand(2, 3, 4, 5)
    columns = [
        *(images.to(memory_format=torch.channels_last), images[:, :, ::2], images[1:]),
        *(images.bfloat16(), images > 0.5, torch.tensor(3), torch.empty(0, 3)),
        *(torch.ones(1).expand(4), torch.rand(3, dtype=torch.cfloat).conj()),
    ]
    with torch.inference_mode():
        loader = Loader(range(4), 2, collate=lambda rows: (columns, ["a"], None), to=device)
        first = loader.peek()
    for moved, text, nothing in (first, *loader):
        assert (text, nothing) == (["a"], None)
        for tensor, column in zip(moved, columns, strict=True):
            assert tensor.dtype == column.dtype and torch.equal(tensor.cpu(), column)
        assert moved[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "clone", [Loader.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_a_copy_has_its_own_transfer(device, tally, clone):
    x = table()
    loader = Loader(x, 4, to=device)
    loop = loader.batches()
    batch = pickle.loads(pickle.dumps(next(loop)))
    assert batch.loss_weights.tolist() == [0.25] * 4
    with clone(loader) as other:
        assert same(torch.cat(list(other)), x[4:])
        next(other.batches()).to(device)
    assert same(torch.cat([batch.data for batch in loop]), x[4:]) and len(tally.links) == 2


def test_a_trainers_device_leaves_the_loader_as_it_was(device, tally):
    loader = Loader(table(), 4)
    loop = batches_for(loader, torch.device(device))
    assert next(loop).data.device.type == device
    settle(loader)
    assert tally.tensors == 4  # data, mask and weights, and the next batch's data
    assert type(next(iter(loader))) is np.ndarray
