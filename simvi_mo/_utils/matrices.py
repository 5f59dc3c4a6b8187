"""Operations on cells × features matrices that keep sparse ones sparse."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import chunks
from simvi_mo._utils.products import log1p
from simvi_mo._utils.threads import in_threads

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix


def as_csr(values: Any, dtype: type = np.float32) -> sparse.csr_matrix:
    """Copy any matrix into one canonical form, so that its storage cannot change a result."""
    values = values.compute() if hasattr(values, "dask") else values
    if sparse.issparse(values):
        result = sparse.csr_matrix(values, dtype=dtype, copy=True)
    else:
        result = sparse.csr_matrix(np.asarray(values, dtype))
    # The source remembers whether it is canonical, and a copy would have to look again.
    if not (isinstance(values, sparse.csr_matrix) and values.has_canonical_format):
        result.sum_duplicates()
    result.has_canonical_format = True
    if (result.data == 0).any():
        result.eliminate_zeros()
    return result


def dense(values: Matrix) -> np.ndarray:
    """Give a float32 array. Meant for chunks, not for whole count matrices."""
    return np.asarray(values if isinstance(values, np.ndarray) else values.toarray(), np.float32)


def row_range(values: Any, rows: slice) -> Any:
    """Give ``values[rows]`` for a step of 1. Unlike SciPy's, it does not look at each value of a CSR matrix."""
    if not isinstance(values, sparse.csr_matrix):
        return values[rows]
    first, stop, _ = rows.indices(values.shape[0])
    starts = values.indptr[first : max(stop, first) + 1]
    stored = slice(starts[0], starts[-1])
    parts = values.data[stored], values.indices[stored], starts - starts[0]
    return sparse.csr_matrix(parts, (len(starts) - 1, values.shape[1]))


def row_totals(values: Matrix) -> np.ndarray:
    """Sum each cell's values.

    Parameters
    ----------
    values
        An array or CSR matrix of cells × features.

    Returns
    -------
    A float32 array with a total per cell.

    Examples
    --------
    >>> smo.plugin.row_totals(mdata["rna"].X).shape
    (800,)
    """
    return np.asarray(values.sum(1), np.float32).ravel()


def log_normalise(counts: sparse.csr_matrix, totals: np.ndarray, target_total: float) -> sparse.csr_matrix:
    """Give ``log1p(counts / totals * target_total)``.

    Parameters
    ----------
    counts
        A CSR matrix of cells × features.
    totals
        Each cell's depth, in counts.
    target_total
        The depth to scale every cell to.

    Returns
    -------
    A CSR matrix shaped like `counts`, of natural logarithms.

    Examples
    --------
    >>> counts = mdata["rna"].X
    >>> smo.plugin.log_normalise(counts, smo.plugin.row_totals(counts), 1e4).shape
    (800, 60)
    """
    scale = (target_total / np.maximum(totals, 1e-6)).astype(np.float32)
    values = log1p(counts.data * np.repeat(scale, np.diff(counts.indptr)))
    return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)


def column_moments(values: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Give each column's mean and variance.

    Parameters
    ----------
    values
        An array or CSR matrix of cells × features.

    Returns
    -------
    ``mean``, ``variance`` : float64, features
        In the unit of `values` and its square. The variance divides by the number of cells.

    Examples
    --------
    >>> mean, variance = smo.plugin.column_moments(mdata["rna"].X)
    >>> mean.shape
    (60,)
    """
    if isinstance(values, np.ndarray):
        return values.mean(0, np.float64), values.var(0, np.float64)

    def sums(part: slice) -> np.ndarray:
        stored = values.data[part].astype(np.float64)
        # As one column of a CSC matrix, whose product with 1 adds up repeats and, unlike bincount, releases the GIL.
        layout = values.indices[part], np.array([0, len(stored)], values.indices.dtype)
        columns = (sparse.csc_matrix((each, *layout), (values.shape[1], 1)) for each in (stored, stored * stored))
        return np.array([column @ np.ones(1) for column in columns])

    parts = in_threads(sums, chunks(values.nnz, 2**19))  # short enough for the cache
    mean, square = sum(parts, np.zeros((2, values.shape[1]))) / values.shape[0]
    return mean, np.maximum(square - mean**2, 0)
