"""Defines `Pack`, and checks its arguments."""

import os
from functools import wraps
from typing import Any, Literal

import numpy as np

from ladle._checks import one_of, seed_number, whole
from ladle._keys import Ids
from ladle._warnings import warn
from ladle.packing.corpus import Corpus
from ladle.packing.layout import Settings
from ladle.packing.reader import PackReader
from ladle.packing.stream import PackedStream
from ladle.packing.tokenizing.converting import Converter
from ladle.packing.tokenizing.loading import load
from ladle.packing.tokenizing.tokenizer import as_tokenizer
from ladle.sources.adapt import as_whole_reader
from ladle.sources.io.paths import Path
from ladle.sources.memory.frames import is_a
from ladle.sources.reader import Source
from ladle.sources.stream import Stream

_LONGEST, _LAST_TOKEN = 2**24, 2**32 - 1


class Pack(Source[PackReader]):
    """A source that packs documents into rows of `length` tokens, for a language model.

    A sample is a dict of `input_ids`, `labels`, `position_ids` and `document_ids`, plus any other
    field of the documents that has one value for each token. Text is tokenised once, when the
    `Pack` is built, into token files that all ranks and later runs share. Given a `Stream`, `Pack`
    tokenises on the fly and returns a stream of rows.

    - `documents`: a source or a `Stream`. Each document is a text, a list or array of tokens, or
      a dict that holds one of these.
    - `length`: the number of tokens in a row.
    - `tokenize`: a Hugging Face tokenizer, or a function from a list of texts to their tokens.
      Leave it out if the documents are already tokens.
    - `field`: the key of the text or the tokens. The default is the only key, or else `"text"`
      with `tokenize` and `"input_ids"` without.
    - `eos`: a token to append to each document that does not already end with it.
    - `pad`: the token that fills the unused end of a row.
    - `method`: `"join"` lays the documents end to end and cuts them into rows. `"fit"` packs whole
      documents by best fit, and cuts only a document that is longer than a row.
    - `seed`: decides which documents share a row.
    - `token_dir`: a folder or URL for the token files. The default is in your cache folder.
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        tokenize: Any = None,
        field: str | None = None,
        eos: int | None = None,
        pad: int = 0,
        method: Literal["join", "fit"] = "join",
        seed: int = 0,
        token_dir: Path | None = None,
    ) -> None:
        converter, settings = _checked(
            length, tokenize=tokenize, field=field, eos=eos, pad=pad, method=method, seed=seed
        )
        if is_a(documents, "ladle", "Mix"):
            raise TypeError(
                "A Mix has no ids of its own to pack by. Pack each source, and mix the packs."
            )
        reader = as_whole_reader(documents)
        folder = None if token_dir is None else os.fspath(token_dir)
        corpus = Corpus(
            *load(reader, converter, folder, settings.eos)[:2], settings.eos, settings.pad
        )
        super().__init__(PackReader(reader, corpus, settings))
        self._documents = documents
        if damaged := len(corpus.damaged):
            warn(
                f"{damaged:,} of {len(corpus):,} documents cannot be packed. A loader will stop at "
                f"each, unless it has on_error='skip'. {self._reader.damage(0)}"
            )

    # Wrapped, so that the class shows the signature of `__init__`.
    @wraps(__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, documents: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(documents, Stream):
            return super().__new__(cls)
        if options.pop("token_dir", None) is not None:
            raise ValueError(
                "A Stream is tokenised on the fly, and kept nowhere. Leave out token_dir."
            )
        return PackedStream(documents, *_checked(*arguments, **options))

    @property
    def documents(self) -> Any:
        """The source that was packed. A row's `document_ids` are ids in this source."""
        return self._documents

    def documents_in(self, ids: Any) -> Ids:
        """Return the sorted, distinct ids of the documents in some rows, without reading tokens.

        - `ids`: the id of a packed row, or an array of them such as `batch.ids`.
        """
        rows = np.ravel(ids)
        if rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= len(self)):
            raise IndexError(f"The ids of this Pack run from 0 to {len(self) - 1}.")
        return self._reader.documents_in(rows.astype(np.int64))


def _checked(
    length: int,
    *,
    tokenize: Any = None,
    field: str | None = None,
    eos: int | None = None,
    pad: int = 0,
    method: str = "join",
    seed: int = 0,
) -> tuple[Converter, Settings]:
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field is {field!r}. Give the name of one, as in field='text'.")
    settings = Settings(
        whole("length", length, 1, _LONGEST),
        one_of("method", method, ("join", "fit")),
        seed_number(seed),
        None if eos is None else whole("eos", eos, 0, _LAST_TOKEN),
        whole("pad", pad, 0, _LAST_TOKEN),
    )
    return Converter(None if tokenize is None else as_tokenizer(tokenize), field), settings
