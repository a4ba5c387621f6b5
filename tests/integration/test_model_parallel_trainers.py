"""The trainers' adapters on a mesh of two data-parallel ranks by two tensor-parallel ones."""

from support import loopback
from support.forked_ranks import run_case


def test_lightning_transformers_and_accelerate_on_four_processes(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run_case(tmp_path, "on_trainers", GLOO_SOCKET_IFNAME=loopback(), OMP_NUM_THREADS="1", **offline)
