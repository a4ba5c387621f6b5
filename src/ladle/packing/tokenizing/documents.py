"""Turns a batch of documents, as a source gives them, into a `TokenShard`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ladle._keys import Ids
from ladle.packing.shards import TOKENS, Fit, TokenShard, Values
from ladle.sources.schema.ragged import Ragged
from ladle.sources.schema.whole_column import listed

# The documents' values by field. Documents that are no dicts have the one field None.
Columns = Mapping[Any, Any]

_MASK = "attention_mask"
# A packed row has its own positions and documents. With a mask, Transformers would let the
# documents of a row attend to each other.
_NOT_PACKED = ("position_ids", "document_ids", _MASK)
_MOST = 2**32 - 1


def columns_of(documents: Sequence[Any]) -> Columns:
    """Return samples by field. A field that a document lacks is None there."""
    if not any(isinstance(document, Mapping) for document in documents):
        return {None: list(documents)}
    records = [document if isinstance(document, Mapping) else {} for document in documents]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def chosen_field(names: Sequence[Any], field: str | None, usual: str) -> Any:
    """Return the field to pack: `field` if given, or else the only field, or else `usual`."""
    if field is None and len(names) == 1:
        return names[0]
    if (chosen := usual if field is None else field) in names:
        return chosen
    if None in names:
        raise ValueError(f"field is {field!r}, and the documents are no dicts. Leave `field` out.")
    raise ValueError(
        f"The documents have no field {chosen!r}. Set `field` to one of {listed(names)}."
    )


def shard_of(columns: Columns, field: Any, advice: str = "") -> TokenShard:
    """Convert documents that are already tokens. Tokens whose attention mask is 0 are dropped.

    If a document is not tokens, the error gives `advice` in place of the default remedy.
    """
    flat = _flattened(columns[field])
    if flat is None or flat[0].dtype.kind not in "iu":
        first = next((one for one in columns[field] if not _is_tokens(one)), columns[field][0])
        raise TypeError(
            f"A document is {first!r:.60}, and not a list of whole numbers. "
            f"{advice or _advice_for(first)}."
        )
    tokens, lengths = flat
    fields, fits = {TOKENS: tokens}, {}
    for name, column in columns.items():
        if isinstance(name, str) and name not in (field, TOKENS) and (own := _flattened(column)):
            misfits = np.flatnonzero((own[1] != lengths) & (lengths > 0))
            fitting = int(np.count_nonzero(lengths)) - len(misfits)
            fits[name] = Fit(fitting, int(misfits[0]) if len(misfits) else None)
            if not len(misfits):
                fields[name] = own[0][np.repeat(lengths > 0, own[1])]
    if _MASK in fields and not (real := fields[_MASK].astype(bool)).all():
        lengths = np.diff(np.append(0, np.cumsum(real))[np.append(0, np.cumsum(lengths))])
        fields = {name: values[real] for name, values in fields.items()}
    for name in _NOT_PACKED:
        fields.pop(name, None)
        fits.pop(name, None)
    return shard_from(lengths, fields, fits)


def shard_from(lengths: Ids, fields: dict[str, NDArray[Any]], fits: dict[str, Fit]) -> TokenShard:
    """Return the shard of flat fields, each in the narrowest type that holds it."""
    tokens = fields[TOKENS]
    low, high = int(tokens.min(initial=0)), int(tokens.max(initial=0))
    if low < 0 or high > _MOST:
        raise ValueError(f"A token is {low or high}. Tokens are numbers from 0 to {_MOST:,}.")
    if lengths.max(initial=0) > _MOST:
        raise ValueError(f"A document has {lengths.max():,} tokens, and the limit is {_MOST:,}.")
    lasts, filled = np.zeros(len(lengths), "<u4"), lengths > 0
    lasts[filled] = tokens[np.cumsum(lengths)[filled] - 1]
    narrow: dict[str, Values] = {name: _narrowed(values) for name, values in fields.items()}
    return TokenShard(lengths.astype("<u4"), lasts, narrow, fits, [])


def _is_tokens(document: Any) -> bool:
    flat = _flattened([document])
    return flat is not None and flat[0].dtype.kind in "iu"


def _advice_for(document: Any) -> str:
    if isinstance(document, (int, np.integer)):
        return "For a flat array of tokens, pass [array]. For a file of them, use ladle.TokenFiles"
    return "Pass tokenize=" if isinstance(document, (str, bytes)) else "Check `field`"


def _flattened(column: Any) -> tuple[NDArray[Any], Ids] | None:
    """Return sequences of numbers end to end, and their lengths. None if they are anything else."""
    if isinstance(column, Ragged):
        values = np.empty(column.lengths.sum(), column.dtype)
        column.copy_to(values, np.cumsum(column.lengths) - column.lengths)
        return (values, column.lengths) if values.dtype.kind in "biuf" else None
    if isinstance(column, Mapping) or all(one is None for one in column):
        return None
    arrays = []
    for one in column:
        if isinstance(one, (str, bytes, Mapping)):
            return None
        try:
            # The tokenizers library gives an `Encoding`.
            arrays.append(np.asarray(() if one is None else getattr(one, "ids", one)))
        except ValueError:
            return None  # lists of unequal lists
        if arrays[-1].ndim != 1 or (arrays[-1].size and arrays[-1].dtype.kind not in "biuf"):
            return None
    filled = [array for array in arrays if array.size] or [np.empty(0, np.uint8)]
    if len(dtypes := {array.dtype for array in filled}) > 1 and np.dtype(np.uint64) in dtypes:
        # NumPy would join uint64 and any signed type into floats.
        filled = [own.astype(np.int64) if own.dtype == np.uint64 else own for own in filled]
    return np.concatenate(filled), np.array(list(map(len, arrays)), np.int64)


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind not in "iu":
        return values
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    dtype = np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
    return values.astype(np.int64 if dtype.itemsize > 4 else dtype, copy=False)
