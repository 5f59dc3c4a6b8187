"""`spatial_effects`: hand a fitted MuData to the effect engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import signature
from types import SimpleNamespace
from typing import Any

from simvi_mo._utils.clustering import leiden_of_sample
from simvi_mo.data import access
from simvi_mo.data.modalities import ModalityChoice
from simvi_mo.data.slots import read_fit
from simvi_mo.data.spatialdata import takes_spatialdata
from simvi_mo.effects.engine import solve
from simvi_mo.effects.from_arrays import POSITIVITY_RESOLUTION
from simvi_mo.effects.problem import Mode
from simvi_mo.effects.result import Effects
from simvi_mo.effects.sums import EffectSums
from simvi_mo.plugin.lifecycle import outcome_unit_of
from simvi_mo.tl.exposures import as_exposures, exposure_table
from simvi_mo.tl.inputs import Selection, select_cells
from simvi_mo.tl.outcomes import choose_outcome
from simvi_mo.tl.problems import effect_covariates, effect_problem, label_columns


@takes_spatialdata
def spatial_effects(
    data: access.Data,
    outcome: Any = None,
    *,
    by: str | None = None,
    exposure: Any = None,
    cells: Selection | None = None,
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
    by
        The obs column of cell types, each of which is tested on its own. By default the fit's labels or, without any,
        its identity groups with similar ones joined.
    exposure
        Test these per-cell quantities in place of the surroundings as a whole: one or more obs columns, a Series or
        DataFrame matched by barcode, or a ligand–receptor pair such as ``"CXCL12->CXCR4"``. A column of labels gives
        an exposure ``"column=label"`` for each. Cells that lack any exposure are not tested.
    cells
        Test only these: names, a mask, or a dict such as ``{"section": "A"}``. The others are still their neighbours.
    features
        Use only these of the outcome's features.
    covariates
        obs columns and obsm slots to adjust for. Cells are compared only within a categorical one, and its levels get
        slopes of their own. Library, batch, depth and the fit's labels are always adjusted for. For whole numbers,
        ``"fov:categorical"`` or ``"age:linear"`` says how a column is meant.
    mode
        ``"shrunk"``, or the paper's ``"joint"`` or ``"individual"`` regression on archetypes of ``X_spatial``. The
        default is ``"individual"`` after a fit with the paper preset, unless there is an exposure, and
        otherwise ``"shrunk"``. P-values are the same in all.
    n_archetypes
        By default, chosen from the spread of the surroundings.
    positivity_filter
        Leave out flagged cells and, in the paper's modes, violating archetypes.
    learner
        A scikit-learn regressor to replace least squares as the nuisance model. It is fitted per feature, type and
        fold.
    modalities
        The outcome's plugin, if `fit` did not use it, it is not installed, or the counts have moved to a layer.
    fit_key
        The `key_added` of the fit.
    seed
        Fixes the folds and archetypes.

    Returns
    -------
    An `Effects`, which describes its tables and the unit of an effect.

    Examples
    --------
    >>> proteins = smo.spatial_effects(mdata, "protein", by="cell_type")
    >>> responses = proteins.by_type.query("call == 'response'")
    >>> proteins.by_type.shape  # 12 proteins in 6 types
    (72, 14)
    """
    return effects_with_sums(**locals())[0]


def effects_with_sums(data: access.Data, outcome: Any, **options: Any) -> tuple[Effects, EffectSums]:
    """Do `spatial_effects`, with its options and defaults, and also give the sums that add up over sections."""
    call = signature(spatial_effects).bind(data, outcome, **options)
    call.apply_defaults()
    given = SimpleNamespace(**call.arguments)
    by, exposure, cells, fit_key, seed = given.by, given.exposure, given.cells, given.fit_key, given.seed

    access.modalities_of(data)
    fitted = read_fit(data, fit_key)
    as_in_paper = fitted.record.settings.preset == "paper" and exposure is None
    mode: Mode = given.mode or ("individual" if as_in_paper else "shrunk")
    adjusted_for = effect_covariates(data, given.covariates)
    tested = select_cells(data, cells)
    exposures = None if exposure is None else as_exposures(data, exposure_table(data, exposure, fit_key), fit_key)
    chosen = choose_outcome(data, outcome, fitted, given.modalities, given.features)
    problem = effect_problem(data, fitted, chosen, adjusted_for.values(), by, fit_key, seed)
    problem.chosen, problem.exposures = tested, exposures
    if mode != "shrunk":
        problem.spatial = fitted.spatial
        problem.cluster = leiden_of_sample(fitted.intrinsic, POSITIVITY_RESOLUTION, seed)
    labels = label_columns(data)
    by_name = [name.removesuffix(":categorical") for name in adjusted_for]
    named = {by, *by_name, *(cells if isinstance(cells, Mapping) else ()), *vars(fitted.keys).values()}
    params = {
        "outcome": chosen.name,
        "unit": chosen.measurements and outcome_unit_of(chosen.measurements.modality),
        "by": by,
        "covariates": list(adjusted_for),
        "fit_key": fit_key,
        "exposure": exposures and exposures.names,
        "label_columns": [key for key in labels if key in named],
    }
    return solve(
        problem,
        params,
        mode=mode,
        n_archetypes=given.n_archetypes,
        positivity_filter=given.positivity_filter,
        learner=given.learner,
        seed=seed,
        labels=labels,
    )
