"""Leading components of cells × features matrices, and projections onto them."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from simvi_mo._utils.arrays import chunks, fix_signs, subsample
from simvi_mo._utils.matrices import Matrix, column_moments, log_normalise, row_range, row_totals
from simvi_mo._utils.products import product
from simvi_mo._utils.threads import all_in_threads, in_threads
from simvi_mo._utils.torch_defaults import plain_torch

#: The scores of this many cells stay in the cache while they are multiplied back.
_CELLS_PER_PIECE = 2048


def project(values: Matrix, loadings: np.ndarray) -> np.ndarray:
    """Give ``values @ loadings``.

    Parameters
    ----------
    values
        An array or CSR matrix of cells × features.
    loadings
        An array of features × components.

    Returns
    -------
    A float32 array of cells × components.

    Examples
    --------
    >>> loadings, _ = smo.plugin.leading_components(mdata["rna"].X, 5, seed=0)
    >>> smo.plugin.project(mdata["rna"].X, loadings).shape
    (800, 5)
    """
    return product(values, loadings)


@plain_torch()
def leading_components(
    values: Matrix, n_components: int, seed: int, centre: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Find principal axes by seeded subspace iteration.

    Parameters
    ----------
    values
        An array or CSR matrix of cells × features.
    n_components
        The most axes to find.
    seed
        Fixes the starting subspace.
    centre
        Whether to subtract each feature's mean.

    Returns
    -------
    ``loadings`` : float32, features × components
        Orthonormal axes.
    ``scales`` : float32, components
        The root mean square of the cells' scores on each, in the unit of `values`.

    Examples
    --------
    >>> loadings, scales = smo.plugin.leading_components(mdata["rna"].X.log1p(), 5, seed=0)
    >>> loadings.shape
    (60, 5)
    """
    n_cells, n_columns = values.shape
    n_components = min(n_components, n_cells, n_columns)
    mean = (column_moments(values)[0] * centre).astype(np.float32)
    values = values if isinstance(values, np.ndarray) else values.tocsr()

    def with_transpose(rows: slice) -> tuple[Matrix, Matrix]:
        part = row_range(values, rows)
        return part, part.T if isinstance(part, np.ndarray) else part.T.tocsr()

    def multiplied_back(piece: tuple[Matrix, Matrix]) -> np.ndarray:
        scores = product(piece[0], axes) - offset
        return product(piece[1], scores) - np.outer(mean, scores.sum(0))

    pieces = all_in_threads(with_transpose, chunks(n_cells, max(_CELLS_PER_PIECE, n_columns)))
    width = min(n_components + 16, n_columns)
    basis = torch.randn(n_columns, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    for _ in range(5):
        axes, offset = basis.numpy(), mean @ basis.numpy()
        basis = torch.linalg.qr(torch.from_numpy(sum(in_threads(multiplied_back, pieces)))).Q.contiguous()
    scores = torch.from_numpy(product(values, basis.numpy()) - mean @ basis.numpy()).double()
    variances, rotation = torch.linalg.eigh(scores.T @ scores / n_cells)
    loadings = fix_signs((basis @ rotation.flip(1)[:, :n_components].float()).numpy())
    return loadings, variances.flip(0)[:n_components].clamp_min(0).sqrt().float().numpy()


class LSI(NamedTuple):
    """A latent semantic index. New cells' scores are ``project(tf_idf(counts, idf), loadings)``."""

    idf: np.ndarray
    loadings: np.ndarray
    scores: np.ndarray


def tf_idf(counts: sparse.csr_matrix, idf: np.ndarray) -> sparse.csr_matrix:
    """Give ``log1p(1e4 * count / cell total * idf)``, the formula of Signac.

    Parameters
    ----------
    counts
        A CSR matrix of cells × features.
    idf
        Each feature's inverse document frequency, as from `fit_lsi`.

    Returns
    -------
    A CSR matrix shaped like `counts`.

    Examples
    --------
    >>> idf = smo.plugin.fit_lsi(mdata["atac"].X, 5, seed=0).idf
    >>> smo.plugin.tf_idf(mdata["atac"].X, idf).shape
    (800, 300)
    """
    weighted = sparse.csr_matrix((counts.data * idf[counts.indices], counts.indices, counts.indptr), counts.shape)
    return log_normalise(weighted, row_totals(counts), 1e4)


def fit_lsi(
    counts: sparse.csr_matrix, n_components: int, seed: int, *, centre: bool = False, max_cells: int | None = None
) -> LSI:
    """Weigh counts by `tf_idf`, with one over each feature's mean as `idf`, and find their `leading_components`.

    Parameters
    ----------
    counts
        A CSR matrix of cells × features.
    n_components, seed, centre
        As in `leading_components`.
    max_cells
        Learn the loadings from at most this many cells. By default from all.

    Returns
    -------
    A named tuple of float32 arrays.

    ``idf`` : features
        One over each feature's mean count, or 0 for one without counts.
    ``loadings`` : features × components
        Orthonormal axes.
    ``scores`` : cells × components
        All cells' TF-IDF values times the loadings.

    Examples
    --------
    >>> smo.plugin.fit_lsi(mdata["atac"].X, 5, seed=0).scores.shape
    (800, 5)
    """
    mean_counts = column_moments(counts)[0]
    idf = np.divide(1, mean_counts, out=np.zeros_like(mean_counts), where=mean_counts > 0).astype(np.float32)
    weighted = tf_idf(counts, idf)
    learned_from = weighted if max_cells is None else weighted[subsample(np.arange(counts.shape[0]), max_cells, seed)]
    loadings, _ = leading_components(learned_from, n_components, seed, centre)
    return LSI(idf, loadings, project(weighted, loadings))
