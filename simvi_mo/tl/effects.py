"""`spatial_effects`: hand a fitted MuData to the effect engine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from simvi_mo._utils.arrays import cross
from simvi_mo._utils.clustering import leiden_of_sample
from simvi_mo.data import access
from simvi_mo.data.annotation import Annotation, read_annotation
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.effects.engine import solve
from simvi_mo.effects.from_arrays import POSITIVITY_RESOLUTION
from simvi_mo.effects.problem import Mode, Problem
from simvi_mo.effects.result import Effects
from simvi_mo.effects.sample import Sample, assign_folds, merge_into_classes, standardise
from simvi_mo.errors import InputError
from simvi_mo.tl.outcomes import Chosen, choose_outcome

#: Whole numbers with at most this many values are taken for labels, which also covers any trend in them.
_MAX_NUMBERED_LEVELS = 30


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
    fitted = read_annotation(data, fit_key)
    mode = mode or ("individual" if fitted.params["preset"] == "paper" else "shrunk")
    names = [covariates] if isinstance(covariates, str) else [] if covariates is None else list(covariates)
    chosen = choose_outcome(data, outcome, fitted, modalities, features)
    problem = pose(data, fitted, chosen, names, seed)
    if mode != "shrunk":
        problem.spatial = fitted.spatial
        problem.cluster = leiden_of_sample(fitted.intrinsic, POSITIVITY_RESOLUTION, seed)
    return solve(
        problem,
        {"outcome": chosen.name, "covariates": names, "fit_key": fit_key},
        mode=mode,
        n_archetypes=n_archetypes,
        positivity_filter=positivity_filter,
        learner=learner,
        seed=seed,
    )


def pose(
    data: access.Data,
    fitted: Annotation,
    chosen: Chosen,
    covariates: Sequence[str],
    seed: int,
    within: Sequence[np.ndarray] = (),
) -> Problem:
    """Gather what the engine needs. `within` holds further codes, which count as categorical covariates."""
    cells, (labels, numbers) = fitted.cells, read_covariates(data, covariates)
    labels += within
    group, label = cells["group"].to_numpy(), cells["label"].cat.codes.to_numpy()
    known = cross(cells["library"].cat.codes.to_numpy(), cells["batch"].cat.codes.to_numpy(), label, *labels)
    strata, family = cross(known, group), fitted.record["families"][group]
    depths = np.hstack([fitted.covariates(key) for key in fitted.record["modalities"]])
    technical = depths if chosen.covariates is None else chosen.covariates
    technical = np.where(chosen.outcome.measured[:, None], technical, np.nan)
    sample = Sample(
        intrinsic=fitted.intrinsic,
        treatment=fitted.treatment,
        covariates=standardise(np.hstack([depths, *numbers])),
        technical=standardise(technical, mark_gaps=False),
        strata=strata,
        classes=merge_into_classes(group, label, *labels),
        tile=cells["tile"].to_numpy(),
        fold=assign_folds(strata, seed),
        neighbour_intrinsic=fitted.neighbour_intrinsic,
    )
    placed, inflation = cells["has_neighbours"].to_numpy(), fitted.record["inflation"]
    problem = Problem(data.obs_names.copy(), chosen.outcome, sample, placed, fitted.treatment, group, inflation)
    if (wider := cross(known, family)).max() < strata.max() or len(inflation):
        classes = merge_into_classes(family, label, *labels)
        unused = dict.fromkeys(["intrinsic", "neighbour_intrinsic"], fitted.intrinsic[:, :0])
        problem.stricter = replace(sample, strata=wider, classes=classes, treatment=fitted.held_out_treatment, **unused)
    return problem


def read_covariates(data: access.Data, names: Sequence[str]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    labels, numbers = [], []
    for name in names:
        if not isinstance(name, str):
            raise InputError("covariates are names of obs columns or obsm slots. Store the values there first.")
        if name not in access.obs_keys(data) and access.has_obsm(data, name):
            numbers.append(access.obsm_values(data, name))
            continue
        column = access.obs_column(data, name)
        codes, levels = pd.factorize(column)
        if column.dtype.kind in "iuf" and (len(levels) > _MAX_NUMBERED_LEVELS or (column.dropna() % 1).any()):
            numbers.append(column.to_numpy(np.float64, na_value=np.nan)[:, None])
        elif len(levels) > max(data.n_obs / 5, _MAX_NUMBERED_LEVELS):
            raise InputError(
                f"obs[{name!r}] has {len(levels):,} labels, too many to adjust for. Make it numeric or coarser."
            )
        else:
            labels.append(codes)
    return labels, numbers
