"""From an outcome and its predictors to `Effects`."""

from __future__ import annotations

from typing import Any, get_args

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from simvi_mo._utils.arrays import demean, gram, level_means, pseudo_inverse, subsample, whitener
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.calls import complete_table
from simvi_mo.effects.design import Method
from simvi_mo.effects.intervals import ArchetypeEffects
from simvi_mo.effects.positivity import Positivity
from simvi_mo.effects.predictors import Predictors
from simvi_mo.effects.problem import Mode, Problem
from simvi_mo.effects.regression import Regression
from simvi_mo.effects.result import Effects
from simvi_mo.effects.summaries import confirm, estimates, inferences
from simvi_mo.errors import InputError, not_found

_N_MODERATORS = 4
#: An archetype's surroundings are those of this share of cells with the most weight on it.
_TYPICAL_SHARE = 0.05


# Torch does the large products, and NumPy's idle threads would spin on its cores.
@threadpool_limits.wrap(limits=1, user_api="blas")
def solve(
    problem: Problem,
    params: dict[str, Any],
    *,
    mode: Mode,
    n_archetypes: int | None,
    positivity_filter: bool,
    learner: Any,
    seed: int,
) -> Effects:
    """Estimate and test every feature's effect. `params` are only recorded."""
    if mode not in get_args(Mode):
        raise not_found(mode, "the modes", get_args(Mode))
    if learner is not None and (isinstance(learner, type) or not hasattr(learner, "fit")):
        raise InputError(f"learner is {learner!r}. Pass a scikit-learn regressor, such as Ridge(), or None.")
    rows, placed = problem.usable_rows(), problem.placed
    archetypes = Archetypes.fit(problem.spatial[placed], n_archetypes, seed=seed)
    weights = np.full((len(placed), len(archetypes.points)), np.nan, np.float32)
    weights[placed] = archetypes.weights(problem.spatial[placed])
    positivity = Positivity.measure(weights, problem.cluster)
    if positivity_filter:
        rows = problem.usable_rows(~positivity.flagged)
    predictors, outcome = problem.predictors[rows], problem.outcome.placed(rows)
    moderators = _moderators(predictors, seed)
    tested = estimated = Regression(outcome, predictors, moderators, problem.method)
    if mode != "shrunk":
        kept = weights[np.ix_(rows, ~(positivity.violating & positivity_filter))]
        estimated = Regression(outcome, predictors, predictors.intrinsic, Method(True, learner), kept)
    elif learner is not None:
        estimated = Regression(outcome, predictors, moderators, Method(True, learner))
    if problem.inflation is None:
        tested = estimated

    design, basis, n_features = tested.design, estimated.design.basis, len(outcome.features)
    grams = estimated.design.basis_grams
    shape = (len(grams) + basis.moderators.shape[1], basis.treatment.shape[1])
    shapes = {"coefficients": shape, "slopes": design.class_grams.shape[:2], "variance": (design.n_classes,)}
    shapes |= dict.fromkeys(["r2_intrinsic", "r2_spatial", "pval", "spill_over"], ())
    results = {name: np.full((*shape, n_features), np.nan, "f" if shape else "d") for name, shape in shapes.items()}
    for regression in [tested] if tested is estimated else [tested, estimated]:
        for panel in regression:
            found = inferences(panel, problem, design.class_sizes) if regression is tested else {}
            found |= estimates(panel, problem, mode, regression.method) if regression is estimated else {}
            for name, values in found.items():
                results[name][..., panel.columns] = values

    if problem.stricter is not None:
        stricter = Regression(outcome, problem.stricter[rows], moderators[:, :0], problem.method)
        confirm(results["pval"], stricter, problem)

    coefficients = results.pop("coefficients")
    flagged_grams = basis.grams(len(grams), np.flatnonzero(positivity.flagged[rows]))
    flagged_share = basis.squares(flagged_grams, coefficients) / (basis.squares(grams, coefficients) + 1e-300)
    archetype_effects = ArchetypeEffects(
        slopes=results.pop("slopes"),
        variance=results.pop("variance"),
        covariance=np.stack(
            [design.rotation @ pseudo_inverse(g, 1e-5) @ design.rotation.T for g in design.class_grams]
        ),
        classes=predictors.classes,
        usual=level_means(predictors.treatment, predictors.classes),
        typical=_typical_surroundings(problem.predictors.treatment[placed], weights[placed]),
    )
    table, huber = complete_table(pd.DataFrame(results, outcome.features), flagged_share, tested.notes)
    settings = {"mode": mode, "n_archetypes": weights.shape[1], "positivity_filter": positivity_filter, "seed": seed}
    return Effects(
        table=table,
        cells=problem.cells,
        features=table.index.copy(),
        params=params | settings | {"learner": learner if learner is None else repr(learner)},
        huber=huber,
        archetypes=archetypes,
        _weights=weights,
        _positivity=positivity,
        _rows=rows,
        _basis=basis,
        _coefficients=coefficients,
        _scale=np.broadcast_to(outcome.scale, n_features).astype(np.float64),
        _archetype_effects=archetype_effects,
        _gaps=estimated.gaps,
    )


def _moderators(predictors: Predictors, seed: int) -> np.ndarray:
    """Give the main axes of the intrinsic embedding within classes."""
    within = demean(predictors.intrinsic, predictors.classes)
    some = within[subsample(np.arange(len(within)), 50_000, seed)]
    return (within @ whitener(gram(some, some) / len(some))[:, :_N_MODERATORS].astype(np.float32)).clip(-3, 3)


def _typical_surroundings(treatment: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.stack([treatment[own >= np.quantile(own, 1 - _TYPICAL_SHARE)].mean(0) for own in weights.T])
