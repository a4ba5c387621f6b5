import itertools

import pytest


@pytest.fixture
def new_machine(tmp_path_factory, monkeypatch):
    """Start with an empty cache folder, and give the function that changes to another."""
    root, numbers = tmp_path_factory.mktemp("caches"), itertools.count()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def change():
        monkeypatch.setenv("LADLE_CACHE_DIR", str(root / str(next(numbers))))

    change()
    return change
