"""The examples run. Each asserts that its model learnt something."""

import runpy

import pytest
from support import ROOT

EXAMPLES = ROOT / "examples"
# With a line that each prints once it has trained.
RESULTS = {
    "audio_sounds": "Test accuracy",
    "image_shapes": "Test accuracy",
    "forecast": "Mean error",
    "stateful_rnn": "with the state carried over",
    "memory_network": "Test accuracy",
    "siamese": "in the right order",
    "torch_swap": "Test accuracy",
}


@pytest.fixture
def _one_thread():
    """Beside other test processes, torch's threads would spin on each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("_one_thread")
@pytest.mark.parametrize("name", RESULTS)
def test_example(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert RESULTS[name] in capsys.readouterr().out
