"""Read a matrix some rows at a time, from memory or from disk, so that memory does not grow with cells × features."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.matrices import as_csr, row_range
from simvi_mo._utils.progress import progress
from simvi_mo.errors import InputError

#: About 64 MB as float32 CSR, of which readers hold a few copies.
VALUES_PER_CHUNK = 8_000_000
#: Fewer rows do not repay a chunk's overhead. More would make dense results by row the larger cost.
_MIN_ROWS, _MAX_ROWS = 256, 65_536
#: A file gives a run of this many rows in about the time of one row picked alone.
_ROWS_PER_SEEK = 10


def row_slices(n_rows: int, values_per_row: float, size: float = 1.0) -> Iterator[slice]:
    """Cut rows into chunks of about `size` times `VALUES_PER_CHUNK` values."""
    return chunks(n_rows, int(np.clip(size * VALUES_PER_CHUNK / values_per_row, _MIN_ROWS, _MAX_ROWS)))


def stored_per_row(matrix: Any) -> float:
    if sparse.issparse(matrix):
        n_values = matrix.nnz
    else:
        n_values = matrix.group["data"].shape[0] if hasattr(matrix, "group") else matrix.shape[0] * matrix.shape[1]
    return max(n_values / max(matrix.shape[0], 1), 1)


def by_rows(matrix: Any) -> Any:
    """Give a form of a dense, sparse or backed matrix whose rows are cheap to read. Only a CSC one is copied."""
    if sparse.issparse(matrix):
        return sparse.csr_matrix(matrix)
    # A column-wise file would be read in full for every chunk of rows.
    return sparse.csr_matrix(matrix.to_memory()) if getattr(matrix, "format", None) == "csc" else matrix


def read_rows(matrix: Any, rows: slice | np.ndarray, dtype: type = np.float32) -> sparse.csr_matrix:
    """Copy rows of a `by_rows` matrix as canonical CSR, in the given order, never holding much more than them."""
    if isinstance(rows, slice):
        return as_csr(row_range(matrix, rows), dtype)
    if sparse.issparse(matrix):
        return as_csr(matrix[rows], dtype)
    if not len(rows):
        return as_csr(matrix[0:0], dtype)
    ordered, parts = np.unique(rows), []  # files are read in increasing order
    for span in row_slices(matrix.shape[0], stored_per_row(matrix)):
        if len(own := ordered[slice(*np.searchsorted(ordered, [span.start, span.stop]))]):
            first, stop = int(own[0]), int(own[-1]) + 1
            scattered = stop - first > _ROWS_PER_SEEK * len(own)
            parts.append(as_csr(matrix[own] if scattered else matrix[first:stop][own - first], dtype))
    return sparse.vstack(parts, format="csr")[np.searchsorted(ordered, rows)]


def row_blocks(matrix: Any, rows: np.ndarray, label: str) -> Iterator[tuple[slice, sparse.csr_matrix]]:
    """Yield a slice of `rows` and those rows, as finite float64 values whose sums keep their precision."""
    matrix = by_rows(matrix)
    # Half the usual size, for twice the bytes.
    for part in progress(list(row_slices(len(rows), stored_per_row(matrix), size=0.5)), label):
        block = read_rows(matrix, rows[part], np.float64)
        if not np.isfinite(block.data).all():
            raise InputError("The matrix holds NaN or infinite values. Remove those cells or features, or fill them.")
        yield part, block
