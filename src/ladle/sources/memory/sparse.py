"""Reads a SciPy sparse matrix or array by row. It is imported only when a program has one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from ladle._casts import exact_type
from ladle.sources.memory.array import Array
from ladle.sources.reader import Gather, Reader
from ladle.sources.traits import Traits


class MatrixRow(sparse.csr_matrix):  # type: ignore[misc]
    """A sample of a sparse matrix, of shape (1, columns).

    Default collation stacks these rows into a matrix, but puts any other SciPy object in a list.
    SciPy's arithmetic keeps the class, so a row is still recognised after `prepare` or `augment`.
    """


class ArrayRow(sparse.csr_array):  # type: ignore[misc]
    """Like `MatrixRow`, but for a sparse array, whose `*` multiplies by element."""


class Sparse(Reader):
    """Reads the rows of a SciPy matrix as CSR batches. Other formats are converted to CSR once."""

    def __init__(self, matrix: Any) -> None:
        is_matrix = isinstance(matrix, sparse.spmatrix)
        self._matrix = (sparse.csr_matrix if is_matrix else sparse.csr_array)(matrix)
        self._row = MatrixRow if is_matrix else ArrayRow
        self.traits = Traits(layout=(self._row, matrix.dtype, matrix.shape[1]), in_memory=True)

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def read(self, index: int) -> Any:
        matrix = self._matrix
        start, stop = matrix.indptr[index : index + 2]
        bounds = np.array([0, stop - start], matrix.indptr.dtype)
        arrays = matrix.data[start:stop].copy(), matrix.indices[start:stop].copy(), bounds
        return self._row(arrays, shape=(1, matrix.shape[1]))

    def gatherer(self) -> Gather:
        gather: Gather = self._matrix.__getitem__
        return gather

    def cache_identity(self) -> list[Any]:
        matrix = self._matrix
        return [type(matrix).__name__, matrix.shape, matrix.data, matrix.indices, matrix.indptr]

    def probe(self, index: int) -> bytes:
        # By value, so that neither the format nor the order of a row's entries counts.
        row = self.read(index)
        row.sum_duplicates()
        row.eliminate_zeros()
        return Array(row.indices[None]).probe(0) + Array(row.data[None]).probe(0)

    def __repr__(self) -> str:
        return f"sparse {self._matrix.dtype}{list(self._matrix.shape)}"


def has_rows(values: Sequence[Any]) -> bool:
    """Tell whether any of these values is a sample of a `Sparse` source."""
    return not {MatrixRow, ArrayRow}.isdisjoint(map(type, values))


def concatenate(parts: Sequence[Any]) -> Any:
    """Return the rows of sparse matrices of one width as a new one in CSR format."""
    dtype = exact_type([part.tocsr().data for part in parts])
    kind = sparse.csr_matrix if isinstance(parts[0], sparse.spmatrix) else sparse.csr_array
    alike = [part.tocsr().astype(dtype, copy=False) for part in parts]
    return kind(sparse.vstack(alike, format="csr"))
