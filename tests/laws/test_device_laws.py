"""The laws for batches that go to a device, played by a link whose copies complete late."""

import numpy as np
import pytest
from support import assert_same, links
from support.effort import examples

import ladle
from ladle import _trees
from ladle.training.batches import host_mask, host_weights, rows_of, with_data
from laws.checks import LAWS
from laws.kit import Run

SUBJECTS = [
    *("arrays", "dataset", "cached dataset", "stream with state", "echoed arrays"),
    *("echoed stream with state", "draws", "hardest", "lanes", "mix", "reweighted", "tokens"),
]
OF_DELIVERY = [name for name, law in LAWS.items() if law.of_workers]
OF_DELIVERY += ["test_next_batch", "test_failed_samples_keep_their_places"]


def as_arrays(data):
    return _trees.map_leaves(lambda tensor: None if tensor is None else tensor.numpy(), data)


class ThroughDevice(ladle.Loader):
    """Shows the laws, which are written for arrays, the memory of the tensors that it delivers."""

    def peek(self):
        return as_arrays(super().peek())

    def batches(self):
        return map(self._on_host, super().batches())

    @staticmethod
    def _on_host(batch):
        sent = as_arrays((batch.mask, batch.loss_weights, batch.resets))
        assert_same(sent, (host_mask(batch), host_weights(batch), rows_of(batch).resets))
        assert np.array_equal(batch.data["id"], batch.ids)
        return with_data(batch, *as_arrays((batch.data, batch.draws)), None)


@pytest.mark.parametrize("law", OF_DELIVERY)
@pytest.mark.parametrize("workers", [0, ladle.Threads(3)], ids=["inline", "threads"])
def test_laws_hold_on_a_device(monkeypatch, law, workers):
    links.install(monkeypatch, "cpu", buffer_bytes=2**16, most_buffers=3)
    plain = Run.loader

    def loader(run, rank=0, **options):
        if options == {"workers": 0}:  # This is how a law asks for its reference.
            return plain(run, rank, **options)
        made = plain(run, rank, to="cpu", **options)
        object.__setattr__(made, "__class__", ThroughDevice)
        return made

    monkeypatch.setattr(Run, "loader", loader)
    LAWS[law].try_on(workers, examples(3, thorough=60), SUBJECTS, name="device", simplest=False)
