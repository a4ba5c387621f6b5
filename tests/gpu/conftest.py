"""These tests run on a CPU double of a GPU. `make test-gpu` runs the same ones on a real GPU."""

import os

import pytest


@pytest.fixture
def device():
    return os.environ.get("LADLE_TEST_DEVICE", "cpu")


@pytest.fixture
def tally(device, monkeypatch):
    """Make copies to `device` complete late, through four buffers of 4 KiB, and count them."""
    from support import links

    return links.install(monkeypatch, device)
