"""Operations on cells × features matrices that keep sparse ones sparse."""

from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from torch.nn.functional import embedding_bag

from simvi_mo.arrays import chunks

Matrix: TypeAlias = np.ndarray | sparse.csr_matrix


def as_csr(values: Any) -> sparse.csr_matrix:
    """Copy any matrix into one canonical form, so that its storage cannot change a result."""
    values = values.compute() if hasattr(values, "dask") else values
    if sparse.issparse(values):
        result = sparse.csr_matrix(values, dtype=np.float32, copy=True)
    else:
        result = sparse.csr_matrix(np.asarray(values, np.float32))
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


def project(values: Matrix, loadings: np.ndarray) -> np.ndarray:
    """Give ``values @ loadings`` as a float32 array."""
    return _product(values if isinstance(values, np.ndarray) else values.tocsr(), _tensor(loadings)).numpy()


def _product(values: Matrix, right: torch.Tensor) -> torch.Tensor:
    if isinstance(values, np.ndarray):
        return torch.from_numpy(np.require(values, np.float32, "W")) @ right
    # This is a sparse product too, and several times faster than SciPy's or torch.sparse's.
    columns, starts, weights = torch.from_numpy(values.indices), torch.from_numpy(values.indptr), _tensor(values.data)
    return embedding_bag(columns, right, starts, mode="sum", per_sample_weights=weights, include_last_offset=True)


def _tensor(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(values, np.float32, ["C", "W"]))


def leading_components(
    values: Matrix, n_components: int, seed: int, centre: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Find principal axes by seeded subspace iteration.

    Returns
    -------
    Loadings (columns × components), and the root mean square of the cells' scores on each.
    """
    n_cells, n_columns = values.shape
    n_components = min(n_components, n_cells, n_columns)
    mean = torch.from_numpy(column_moments(values)[0] * centre).float()
    values = values if isinstance(values, np.ndarray) else values.tocsr()
    transposed = values.T if isinstance(values, np.ndarray) else values.T.tocsr()
    width = min(n_components + 16, n_columns)
    basis = torch.randn(n_columns, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    for _ in range(5):
        scores = _product(values, basis) - mean @ basis
        basis = torch.linalg.qr(_product(transposed, scores) - torch.outer(mean, scores.sum(0))).Q.contiguous()
    scores = (_product(values, basis) - mean @ basis).double()
    variances, rotation = torch.linalg.eigh(scores.T @ scores / n_cells)
    loadings = (basis @ rotation.flip(1)[:, :n_components].float()).numpy()
    loadings *= np.sign(loadings[np.abs(loadings).argmax(0), np.arange(n_components)])
    return loadings, variances.flip(0)[:n_components].clamp_min(0).sqrt().float().numpy()
