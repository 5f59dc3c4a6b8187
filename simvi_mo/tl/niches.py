"""Tissue regions, and the paper's full embedding."""

from numbers import Real

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from simvi_mo.data import access, graph, ownership
from simvi_mo.data.slots import StoredFit, read_fit, read_graph, record_slot
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError

#: Beyond this, pooling takes minutes and spans whole sections.
_MAX_SCALE = 5000


@takes_spatialdata
def niches(
    data: access.Data,
    n_niches: int | None = None,
    *,
    scale: float | None = None,
    key_added: str = "niche",
    fit_key: str | None = None,
    seed: int = 0,
) -> pd.Series:
    """Cut ``X_niche`` into regions with a Gaussian mixture.

    Parameters
    ----------
    data
        A fitted MuData or AnnData.
    n_niches
        By default, the number that is most stable when the tissue is resampled.
    scale
        About how many cells or spots to pool, from 1 to 5,000. By default, the number that `fit` chose for
        ``X_niche``, which stays as it is.
    key_added
        The obs column to write. One of your own is never replaced, and ours is removed by the next fit.
    fit_key
        The `key_added` of the fit.
    seed
        Fixes the clustering.

    Returns
    -------
    A categorical Series by cell, of the labels ``"0"``, ``"1"``, ... by falling size, and NaN for cells without
    neighbours. Also writes them to ``obs[key_added]``.

    ``attrs["scale"]`` : float
        The scale that was used, in cells or spots.

    Examples
    --------
    >>> smo.tl.niches(mdata, 2, scale=50, key_added="broad").attrs["scale"]
    50
    """
    fitted = read_fit(data, fit_key)
    ownership.require_free_column(data, key_added)
    points = niche_points(data, fitted, scale, fit_key)
    regions = learn_niches(data, fitted, points, scale, n_niches, fit_key, seed)
    write_niches(data, fitted, points, regions, key_added, fit_key)
    labels = data.obs[key_added].copy()
    labels.attrs["scale"] = scale or fitted.record.niche_scale
    return labels


def niche_points(data: access.Data, fitted: StoredFit, scale: float | None, fit_key: str | None) -> np.ndarray:
    """Give the pooled axes of the cells that have neighbours."""
    return (fitted.niche if scale is None else _pooled_again(data, fitted, scale, fit_key))[fitted.has_neighbours]


def learn_niches(
    data: access.Data,
    fitted: StoredFit,
    points: np.ndarray,
    scale: float | None,
    n_niches: int | None,
    fit_key: str | None,
    seed: int,
) -> np.ndarray:
    """Give the regions, which also serve for other cells that the same model embedded."""
    from simvi_mo.closed_form.regions import learn_regions, stable_number

    rows = np.flatnonzero(fitted.has_neighbours)
    if n_niches is not None and not (isinstance(n_niches, int | np.integer) and 1 <= n_niches <= len(rows)):
        raise InputError(
            f"n_niches is {n_niches!r}. Choose from 1 to {len(rows):,}, the cells with neighbours, or None."
        )
    whole = _outside_fragments(connected_components(read_graph(data, fit_key), directed=False)[1][rows])
    pooled = scale or fitted.record.niche_scale or 1  # files of version 1 do not say
    number = int(n_niches or stable_number(points[whole], fitted.tile[rows][whole], pooled, seed))
    return learn_regions(points, whole, number, seed)


def write_niches(
    data: access.Data, fitted: StoredFit, points: np.ndarray, regions: np.ndarray, key: str, fit_key: str | None
) -> None:
    from simvi_mo.closed_form.regions import assign_regions

    codes = np.full(data.n_obs, -1)
    codes[fitted.has_neighbours] = assign_regions(points, regions)
    found = pd.Categorical.from_codes(codes, pd.Index(np.arange(len(regions)).astype(str)))
    ownership.write(data, "obs", key, found, depends_on=record_slot(data, fit_key))


@takes_spatialdata
def full_embedding(data: access.Data, *, fit_key: str | None = None) -> np.ndarray:
    """Give ``X_intrinsic`` and ``X_spatial`` side by side, which is the paper's full embedding. Nothing is written.

    Parameters
    ----------
    data
        A fitted MuData or AnnData.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    A float32 array of cells × (`n_intrinsic` + `n_spatial`), without a unit.

    Examples
    --------
    >>> smo.tl.full_embedding(mdata).shape
    (800, 40)
    """
    fitted = read_fit(data, fit_key)
    return np.hstack([fitted.intrinsic, fitted.spatial])


def _pooled_again(data: access.Data, fitted: StoredFit, scale: float, fit_key: str | None) -> np.ndarray:
    from simvi_mo.closed_form.pooling import pool

    if not (isinstance(scale, Real) and 1 <= scale <= _MAX_SCALE):
        raise InputError(f"scale is {scale!r}. Give a number of cells from 1 to {_MAX_SCALE:,}, or None.")
    if not fitted.own_niche.size:
        raise InputError(
            "These data were annotated by a release that kept only the pooled niche axes, so scale cannot be set. Run "
            "smo.fit(data) or model.transform(data) first."
        )
    keys, config, library = fitted.keys, fitted.record.settings.config, fitted.library.codes
    xy = access.coordinates(data, keys.spatial_key) if access.has_obsm(data, keys.spatial_key) else None
    if keys.graph_key or xy is None:
        neighbours = graph.from_graph(read_graph(data, fit_key), library)
    else:
        neighbours = graph.from_coordinates(xy, library, config.graph, config.n_neighbors, config.radius)
    return pool(fitted.own_niche, neighbours, xy, scale)


def _outside_fragments(piece: np.ndarray) -> np.ndarray:
    """Give the cells that define niches. A fragment has too few to pool, and its noise would pass for a region."""
    size = np.bincount(piece)[piece]
    return np.flatnonzero(size >= min(graph.SHELLS[-1], np.median(size)))
