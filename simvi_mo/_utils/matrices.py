"""Operations on cells × features matrices that keep sparse ones sparse."""

from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from simvi_mo._utils.arrays import chunks

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix


def as_csr(values: Any, dtype: type = np.float32) -> sparse.csr_matrix:
    """Copy any matrix into one canonical form, so that its storage cannot change a result."""
    values = values.compute() if hasattr(values, "dask") else values
    if sparse.issparse(values):
        result = sparse.csr_matrix(values, dtype=dtype, copy=True)
    else:
        result = sparse.csr_matrix(np.asarray(values, dtype))
    result.sum_duplicates()
    result.eliminate_zeros()
    return result


def dense(values: Matrix) -> np.ndarray:
    """Give a float32 array. Meant for chunks, not for whole count matrices."""
    return np.asarray(values if isinstance(values, np.ndarray) else values.toarray(), np.float32)


def row_totals(values: Matrix) -> np.ndarray:
    """Sum each cell's values."""
    return np.asarray(values.sum(1), np.float32).ravel()


def log_normalise(counts: sparse.csr_matrix, totals: np.ndarray, target_total: float) -> sparse.csr_matrix:
    """Give ``log1p(counts / totals * target_total)``."""
    scale = (target_total / np.maximum(totals, 1e-6)).astype(np.float32)
    values = np.log1p(counts.data * np.repeat(scale, np.diff(counts.indptr)))
    return sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape)


def column_moments(values: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Give each column's mean and variance."""
    if isinstance(values, np.ndarray):
        return values.mean(0, np.float64), values.var(0, np.float64)
    totals = np.zeros((2, values.shape[1]))
    for part in chunks(values.nnz, 2**21):  # short enough for the cache
        columns, stored = values.indices[part].astype(np.intp), values.data[part].astype(np.float64)
        totals += [np.bincount(columns, weights, values.shape[1]) for weights in (stored, stored * stored)]
    mean, square = totals / values.shape[0]
    return mean, np.maximum(square - mean**2, 0)
