"""Stores token files in a local or remote folder. Each is named by a hash of its inputs."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ladle._files import replacing
from ladle.packing.shards import TokenShard
from ladle.packing.tokenizing import token_file
from ladle.sources.io.files import File
from ladle.sources.io.indexes import cache_folder
from ladle.sources.io.indexes.claims import Claims, Turn
from ladle.sources.io.indexes.folders import LocalFolder, folder_at
from ladle.sources.io.indexes.user_cache import MachineLocks
from ladle.sources.io.threads import map_on_threads

_ENDING, _REQUESTS = ".tokens", 32


class TokenStore:
    """The folder of token files. A URL is opened with the documents' storage options."""

    def __init__(self, path: str | None, files: Sequence[File]) -> None:
        if path == "":
            raise ValueError("token_dir is empty. Give a folder or a URL, or leave it out.")
        self.is_default = path is None
        remote = next((file for file in files if file.remote), None)
        options = remote.remote.options if remote and remote.remote else {}
        self._local_cache = remote.cache if remote else None
        self.folder = folder_at(path or os.path.join(cache_folder(), "tokens"), options, files)

    def load(self, documents: Mapping[str, int]) -> dict[str, TokenShard]:
        """Return the shards whose files are intact. `documents` maps each name to its count."""
        files = self.folder.files([name + _ENDING for name in documents])

        def opened(name: str) -> TokenShard | None:
            file = files.get(name + _ENDING)
            if file is not None and file.remote:
                file = replace(file, cache=self._local_cache)
            return None if file is None else token_file.opened(file, documents[name])

        if isinstance(self.folder, LocalFolder):
            found = list(map(opened, documents))
        else:
            found = map_on_threads(opened, list(documents), _REQUESTS)
        return {name: shard for name, shard in zip(documents, found, strict=True) if shard}

    def keep(self, shard: TokenShard) -> TokenShard:
        """Move a shard from memory to a file that is named after its contents."""
        data = token_file.encoded(shard)
        wanted = {(name := hashlib.sha256(data).hexdigest()[:32]): len(shard.lengths)}
        if not (found := self.load(wanted)):
            self._make_folder()
            self.save(name, data)
        return (found or self.load(wanted))[name]

    def save(self, name: str, data: bytes) -> None:
        try:
            if not isinstance(self.folder, LocalFolder):
                return self.folder.put(name + _ENDING, data)
            # A durable `replacing` would list the whole folder for each file.
            path = os.path.join(self.folder.identity, name + _ENDING)
            with replacing(path, durable=False) as file:
                file.write(data)
                # Sync, because the tokens have no checksum that would reveal a lost write.
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise _unwritable(self.folder.shown, error) from error

    @contextmanager
    def writing(self) -> Iterator["Turns"]:
        """Get ready to divide work with the other processes that use the folder."""
        self._make_folder()
        locks = MachineLocks()
        # The processes of one machine share one name in claims. If one is killed, another on that
        # machine can take over its claim at once. Other machines wait for the claim to expire.
        claims = Claims(self.folder, locks.machine())
        try:
            yield Turns(locks, claims, self.folder.shown)
        finally:
            claims.close()
            locks.close()

    def _make_folder(self) -> None:
        if isinstance(self.folder, LocalFolder):
            # The tokens are as private as the text.
            mode = 0o700 if self.is_default else 0o777
            try:
                os.makedirs(self.folder.identity, mode, exist_ok=True)
            except OSError as error:
                raise _unwritable(self.folder.shown, error) from error


class Turns:
    """Lets one process at a time make each token file. Several threads may use it at once."""

    def __init__(self, locks: MachineLocks, claims: Claims, folder: str) -> None:
        self._locks, self._claims, self._folder = locks, claims, folder

    @contextmanager
    def trying(self, name: str) -> Iterator[bool]:
        """Claim a file until the `with` block ends. Yield False if another process has it."""
        with self._locks.trying(name) as is_free:
            if not is_free or self._claims.take(f"{name}.claim") is Turn.THEIRS:
                yield False
                return
            if (problem := self._claims.problem) is not None:
                raise _unwritable(self._folder, problem) from problem
            try:
                yield True
            finally:
                self._claims.finish(f"{name}.claim", None)


def _unwritable(folder: str, problem: Exception) -> OSError:
    reason = getattr(problem, "strerror", None) or str(problem).rstrip(".")
    return OSError(
        f"Token files cannot be written to {folder} ({reason}). Give Pack a token_dir that can be "
        "written, or that `ladle tokenize` has filled."
    )
