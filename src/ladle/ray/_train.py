"""Saves and restores a loader's state in the checkpoints of Ray Train."""

import json
import os
import posixpath
import re
from pathlib import Path
from typing import Any

from ladle._checks import instance
from ladle._errors import StateError
from ladle._extras import require
from ladle.loader import Loader
from ladle.plan.shard import detect_shard
from ladle.steering.loader_view import view_of
from ladle.training.states import for_all_ranks


def checkpoint(loader: Loader, directory: str | os.PathLike[str], *, name: str = "loader") -> Any:
    """Write a loader's state into a folder, and return the folder as a `ray.train.Checkpoint`.

    Pass the result to `ray.train.report`. One rank is enough, unless the source is a stream in
    parts: every rank must then call this, so that their states can be merged.

    - `loader`: the loader whose state is saved.
    - `directory`: an existing folder, usually the one that holds the model's files.
    - `name`: tells several loaders apart. The file is called `ladle-<name>.json`.
    """
    train, path = _train(), Path(directory, _file_name(loader, name))
    if not path.parent.is_dir():
        raise ValueError(f"{directory} is not a folder. Pass the one that holds the model.")
    _check_shard(loader, train)
    draft = path.with_suffix(f".{os.getpid()}.part")
    try:
        draft.write_text(json.dumps(for_all_ranks(view_of(loader), loader.state_dict())))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return train.Checkpoint.from_directory(directory)


def restore(loader: Loader, checkpoint: Any = None, *, name: str = "loader") -> Any:
    """Load a loader's state from a Ray Train checkpoint, and return the checkpoint.

    Every rank must call this. In a new run there is no checkpoint, so the loader is left unchanged
    and the result is `None`.

    - `loader`: the loader to restore.
    - `checkpoint`: a `ray.train.Checkpoint`. By default, the run's latest.
    - `name`: the name under which the state was saved.
    """
    train, file_name = _train(), _file_name(loader, name)
    _check_shard(loader, train)
    if checkpoint is None and (checkpoint := train.get_checkpoint()) is None:
        return None
    if not isinstance(checkpoint, train.Checkpoint):
        raise TypeError(f"checkpoint is {checkpoint!r:.80}. Pass a ray.train.Checkpoint, or None.")
    # This file alone, since the rest may be a large model in remote storage.
    path = posixpath.join(checkpoint.path, file_name)
    try:
        with checkpoint.filesystem.open_input_stream(path) as file:
            state = json.loads(file.read())
    except FileNotFoundError:
        raise StateError(
            f"The checkpoint at {checkpoint.path} has no {file_name}. Make checkpoints with "
            f"ladle.ray.checkpoint(loader, folder, name={name!r})."
        ) from None
    except ValueError as error:
        raise StateError(f"{path} is damaged: {error}. Restore an earlier checkpoint.") from None
    loader.load_state_dict(state)
    return checkpoint


def _train() -> Any:
    # Imported late, since each actor imports this package, and Ray Train takes seconds to import.
    return require("ray.train", "ray", "ladle.ray")


def _file_name(loader: Any, name: Any) -> str:
    instance("loader", loader, Loader)
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise ValueError(f"name is {name!r}. Use letters, digits, '_' and '-'.")
    return f"ladle-{name}.json"


def _check_shard(loader: Loader, train: Any) -> None:
    """Raise if `shard="auto"` does not find Ray Train's workers, which would all read all data."""
    try:
        context = train.get_context()
    except RuntimeError:
        return  # This is not a worker of Ray Train.
    workers = context.get_world_size()
    if view_of(loader).detects_shard and (found := detect_shard()).world_size != workers:
        raise StateError(
            f"Ray Train has {workers} worker(s), and shard='auto' finds {found}. Start the "
            "framework's process group or strategy first, or pass "
            "shard=ladle.Shard(context.get_world_rank(), context.get_world_size())."
        )
