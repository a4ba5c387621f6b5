"""Makes the token files that are missing, sharing the work among cores, ranks and machines."""

import math
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import closing
from time import perf_counter, process_time

from ladle._errors import SampleError
from ladle._warnings import warn
from ladle.fetch.auto.user_code import why_unpicklable
from ladle.fetch.workers.kinds import Processes, Workers
from ladle.loader import Loader
from ladle.packing.shards import TokenShard
from ladle.packing.tokenizing import token_file
from ladle.packing.tokenizing.converting import Converter
from ladle.packing.tokenizing.pieces import Piece
from ladle.packing.tokenizing.store import TokenStore, Turns
from ladle.sources.io.progress import Progress
from ladle.sources.io.threads import map_on_threads
from ladle.steering.machine import own_resources

# One thread reads and writes files while the other waits for a tokenizer that uses all cores.
_THREADS = 2
# Worker processes are started only if more than this many seconds of work remain.
_SECONDS_FOR_PROCESSES = 3.0
# Seconds between polls of the pieces that other processes have claimed.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
# The pause between scans for other processes' files, as a multiple of the last scan's duration.
_BETWEEN_LOOKS = 4


class Attempts:
    """The missing token files as a dataset, so that a loader's workers can make them."""

    def __init__(
        self, pieces: Mapping[str, Piece], converter: Converter, store: TokenStore
    ) -> None:
        self._pieces, self._names = pieces, list(pieces)
        self._converter, self._store = converter, store

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> tuple[str, bool, bool]:
        with self._store.writing() as turns:
            return self._names[index], *self.attempt(self._names[index], turns)

    def attempt(
        self, name: str, turns: Turns, advance: Callable[[int], None] = lambda count: None
    ) -> tuple[bool, bool]:
        """Make a token file unless another process has claimed it. Return (exists, made here)."""
        piece = self._pieces[name]
        wanted = {name: len(piece.ids)}
        with turns.trying(name) as is_ours:
            if not is_ours:
                return False, False
            if self._store.load(wanted):
                return True, False
            data = token_file.encoded(self._converter.piece(piece, advance))
            # Check again: a stalled process loses its claim, and must not replace a file in use.
            if self._store.load(wanted):
                return True, False
            self._store.save(name, data)
        return True, True


class Tokenizing:
    """Loads the shard of each piece, and first makes any token file that is missing.

    Attributes:
        made: how many token files this process and its workers have written.
    """

    def __init__(self, converter: Converter, store: TokenStore, workers: Workers | None) -> None:
        self._converter, self._store, self._workers = converter, store, workers
        self.made, self._next_look = 0, 0.0
        self._stopped, self._lock = threading.Event(), threading.Lock()

    def shards(self, pieces: Mapping[str, Piece]) -> dict[str, TokenShard]:
        documents = {name: len(piece.ids) for name, piece in pieces.items()}
        found = self._found = self._store.load(documents)
        if missing := [name for name in pieces if name not in found]:
            self._warn_of_lone_machines()
            # Ranks start at different pieces, so that they seldom try to claim the same one.
            first = len(missing) * _number("RANK", 0) // max(1, _number("WORLD_SIZE", 1))
            try:
                self._make({name: pieces[name] for name in missing[first:] + missing[:first]})
            finally:
                if self._converter.tokenizer is not None:
                    self._converter.tokenizer.after_use()
            found |= self._store.load({one: documents[one] for one in missing if one not in found})
        if len(found) < len(pieces):
            raise OSError(
                f"Token files that were written are not in {self._store.folder.shown}. Use a "
                "token_dir that all workers share, and that nothing else empties."
            )
        return found

    def _make(self, pieces: dict[str, Piece]) -> None:
        self._waiting, self._attempts = dict(pieces), Attempts(pieces, self._converter, self._store)
        in_files = all(piece.file for piece in pieces.values())
        self._weights = {
            name: own.nbytes if in_files else len(own.ids) for name, own in pieces.items()
        }
        self._progress = Progress("Tokenising", sum(self._weights.values()), of_bytes=in_files)
        with closing(self._progress), self._store.writing() as turns:
            tokenizer, workers = self._converter.tokenizer, self._workers
            if workers is None and tokenizer and tokenizer.uses_all_cores and in_files:
                map_on_threads(
                    lambda name: self._try(name, turns), [*pieces], _THREADS, self._stopped
                )
            elif workers := workers or self._until_processes_pay(turns):
                self._on(workers)
            pause, self._stopped = _FIRST_PAUSE, threading.Event()
            while [name for name in list(self._waiting) if not self._try(name, turns)]:
                self._stopped.wait(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _until_processes_pay(self, turns: Turns) -> Workers | None:
        """Tokenise on this thread. Stop and return processes once they would speed up the rest."""
        for name in list(self._waiting):
            made, began, cpu = self.made, perf_counter(), process_time()
            if self._try(name, turns) and self.made > made:
                seconds = perf_counter() - began
                busy = max(1, round((process_time() - cpu) / seconds))
                count = min(int(own_resources().cores) // busy, len(self._waiting))
                if count > 1 and seconds * len(self._waiting) > _SECONDS_FOR_PROCESSES:
                    return None if why_unpicklable(self._attempts) else Processes(count)
        return None

    def _on(self, workers: Workers) -> None:
        attempts = Attempts(dict(self._waiting), self._converter, self._store)
        try:
            with Loader(attempts, 1, collate=list, workers=workers, shard=None) as loader:
                for ((name, is_there, made),) in loader:
                    if is_there:
                        self._note(name, made, self._weights[name])
        except SampleError as error:
            # Raise the cause instead. This error's id is a piece's, but looks like a document's.
            cause = error.__cause__ or error
            raise cause from cause.__cause__

    def _try(self, name: str, turns: Turns) -> bool:
        if (piece := self._waiting.get(name)) is None:
            return True
        weight, documents, shown = self._weights[name], len(piece.ids), 0

        def advance(count: int) -> None:
            nonlocal shown
            if self._stopped.is_set():
                raise InterruptedError
            shown += weight * count // documents
            self._progress.advance(weight * count // documents)

        is_there, made = self._attempts.attempt(name, turns, advance)
        if is_there:
            self._note(name, made, weight - shown)
        if is_there and not made:
            self._catch_up()
        return is_there

    def _catch_up(self) -> None:
        """Load all files that other processes have made. Claiming each would cost more requests."""
        with self._lock:
            if (began := perf_counter()) < self._next_look:
                return
            self._next_look = math.inf
            documents = {name: len(piece.ids) for name, piece in self._waiting.items()}
        for name, shard in self._store.load(documents).items():
            self._found[name] = shard
            self._note(name, False, self._weights[name])
        self._next_look = (now := perf_counter()) + _BETWEEN_LOOKS * (now - began)

    def _note(self, name: str, made: bool, weight: int) -> None:
        with self._lock:
            self.made += made
            if self._waiting.pop(name, None) is not None:
                self._progress.advance(weight)

    def _warn_of_lone_machines(self) -> None:
        several = _number("WORLD_SIZE", 1) > _number("LOCAL_WORLD_SIZE", 2**31)
        if several and self._store.is_default and not os.environ.get("LADLE_CACHE_DIR"):
            warn(
                f"The job has several machines. Unless they share {self._store.folder.shown}, each "
                "tokenises everything. Give Pack a token_dir that all can reach."
            )


def _number(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default
