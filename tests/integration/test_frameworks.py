"""Tensors in, tensors out, and worker processes after a framework has run."""

from importlib import import_module

import numpy as np
import pytest
from support import Calls, assert_same, every_worker

import ladle
from ladle import Loader

X = np.arange(24, dtype=np.float32).reshape(8, 3)


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_to_a_framework_and_back(name):
    framework = __import__(name)
    kind = framework.Array if name == "jax" else framework.Tensor
    source = {"x": X, "swapped": X.astype(">f4"), "word": np.array(list("abcdefgh"))}
    batches = list(Loader(source, 2, to=name))
    assert all(isinstance(batch["x"], kind) for batch in batches)
    assert np.concatenate([batch["swapped"] for batch in batches]).tolist() == X.tolist()
    assert batches[1]["word"].tolist() == ["c", "d"]

    tensor = Loader(X, 8, to=name).peek()
    assert_same(Loader(tensor, 3).peek(), X[:3])
    assert_same(Loader(Calls(8, lambda index: tensor[index]), 3).peek(), X[:3])

    for batch in (
        next(Loader(X, 10, last="pad", to=name).batches()),
        next(Loader(X, 10, last="pad").batches()).to(name),
    ):
        assert isinstance(batch.mask, kind) and isinstance(batch.ids, np.ndarray)
        losses = [
            np.asarray(micro.data[:, 0] * micro.loss_weights) for micro in batch.microbatches(4)
        ]
        assert np.concatenate(losses).sum() == pytest.approx(X[:, 0].mean())


def test_devices():
    import jax
    import torch

    assert Loader(X, 2, to="cpu").peek().device == torch.device("cpu")
    batch = next(Loader(X, 2, to="torch").batches()).to(torch.device("meta"))
    assert batch.data.is_meta and batch.loss_weights.is_meta
    assert Loader(X, 2, to=jax.devices()[0]).peek().devices() == {jax.devices()[0]}
    with pytest.raises(ValueError, match="to is 'cuda:x'"):
        Loader(X, 2, to="cuda:x")
    with pytest.raises(ValueError, match="tensor on meta"):
        Loader(batch.data, 2)


def test_jax_never_wraps_an_integer_in_silence():
    with pytest.raises(ladle.LadleError, match=f"{2**40}.*jax_enable_x64"):
        Loader(np.array([1, 2**40]), 2, to="jax").peek()


def test_torch_takes_flipped_and_read_only_arrays():
    def awkward(data, rng):
        return data[:, ::-1], np.broadcast_to(data[0], data.shape)

    flipped, repeated = Loader(X, 2, batch_transform=awkward, to="torch").peek()
    assert (flipped.tolist(), repeated.tolist()) == ([[2, 1, 0], [5, 4, 3]], [[0, 1, 2]] * 2)


@every_worker
def test_torch_datasets(workers):
    import torch

    x = torch.arange(80_000.0).reshape(8, -1)
    dataset = torch.utils.data.TensorDataset(x.clone(), x.bfloat16(), torch.arange(8))

    def double(sample):
        return sample[0].mul_(2), *sample[1:]

    for collate in (None, torch.utils.data.default_collate):
        with Loader(
            dataset, 4, prepare=double, collate=collate, workers=workers, to="torch"
        ) as loader:
            for batch in loader.batches():
                doubled, halves, labels = batch.data
                assert torch.equal(doubled, 2 * x[batch.ids])
                assert torch.equal(halves, x[batch.ids].bfloat16())
                assert labels.tolist() == batch.ids.tolist()
    assert torch.equal(dataset.tensors[0], x)


@pytest.mark.parametrize("name", ["torch", "jax.numpy", "tensorflow"])
def test_processes_after_a_framework_has_run(name):
    framework = import_module(name)

    def work(index):
        return (framework.ones((300, 300)) @ framework.ones((300, 300)))[0, :2] * index

    work(1)
    with Loader(range(4), 2, prepare=work, workers=1) as loader:
        assert [batch[:, 0].tolist() for batch in loader] == [[0, 300], [600, 900]]


@pytest.mark.parametrize("name", ["torch", "jax", "tensorflow"])
def test_a_tensor_keeps_its_shared_memory(name):
    dataset = Calls(200, lambda index: np.full(10_000, index, np.float32))
    with Loader(dataset, 4, workers=2, to=name) as loader:
        kept = [batch for step, batch in enumerate(loader) if step % 10 == 0]
    assert [np.unique(batch).tolist() for batch in kept] == [
        list(range(start, start + 4)) for start in range(0, 200, 40)
    ]
