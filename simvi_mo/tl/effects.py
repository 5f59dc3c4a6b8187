"""`spatial_effects`: hand a fitted MuData to the effect engine."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from simvi_mo._utils.arrays import cross
from simvi_mo._utils.clustering import leiden_of_sample
from simvi_mo.data import access
from simvi_mo.data.covariates import Labels, Numbers, read_covariates
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.slots import StoredFit, read_fit
from simvi_mo.effects.engine import solve
from simvi_mo.effects.from_arrays import POSITIVITY_RESOLUTION
from simvi_mo.effects.predictors import Predictors, assign_folds, merge_into_classes, standardise
from simvi_mo.effects.problem import Mode, Problem
from simvi_mo.effects.result import Effects
from simvi_mo.tl.outcomes import Chosen, choose_outcome

#: With fewer cells to a label on average, too little is left to compare within labels.
_MIN_CELLS_PER_LABEL = 5


def spatial_effects(
    data: access.Data,
    outcome: Any = None,
    *,
    features: Any = None,
    covariates: str | Sequence[str] | None = None,
    mode: Mode | None = None,
    n_archetypes: int | None = None,
    positivity_filter: bool = False,
    learner: Any = None,
    modalities: ModalityChoice = None,
    fit_key: str | None = None,
    seed: int = 0,
) -> Effects:
    """Estimate and test what each cell's surroundings do to any per-cell quantity. Nothing is written to `data`.

    Parameters
    ----------
    data
        A MuData or AnnData that `fit` or `Model.transform` annotated. It may since have been reread or subset.
    outcome
        A modality's key, for all its features on its plugin's scale; an obsm slot such as ``"atac:X_lsi"``; one or
        more obs columns; a DataFrame, matched by barcode; or an array. Optional if there is one modality.
    features
        Use only these of the outcome's features.
    covariates
        obs columns and obsm slots to adjust for. Cells are compared only within a categorical one, and its levels get
        slopes of their own. Library, batch, depth and the fit's labels are always adjusted for.
    mode
        ``"shrunk"``, or the paper's ``"joint"`` or ``"individual"`` regression on archetypes of ``X_spatial``. The
        default is ``"individual"`` after a fit with the paper preset, and otherwise ``"shrunk"``. P-values are
        the same in all.
    n_archetypes
        By default, chosen from the spread of the surroundings.
    positivity_filter
        Leave out flagged cells and, in the paper's modes, violating archetypes.
    learner
        A scikit-learn regressor to replace least squares as the nuisance model. It is fitted per feature and fold.
    modalities
        The outcome's plugin, if `fit` did not use it, it is not installed, or the counts have moved to a layer.
    fit_key
        The `key_added` of the fit.
    seed
        Fixes the folds and archetypes.
    """
    access.modalities_of(data)
    fitted = read_fit(data, fit_key)
    mode = mode or ("individual" if fitted.record.settings.preset == "paper" else "shrunk")
    adjusted_for = effect_covariates(data, covariates)
    chosen = choose_outcome(data, outcome, fitted, modalities, features)
    problem = pose(data, fitted, chosen, adjusted_for.values(), seed)
    if mode != "shrunk":
        problem.spatial = fitted.spatial
        problem.cluster = leiden_of_sample(fitted.intrinsic, POSITIVITY_RESOLUTION, seed)
    return solve(
        problem,
        {"outcome": chosen.name, "covariates": list(adjusted_for), "fit_key": fit_key},
        mode=mode,
        n_archetypes=n_archetypes,
        positivity_filter=positivity_filter,
        learner=learner,
        seed=seed,
    )


def effect_covariates(data: access.Data, names: Any) -> dict[str, Labels | Numbers]:
    return read_covariates(data, names, max_levels=data.n_obs / _MIN_CELLS_PER_LABEL)


def pose(
    data: access.Data, fitted: StoredFit, chosen: Chosen, covariates: Collection[Labels | Numbers], seed: int
) -> Problem:
    """Gather what the engine needs."""
    labels = [fitted.label.codes, *(each.codes for each in covariates if isinstance(each, Labels))]
    numbers = [each.values for each in covariates if isinstance(each, Numbers)]
    group, known = fitted.group, cross(fitted.library.codes, fitted.batch.codes, *labels)
    strata, family = cross(known, group), fitted.record.families[group]
    depths = np.hstack(list(fitted.covariates.values()))
    technical = depths if chosen.covariates is None else chosen.covariates
    technical = np.where(chosen.outcome.measured[:, None], technical, np.nan)
    predictors = Predictors(
        intrinsic=fitted.intrinsic,
        treatment=fitted.treatment,
        covariates=standardise(np.hstack([depths, *numbers])),
        technical=standardise(technical, mark_gaps=False),
        strata=strata,
        classes=merge_into_classes(group, *labels),
        tile=fitted.tile,
        fold=assign_folds(strata, seed),
        neighbour_intrinsic=fitted.neighbour_intrinsic,
    )
    placed, inflation = fitted.has_neighbours, fitted.record.inflation
    problem = Problem(data.obs_names.copy(), chosen.outcome, predictors, placed, fitted.treatment, group, inflation)
    if (wider := cross(known, family)).max() < strata.max() or len(inflation):
        classes = merge_into_classes(family, *labels)
        unused = dict.fromkeys(["intrinsic", "neighbour_intrinsic"], fitted.intrinsic[:, :0])
        problem.stricter = replace(
            predictors, strata=wider, classes=classes, treatment=fitted.held_out_treatment, **unused
        )
    return problem
