"""Tissue regions, and the paper's full embedding."""

from itertools import combinations

import numpy as np
import pandas as pd

from simvi_mo.annotation import read_annotation
from simvi_mo.arrays import by_size, subsample
from simvi_mo.data.access import Data
from simvi_mo.errors import InputError

MAX_AUTO_NICHES, MIN_AGREEMENT = 12, 0.75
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
        By default, the largest number up to 12 on which random halves of the tissue's tiles agree (adjusted Rand
        index 0.75), or else the number on which they agree most.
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
    from sklearn.cluster import KMeans

    fitted = read_annotation(data, fit_key)
    rows = np.flatnonzero(fitted.cells["has_neighbours"])
    if n_niches is None:
        some = subsample(rows, _COMPARED_CELLS, seed)
        n_niches = _stable_number(fitted.niche[some], fitted.cells["tile"].to_numpy()[some], seed)
    if not isinstance(n_niches, int | np.integer) or not 1 <= n_niches <= len(rows):
        raise InputError(
            f"n_niches is {n_niches!r}. Choose from 1 to {len(rows):,}, the cells with neighbours, or None."
        )
    model = KMeans(n_niches, n_init=10, random_state=seed).fit(fitted.niche[subsample(rows, _CLUSTERED_CELLS, seed)])
    codes = np.full(data.n_obs, -1)
    codes[rows] = by_size(model.predict(fitted.niche[rows]))
    data.obs[key_added] = pd.Categorical.from_codes(codes, pd.Index(np.arange(codes.max() + 1).astype(str)))
    return data.obs[key_added]


def full_embedding(data: Data, *, fit_key: str | None = None) -> np.ndarray:
    """Give ``X_intrinsic`` and ``X_spatial`` side by side, which is the paper's full embedding. Nothing is written."""
    fitted = read_annotation(data, fit_key)
    return np.hstack([fitted.intrinsic, fitted.spatial])


def _stable_number(points: np.ndarray, tile: np.ndarray, seed: int) -> int:
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_rand_score

    rng, tiles = np.random.default_rng(seed), np.unique(tile)
    halves = [points[np.isin(tile, rng.choice(tiles, -(-len(tiles) // 2), replace=False))] for _ in range(4)]
    agreement = {}
    for count in range(2, min(MAX_AUTO_NICHES, min(map(len, halves)) // 10) + 1):
        labels = [KMeans(count, n_init=3, random_state=seed).fit(half).predict(points) for half in halves]
        agreement[count] = np.mean([adjusted_rand_score(*pair) for pair in combinations(labels, 2)])
    bar = min(MIN_AGREEMENT, max(agreement.values(), default=0))
    return max((count for count, value in agreement.items() if value >= bar), default=1)
