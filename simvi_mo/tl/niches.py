"""Tissue regions, and the paper's full embedding."""

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import subsample
from simvi_mo._utils.clustering import as_labels, k_means
from simvi_mo.data.access import Data
from simvi_mo.data.slots import read_fit
from simvi_mo.errors import InputError

MIN_AUTO_NICHES, MAX_AUTO_NICHES = 3, 15
_CLUSTERED_CELLS, _COMPARED_CELLS = 50_000, 4000


def niches(
    data: Data, n_niches: int | None = None, *, key_added: str = "niche", fit_key: str | None = None, seed: int = 0
) -> pd.Series:
    """Cluster ``X_niche`` by k-means.

    Parameters
    ----------
    data
        A fitted MuData or AnnData.
    n_niches
        By default, the number from 3 to 15 with the highest Calinski–Harabasz score.
    key_added
        The obs column to write.
    fit_key
        The `key_added` of the fit.
    seed
        Fixes the clustering.

    Returns
    -------
    The labels ``"0"``, ``"1"``, ... by falling size, NaN for cells without neighbours. Also writes ``obs[key_added]``.
    """
    fitted = read_fit(data, fit_key)
    rows = np.flatnonzero(fitted.has_neighbours)
    if n_niches is None:
        n_niches = _best_number(fitted.niche[subsample(rows, _COMPARED_CELLS, seed)], seed)
    if not isinstance(n_niches, int | np.integer) or not 1 <= n_niches <= len(rows):
        raise InputError(
            f"n_niches is {n_niches!r}. Choose from 1 to {len(rows):,}, the cells with neighbours, or None."
        )
    learn_from = subsample(np.arange(len(rows)), _CLUSTERED_CELLS, seed)
    clusters = k_means(fitted.niche[rows], n_niches, seed, n_starts=10, learn_from=learn_from)
    data.obs[key_added] = as_labels(clusters.labels, rows, data.n_obs)
    return data.obs[key_added]


def full_embedding(data: Data, *, fit_key: str | None = None) -> np.ndarray:
    """Give ``X_intrinsic`` and ``X_spatial`` side by side, which is the paper's full embedding. Nothing is written."""
    fitted = read_fit(data, fit_key)
    return np.hstack([fitted.intrinsic, fitted.spatial])


def _best_number(points: np.ndarray, seed: int) -> int:
    from sklearn.metrics import calinski_harabasz_score

    most = min(MAX_AUTO_NICHES, len(np.unique(points, axis=0)) // 10)
    found = {n: k_means(points, n, seed, n_starts=4).labels for n in range(MIN_AUTO_NICHES, most + 1)}
    return max(found, key=lambda n: calinski_harabasz_score(points, found[n]), default=1)
