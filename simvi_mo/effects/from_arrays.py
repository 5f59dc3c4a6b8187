"""`estimate`: effects from any tool's embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from simvi_mo._utils.arrays import cross, fix_signs, gram
from simvi_mo._utils.clustering import leiden_of_sample
from simvi_mo.effects.engine import solve
from simvi_mo.effects.geometry import Geometry
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.predictors import Predictors, assign_folds, merge_into_classes, standardise
from simvi_mo.effects.problem import Identities, Mode, Problem
from simvi_mo.effects.result import Effects
from simvi_mo.errors import InputError

POSITIVITY_RESOLUTION = 0.6
_MAX_DIRECTIONS = 12


def estimate(
    values: Any,
    intrinsic: ArrayLike,
    spatial: ArrayLike,
    *,
    coordinates: ArrayLike | None = None,
    library: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    covariates: ArrayLike | None = None,
    depth: ArrayLike | None = None,
    folds: ArrayLike | None = None,
    mode: Mode = "shrunk",
    n_archetypes: int | None = None,
    positivity_filter: bool = False,
    learner: Any = None,
    seed: int = 0,
) -> Effects:
    """Estimate spatial effects from plain arrays, each with a row per cell.

    The p-values assume that `spatial` was not learned from `values` in these same cells. `spatial_effects` lifts that
    assumption for this package's own fits.

    Parameters
    ----------
    values
        The outcome: a DataFrame, an array or a sparse matrix, NaN where unmeasured.
    intrinsic, spatial
        The two embeddings. The treatment is the first 12 principal components of `spatial`.
    coordinates
        Positions. With them, neighbours' types and smooth fields are tested too, and intervals allow for dependence.
    library, groups
        Labels of sections and of cell types. Cells are only compared within both. Without `groups`, results
        go by clusters of `intrinsic`.
    covariates
        Numbers to adjust for linearly.
    depth
        Log depth, or other technical numbers, to adjust for by a curve within each cell type.
    folds
        Each cell's cross-fitting fold. By default five random ones.
    mode, n_archetypes, positivity_filter, learner, seed
        As in `spatial_effects`.

    Returns
    -------
    An `Effects`, in the units of `values`.

    Examples
    --------
    >>> values = mdata["protein"].X.log1p()
    >>> intrinsic, spatial = mdata.obsm["true_intrinsic"], mdata.obsm["true_causes"]
    >>> len(smo.effects.estimate(values, intrinsic, spatial, groups=mdata.obs["cell_type"]).table)
    12
    """
    outcome = Outcome.of(values)
    n_cells = len(outcome.measured)

    def sized(given: ArrayLike, name: str) -> np.ndarray:
        if np.shape(given)[:1] != (n_cells,):
            raise InputError(f"{name} has shape {np.shape(given)}, but the outcome has {n_cells:,} cells. Align them.")
        return np.asarray(given)

    def numbers(given: ArrayLike | None, name: str) -> np.ndarray:
        return np.zeros((n_cells, 0)) if given is None else sized(given, name).astype(np.float64).reshape(n_cells, -1)

    def codes(given: ArrayLike | None, name: str) -> np.ndarray:
        return np.zeros(n_cells, int) if given is None else cross(pd.factorize(sized(given, name))[0])

    z, s, xy = numbers(intrinsic, "intrinsic"), numbers(spatial, "spatial"), numbers(coordinates, "coordinates")
    placed = np.isfinite(np.hstack([z, s, xy])).all(1)
    if not placed.any():
        raise InputError("No cell has finite embeddings and coordinates. Check intrinsic, spatial and coordinates.")
    z, s, xy = (np.where(placed[:, None], each, each[placed].mean(0)) for each in (z, s, xy))
    centred = s - s.mean(0)
    axes = fix_signs(np.linalg.eigh(gram(centred, centred))[1][:, ::-1][:, :_MAX_DIRECTIONS])
    cluster = leiden_of_sample(z, POSITIVITY_RESOLUTION, seed)
    section, strata = codes(library, "library"), cross(codes(library, "library"), codes(groups, "groups"))
    order = KDTree(xy, leafsize=4).indices if xy.size else np.arange(n_cells)
    predictors = Predictors(
        intrinsic=z.astype(np.float32),
        treatment=(centred @ axes / (centred.std() or 1)).astype(np.float32),
        covariates=standardise(numbers(covariates, "covariates")),
        technical=standardise(numbers(depth, "depth")),
        strata=strata,
        classes=merge_into_classes(cluster if groups is None else codes(groups, "groups")),
        tile=np.argsort(order[np.argsort(section[order], kind="stable")]),
        fold=assign_folds(strata, seed) if folds is None else codes(folds, "folds"),
    )
    if not predictors.fold.any():
        raise InputError("Cross-fitting needs at least two folds. Give several values in folds, or None.")
    cells = values.index if isinstance(values, pd.DataFrame | pd.Series) else pd.RangeIndex(n_cells)
    names = pd.Series(sized(groups, "groups") if groups is not None else [f"group {code + 1}" for code in cluster])
    cell_type = pd.Categorical(names.astype("string").fillna("(unlabelled)").to_numpy(object))
    identities = Identities(cell_type, cell_type.codes.astype(int), cell_type.categories.to_numpy(), cluster, strata)
    geometry = Geometry.of(np.where(placed[:, None], xy, np.nan) if xy.size else None, section)
    return solve(
        Problem(
            cells, outcome, predictors, identities, geometry, strata, np.zeros(n_cells, int), placed, s, cluster, None
        ),
        {"outcome": None},
        mode=mode,
        n_archetypes=n_archetypes,
        positivity_filter=positivity_filter,
        learner=learner,
        seed=seed,
    )[0]
