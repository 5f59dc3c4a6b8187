"""Leading components of cells × features matrices, and projections onto them."""

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from simvi_mo._utils.matrices import Matrix, column_moments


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
