"""`ladle.jax.batches` with shardings that span real processes, on loopback."""

from support.forked_ranks import run_case


def test_global_batches_on_four_processes(tmp_path):
    run_case(tmp_path, "on_jax", JAX_PLATFORMS="cpu")
