"""The pytest plugin that gives these cases one local Ray. `make test-ray` runs them."""

import local_ray

# isort: split
import os

import pytest
import ray

from ladle.ray._pool import ActorPool


@pytest.fixture(scope="session", autouse=True)
def _cluster():
    os.environ.update(
        PYTHONHASHSEED="1",
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5",
        # On a loaded machine, Ray's workers must not starve, nor a slow start count as a failure.
        RAY_worker_niceness="0",
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="600",
        RAY_worker_register_timeout_seconds="600",
    )
    local_ray.start()


@pytest.fixture(autouse=True)
def _quick_starts(monkeypatch):
    """An environment of its own doubles an actor's start. The cluster has a hash seed already."""
    monkeypatch.setattr("ladle.ray._actors._ENVIRONMENT", {})


@pytest.fixture(scope="session")
def _idle_actors():
    return []


@pytest.fixture
def _recycled(monkeypatch, _idle_actors):
    """Hand the actors of a closed loader to the next, since each takes seconds to start."""
    create = ActorPool._create
    monkeypatch.setattr(
        ActorPool, "_create", lambda pool: _idle_actors.pop() if _idle_actors else create(pool)
    )
    monkeypatch.setattr(
        ActorPool,
        "_destroy",
        lambda pool, handle: _idle_actors.append(handle) if pool._closed else ray.kill(handle),
    )
