"""Wraps a Hugging Face tokenizer or a user's function, to turn texts into a `TokenShard`."""

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ladle._extras import require
from ladle.packing.shards import TOKENS, TokenShard
from ladle.packing.tokenizing.documents import chosen_field, columns_of, shard_from, shard_of
from ladle.sources.memory.frames import is_a
from ladle.sources.reader import cores

# The library needs about 20 bytes of memory for each character in a call. So a call gets about
# `_CHARACTERS` for each core, counting at least `_FEWEST_CORES` cores.
_CHARACTERS, _FEWEST_CORES = 2**20, 8


class Tokenizer(ABC):
    """Tokenises lists of texts.

    Attributes:
        uses_all_cores: whether one call runs on all cores. Such a tokenizer is also thread-safe.
    """

    uses_all_cores = False

    @abstractmethod
    def __call__(self, texts: list[Any]) -> TokenShard: ...

    @abstractmethod
    def key(self) -> str:
        """Return a digest of all that decides the tokens. Token files are named after it."""

    def after_use(self) -> None:  # noqa: B027
        """Note that the tokenizer has been called, which may have changed it since `key()`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def as_tokenizer(given: Any) -> Tokenizer:
    # A user's subclass or wrapper may do more in its own __call__ than the library would.
    is_overridden = callable(given) and not _is_of_transformers(type(given).__call__)
    backend = given if is_overridden else getattr(given, "backend_tokenizer", given)
    if is_a(backend, "tokenizers", "Tokenizer"):
        # The library raises a plain Exception for a tokenizer with parts in Python.
        with suppress(Exception):
            special = getattr(given, "split_special_tokens", backend.encode_special_tokens)
            return _Library(backend, bool(special))
    if not callable(given):
        given = getattr(given, "encode_batch", given)
    if not callable(given):
        raise TypeError(
            f"tokenize is {given!r:.80}. Pass a Hugging Face tokenizer, or a function from a list "
            "of texts to their tokens."
        )
    return _Function(given)


def _is_of_transformers(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("transformers.")


class _Library(Tokenizer):
    """A private copy of a `tokenizers.Tokenizer`, with truncation and padding turned off.

    The user's tokenizer cannot be shared, because Transformers sets both options at each call.
    """

    uses_all_cores = True

    def __init__(self, backend: Any, splits_special: bool) -> None:
        if backend.truncation or backend.padding:
            backend = backend.from_str(backend.to_str())
            backend.no_truncation()
            backend.no_padding()
        self._text, self._splits_special = backend.to_str(), splits_special

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_copy"}

    @cached_property
    def _copy(self) -> Any:
        copy = require("tokenizers", "text", "Pack").Tokenizer.from_str(self._text)
        copy.encode_special_tokens = self._splits_special
        return copy

    def __call__(self, texts: list[Any]) -> TokenShard:
        texts = [text.decode() if isinstance(text, bytes) else text for text in texts]
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(
                    f"A document is {text!r:.60}, and the tokenizer takes a str. Check `field`, "
                    "or pass a function as `tokenize`."
                )
        runs = np.cumsum(list(map(len, texts))) // (_CHARACTERS * max(cores(), _FEWEST_CORES))
        tokens, lengths = array("I"), np.empty(len(texts), np.int64)
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(runs)) + 1), len(texts)]):
            encodings = self._copy.encode_batch_fast(texts[start:stop])
            for encoding in encodings:
                tokens.fromlist(encoding.ids)
            lengths[start:stop] = list(map(len, encodings))
            del encodings
        return shard_from(lengths, {TOKENS: np.frombuffer(tokens, np.uintc)}, {})

    def key(self) -> str:
        return hashlib.sha256(f"{self._splits_special}:{self._text}".encode()).hexdigest()[:32]


class _Function(Tokenizer):
    """Wraps a function that returns a list of tokens or a dict per text, or a dict of lists."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function

    def __call__(self, texts: list[Any]) -> TokenShard:
        result = self._function(texts)
        rule = f"tokenize must return the tokens of each of the {len(texts)} texts in its list"
        if not hasattr(result, "__iter__"):
            raise TypeError(f"{rule}, and it returned {result!r:.60}.")
        columns = result if isinstance(result, Mapping) else columns_of([*map(_numbers, result)])
        field = chosen_field(list(columns), None, TOKENS)
        if (count := len(columns[field])) != len(texts):
            raise ValueError(f"{rule}, and it returned {count} values.")
        return shard_of(columns, field, "Have `tokenize` return the ids of each text's tokens")

    def key(self) -> str:
        from ladle.packing.tokenizing.function_key import FunctionKey

        self._key = FunctionKey(self._function)
        return self._key.digest

    def after_use(self) -> None:
        self._key.after_use(self._function)


def _numbers(tokens: Any) -> Any:
    return np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else tokens
