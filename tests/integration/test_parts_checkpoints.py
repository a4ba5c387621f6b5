"""The state of a stream in parts, through torch.distributed.checkpoint and through a trainer."""

from itertools import islice

import numpy as np
import pytest
from support import TESTS, on_two_ranks
from support.parts import loader_in_parts

from ladle import Shard

SAVE = f"""
import sys
sys.path.insert(0, {str(TESTS)!r})
import torch.distributed.checkpoint as dcp
from ladle.lightning import DataModule
from support.lightning_kit import Model, fit
from support.parts import loader_in_parts

loader, fresh = loader_in_parts(), loader_in_parts()
trainer = fit(Model(), DataModule(loader), max_steps=22, devices=2, strategy="ddp")
trainer.save_checkpoint("trainer.ckpt")
dcp.save(dict(loader=loader), checkpoint_id="distributed")
dcp.load(dict(loader=fresh), checkpoint_id="distributed")
assert fresh.state_dict() == loader.state_dict()
assert len(fresh.state_dict()["stream"]["parts"]) == 2
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Each of the 3 ranks")
def test_two_ranks_save_with_the_frameworks_and_any_number_loads(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    on_two_ranks(tmp_path, SAVE)
    whole = loader_in_parts()
    list(islice(whole, 22))
    merged = whole.state_dict()
    assert torch.load(tmp_path / "trainer.ckpt")["DataModule"]["loader"] == merged
    rest = np.concatenate(list(whole))
    for world in (1, 3, 4):
        for rank in range(world):
            loader = loader_in_parts(shard=Shard(rank, world))
            dcp.load({"loader": loader}, checkpoint_id=tmp_path / "distributed")
            assert np.concatenate(list(loader)).tolist() == rest[rank::world].tolist()
    state = loader_in_parts(shard=None).state_dict()
    dcp.load({"loader": state}, checkpoint_id=tmp_path / "distributed")
    assert state == merged
