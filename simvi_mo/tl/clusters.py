"""Cluster spatial effects: cells into states, and features by their profile along an axis."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import by_size
from simvi_mo._utils.clustering import as_labels, k_means, leiden_of_sample
from simvi_mo._utils.lookup import as_list
from simvi_mo._utils.progress import progress
from simvi_mo.data import ownership
from simvi_mo.data.access import Data, coordinates, match_cells, obs_column
from simvi_mo.data.slots import read_fit
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.errors import InputError, require_effects
from simvi_mo.tl.inputs import Selection, select_cells

if TYPE_CHECKING:
    from simvi_mo.effects import Effects

MAX_STATES = 8
MIN_CELLS = 20
_CLUSTERED_CELLS = 20_000  # the rest join the nearest cluster
_SCORED_CELLS = 2000  # the silhouette costs their square


@takes_spatialdata
def states(
    data: Data,
    effects: Effects,
    *,
    cells: Selection | None = None,
    n_states: int | None = None,
    resolution: float | None = None,
    key_added: str = "state",
    seed: int = 0,
) -> pd.Series:
    """Group cells on which their surroundings have like effects.

    States are a partition, not a finding: noise gives states too. `differential` tells whether they differ.

    Parameters
    ----------
    data
        The MuData or AnnData that `effects` came from.
    effects
        A result of `spatial_effects`. The paper uses the outcome ``"atac:X_lsi"``.
    cells
        Cluster only these: names, a mask, or a dict such as ``{"cell_type": "tumour"}``.
    n_states
        The number of k-means clusters. By default, the number from 2 to 8 with the best silhouette.
    resolution
        Use Leiden clustering at this resolution instead, as the paper does.
    key_added
        The obs column to write. One of your own is never replaced.
    seed
        Fixes the clustering.

    Returns
    -------
    A categorical Series by cell, of the labels ``"0"``, ``"1"``, ... by falling size, and NaN for cells left out. Also
    writes them to ``obs[key_added]``, and the settings to ``uns[key_added]``.

    Examples
    --------
    >>> list(smo.tl.states(mdata, fx, cells={"cell_type": "fibroblast"}, n_states=3).cat.categories)
    ['0', '1', '2']
    """
    if n_states is not None and resolution is not None:
        raise InputError("Give either n_states (k-means) or resolution (Leiden), not both.")
    if resolution is not None and resolution <= 0:
        raise InputError(f"resolution is {resolution}, but must be positive. Try 0.3.")
    require_free_states(data, key_added)
    rows = effect_rows(data, effects, cells)
    embedding = effects.embedding().to_numpy(np.float64)[rows]
    used = np.flatnonzero((rows >= 0) & np.isfinite(embedding).all(1))
    if len(used) < MIN_CELLS:
        raise InputError(f"Only {len(used)} of the cells have an effect, but states need {MIN_CELLS}. Widen `cells`.")
    points = embedding[used]
    clusters = _partition(points, n_states, seed) if resolution is None else leiden_of_sample(points, resolution, seed)
    ownership.write(data, "obs", key_added, labels := as_labels(clusters, used, data.n_obs))
    given = {"resolution": resolution, "seed": seed, "fit_key": effects.params.get("fit_key")}
    settings = {"n_states": len(labels.categories)} | {
        name: value for name, value in given.items() if value is not None
    }
    data.uns[key_added] = {"tool": "states", "params": settings}
    return data.obs[key_added]


def require_free_states(data: Data, key: str) -> None:
    ownership.require_free_column(data, key)
    if key in data.uns and states_settings(data, key) is None:
        raise InputError(f"uns[{key!r}] is your own, and would be replaced. Pass another key_added, or delete it.")


def states_settings(data: Data, groupby: str) -> dict[str, Any] | None:
    """Give the settings with which `states` wrote these labels, if it did."""
    record = data.uns.get(groupby)
    return record["params"] if isinstance(record, dict) and record.get("tool") == "states" else None


@dataclass(frozen=True)
class Profiles:
    """Mean effects along an axis, as `effect_profiles` returns them.

    Attributes
    ----------
    values : DataFrame
        Features × bins of mean effects in the outcome's units; NaN for a bin without cells. Columns are the bins'
        centres, in the unit of the axis.
    clusters : Series
        Each feature's cluster of like-shaped profiles: ``"0"``, ``"1"``, ... by falling size.
    n_cells : Series
        The number of cells in each bin.

    Examples
    --------
    >>> profiles = smo.tl.effect_profiles(mdata, fx, cells={"section": "section1"}, n_bins=5, n_clusters=2)
    >>> typical = profiles.values.groupby(profiles.clusters, observed=True).mean()
    >>> isinstance(profiles, smo.tl.Profiles), typical.shape
    (True, (2, 5))
    """

    values: pd.DataFrame
    clusters: pd.Series
    n_cells: pd.Series


@takes_spatialdata
def effect_profiles(
    data: Data,
    effects: Effects,
    *,
    axis: str = "y",
    cells: Selection | None = None,
    features: list[str] | None = None,
    n_bins: int = 25,
    n_clusters: int = 8,
    fit_key: str | None = None,
    seed: int = 0,
) -> Profiles:
    """Average effects in equally wide bins along a tissue axis, and cluster features by shape. Nothing is written.

    Parameters
    ----------
    data, effects, cells, seed
        As in `states`.
    axis
        ``"x"``, ``"y"`` or ``"z"`` for a coordinate of one section, or a numeric obs column such as cortical depth.
    features
        By default, those with ``qval < 0.05``.
    n_bins, n_clusters
        The numbers of bins and of k-means clusters, as in the paper.
    fit_key
        The `key_added` of the fit.

    Returns
    -------
    The `Profiles`.

    Examples
    --------
    >>> section = {"section": "section1"}
    >>> smo.tl.effect_profiles(mdata, fx, axis="x", cells=section, features=["gene0", "gene1"], n_bins=5).values.shape
    (2, 5)
    """
    rows = effect_rows(data, effects, cells)
    position = _position(data, axis, rows >= 0, fit_key)
    used = np.flatnonzero((rows >= 0) & np.isfinite(position))
    if n_bins < 2 or len(np.unique(position[used])) < 2:
        raise InputError(f"A profile needs two or more bins, and cells that differ in {axis!r}. Check n_bins and axis.")
    edges = np.linspace(position[used].min(), position[used].max(), n_bins + 1)
    bins = np.digitize(position[used], edges[1:-1])
    means = [values.iloc[rows[used]].groupby(bins).mean().T for values in effect_blocks(effects, features)]
    centres = pd.Index((edges[1:] + edges[:-1]) / 2, name=axis)
    values = pd.concat(means).reindex(columns=range(n_bins)).set_axis(centres, axis=1)
    shapes = values.sub(values.mean(axis=1), axis=0).div(values.std(axis=1), axis=0).fillna(0).to_numpy(np.float64)
    clusters = by_size(_partition(shapes, min(n_clusters, len(shapes)), seed))
    return Profiles(
        values,
        pd.Series(pd.Categorical(clusters).rename_categories(str), values.index, name="cluster"),
        pd.Series(np.bincount(bins, minlength=n_bins), centres, name="n_cells"),
    )


def effect_rows(data: Data, effects: Effects, cells: Selection | None) -> np.ndarray:
    """Give each cell's row in `effects`, or -1 if it has none or is not chosen."""
    require_effects(effects)
    return np.where(select_cells(data, cells), match_cells(data.obs_names, effects.cells, "the effects"), -1)


def effect_blocks(effects: Effects, features: list[str] | None) -> Iterator[pd.DataFrame]:
    """Yield all cells' effects on a few of `features` at a time; by default, on those with a significant effect."""
    names = effects.table.index[effects.table["qval"] < 0.05] if features is None else pd.Index(as_list(features))
    if names.empty:
        raise InputError("There is no feature to use: by default they need qval < 0.05. Name some with features=.")
    size = max(2**24 // len(effects.cells), 1)
    for start in progress(range(0, len(names), size), "Reading effects"):
        yield effects.values(list(names[start : start + size]))


def _position(data: Data, axis: str, chosen: np.ndarray, fit_key: str | None) -> np.ndarray:
    if axis not in ("x", "y", "z"):
        column = obs_column(data, axis)
        if column.dtype.kind not in "iuf":
            raise InputError(f"obs[{axis!r}] is not numeric. Give each cell's position along the axis as a number.")
        return column.to_numpy(np.float64, na_value=np.nan)
    fitted = read_fit(data, fit_key)
    xy = coordinates(data, fitted.keys.spatial_key)
    if "xyz".index(axis) >= xy.shape[1]:
        raise InputError("The coordinates have no z. Choose 'x', 'y' or an obs column.")
    if pd.Series(fitted.library[chosen]).nunique() > 1:
        raise InputError(
            f"The cells lie in several sections, each with its own {axis}. Choose one section with cells=, "
            "or give as axis an obs column that means the same in all."
        )
    return xy[:, "xyz".index(axis)]


def _partition(points: np.ndarray, n_clusters: int | None, seed: int) -> np.ndarray:
    """Make `n_clusters` clusters, or the number with the best silhouette."""
    from sklearn.metrics import silhouette_score

    if n_clusters is not None and not 1 <= n_clusters <= len(points):
        raise InputError(f"Cannot make {n_clusters} clusters of {len(points):,} items. Choose from 1 to {len(points)}.")
    rows = np.random.default_rng(seed).permutation(len(points))[:_CLUSTERED_CELLS]
    n_distinct = len(np.unique(points[rows], axis=0))
    if n_distinct == 1:
        return np.zeros(len(points), int)
    sizes = range(2, min(MAX_STATES, n_distinct) + 1) if n_clusters is None else [min(n_clusters, n_distinct)]
    found = [k_means(points, size, seed, n_starts=4, learn_from=rows).labels for size in sizes]
    if len(found) == 1:
        return found[0]
    scored = rows[:_SCORED_CELLS]
    return max(found, key=lambda labels: silhouette_score(points[scored], labels[scored]))
