"""Gives a Hugging Face tokenizer and a user's function one face: texts in, a `TokenShard` out."""

import hashlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np

from ladle._extras import require
from ladle.packing.shards import TOKENS, TokenShard
from ladle.packing.tokenizing.documents import chosen_field, columns_of, shard_from, shard_of
from ladle.sources.io.indexes import cache_folder
from ladle.sources.memory.frames import is_a


class Tokenizer(ABC):
    """Tokenises lists of texts.

    Attributes:
        uses_all_cores: whether one call does. Such a tokenizer may be called by several threads.
    """

    uses_all_cores = False

    @abstractmethod
    def __call__(self, texts: list[Any]) -> TokenShard: ...

    @abstractmethod
    def key(self) -> str:
        """Return a digest of all that decides the tokens. Token files are named after it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def as_tokenizer(given: Any) -> Tokenizer:
    backend = getattr(given, "backend_tokenizer", given)
    if is_a(backend, "tokenizers", "Tokenizer"):
        # The library raises a plain Exception for a tokenizer with parts in Python.
        with suppress(Exception):
            special = getattr(given, "split_special_tokens", backend.encode_special_tokens)
            return _Library(backend, bool(special))
        if given is backend:
            given = backend.encode_batch
    if not callable(given):
        raise TypeError(
            f"tokenize is {given!r:.80}. Pass a Hugging Face tokenizer, or a function from a list "
            "of texts to their tokens."
        )
    return _Function(given)


class _Library(Tokenizer):
    """A private copy of a tokenizer of the tokenizers library, which neither truncates nor pads.

    Transformers sets both on the user's tokenizer at each call, so that one cannot be shared.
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
        tokens, encodings = array("I"), self._copy.encode_batch_fast(texts)
        for encoding in encodings:
            tokens.fromlist(encoding.ids)
        lengths = np.fromiter(map(len, encodings), np.int64, len(texts))
        return shard_from(lengths, {TOKENS: np.frombuffer(tokens, np.uintc)}, {})

    def key(self) -> str:
        return hashlib.sha256(f"{self._splits_special}:{self._text}".encode()).hexdigest()[:32]


class _Function(Tokenizer):
    """A function that returns each text's tokens, or a dict of such lists, or a dict for each."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function

    def __call__(self, texts: list[Any]) -> TokenShard:
        result = self._function(texts)
        rule = f"tokenize must return the tokens of each of the {len(texts)} texts in its list"
        if not hasattr(result, "__iter__"):
            raise TypeError(f"{rule}, and it returned {result!r:.60}.")
        columns = result if isinstance(result, Mapping) else columns_of(list(result))
        field = chosen_field(list(columns), None, TOKENS)
        if (count := len(columns[field])) != len(texts):
            raise ValueError(f"{rule}, and it returned {count} values.")
        return shard_of(columns, field)

    def key(self) -> str:
        from ladle.fetch.cache.key import content_key
        from ladle.fetch.cache.walk import UnknownContentError

        try:
            return content_key(self._function, cache_folder())
        except UnknownContentError as error:
            raise TypeError(
                f"Token files are named after the tokenizer, and Ladle cannot look into {error}. "
                "Make `tokenize` an object with a method cache_key() that returns its version."
            ) from None
