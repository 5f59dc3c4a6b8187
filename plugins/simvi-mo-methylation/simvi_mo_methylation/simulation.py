"""Methylation for existing cells, with a spatial cause that no other modality shows."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.special import expit


def simulate_methylation(cell_types: pd.Series, xy: np.ndarray, *, n_regions: int = 300, seed: int = 0) -> AnnData:
    """Draw sparse reads in which cell type moves some regions and a wave across the tissue moves a fifth of them.

    Parameters
    ----------
    cell_types
        A label for each cell, indexed by its name.
    xy
        Each cell's position.
    n_regions
        The number of features.
    seed
        Fixes all draws.

    Returns
    -------
    Methylated reads in ``X`` and all reads in ``layers["coverage"]``, about half of which is zero. The truth is in
    ``obs["true_cause"]`` and ``var["is_spatial"]``.
    """
    rng = np.random.default_rng(seed)
    types, names = pd.factorize(cell_types)
    u, v = ((xy - xy.min(0)) / np.ptp(xy, axis=0)).T[:2]
    cause = np.sin(2 * np.pi * (1.5 * u + v + 0.2 * np.sin(2 * np.pi * v) + rng.random()))
    cause = (cause - cause.mean()) / cause.std()

    is_spatial = rng.permutation(n_regions) < n_regions // 5
    slope = is_spatial * rng.choice([-1, 1], n_regions) * rng.uniform(0.4, 0.9, n_regions)
    by_type = rng.normal(0, 1.5, (len(names), n_regions)) * (rng.random((len(names), n_regions)) < 0.2)
    fraction = expit(rng.normal(0.3, 1, n_regions) + by_type[types] + np.outer(cause, slope))

    depth = np.outer(rng.lognormal(0, 0.4, len(xy)), rng.lognormal(1, 0.4, n_regions))
    covered = rng.poisson(depth) * (rng.random(depth.shape) < 0.55)
    methylated = rng.binomial(covered, rng.beta(10 * fraction, 10 * (1 - fraction)))
    return AnnData(
        sparse.csr_matrix(methylated, dtype=np.float32),
        obs=pd.DataFrame({"true_cause": cause}, cell_types.index),
        var=pd.DataFrame({"is_spatial": is_spatial}, [f"region{index}" for index in range(n_regions)]),
        layers={"coverage": sparse.csr_matrix(covered, dtype=np.float32)},
    )
