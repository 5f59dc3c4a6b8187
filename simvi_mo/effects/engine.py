"""From an outcome and a sample of cells to `Effects`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from simvi_mo.arrays import demean, gram, level_means, pseudo_inverse, subsample, whitener
from simvi_mo.effects import slopes
from simvi_mo.effects.archetypes import Archetypes
from simvi_mo.effects.calls import complete_table
from simvi_mo.effects.contrasts import Contrasts
from simvi_mo.effects.design import Method
from simvi_mo.effects.inference import score_tests
from simvi_mo.effects.outcome import Outcome
from simvi_mo.effects.positivity import Positivity
from simvi_mo.effects.regression import MIN_CELLS, Panel, Regression
from simvi_mo.effects.result import Effects
from simvi_mo.effects.sample import Sample
from simvi_mo.effects.spill_over import looks_like_spill_over
from simvi_mo.errors import InputError, not_found

Mode = Literal["shrunk", "joint", "individual"]
_N_MODERATORS = 4
_CONFIRMED_BELOW = 0.1
#: An archetype's surroundings are those of this share of cells with the most weight on it.
_TYPICAL_SHARE = 0.05


@dataclass
class Problem:
    """One estimation. The arrays have a row for each of `cells`."""

    cells: pd.Index
    outcome: Outcome
    sample: Sample
    #: Marks the cells whose surroundings and intrinsic state are known.
    placed: np.ndarray
    #: Where archetypes are found, and the clusters against which positivity is judged.
    spatial: np.ndarray
    cluster: np.ndarray
    #: For a treatment learned from these cells, the variance inflation of each learned direction; they come first.
    inflation: np.ndarray | None
    #: The same cells with wider strata and a held-out treatment, where an effect must show as well.
    stricter: Sample | None = None

    @property
    def n_leading(self) -> int:
        return self.sample.treatment.shape[1] if self.inflation is None else len(self.inflation)

    @property
    def inflation_by_direction(self) -> np.ndarray:
        learned = np.zeros(0) if self.inflation is None else self.inflation
        return np.append(learned, np.ones(self.sample.treatment.shape[1] - len(learned)))[:, None]

    @property
    def method(self) -> Method:
        """A learned intrinsic embedding comes from the outcomes, so adjusting for it can invent effects."""
        return Method(adjust_intrinsic=self.inflation is None)

    def usable_rows(self, allowed: np.ndarray | bool = True) -> np.ndarray:
        rows = np.flatnonzero(self.placed & self.outcome.measured & allowed)
        if len(rows) < MIN_CELLS:
            raise InputError(f"Only {len(rows)} cells have both an outcome and neighbours. Give {MIN_CELLS} or more.")
        return rows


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
    sample, outcome = problem.sample[rows], problem.outcome.placed(rows)
    moderators = _moderators(sample, seed)
    tested = estimated = Regression(outcome, sample, moderators, problem.method)
    if mode != "shrunk":
        kept = weights[np.ix_(rows, ~(positivity.violating & positivity_filter))]
        estimated = Regression(outcome, sample, sample.intrinsic, Method(True, learner), kept)
    elif learner is not None:
        estimated = Regression(outcome, sample, moderators, Method(True, learner))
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
            found = _test(panel, problem, design.class_sizes) if regression is tested else {}
            found |= _estimate(panel, problem, mode, regression.method) if regression is estimated else {}
            for name, values in found.items():
                results[name][..., panel.columns] = values

    if problem.stricter is not None:
        _confirm(
            results["pval"], Regression(outcome, problem.stricter[rows], moderators[:, :0], problem.method), problem
        )

    coefficients = results.pop("coefficients")
    flagged_grams = basis.grams(len(grams), np.flatnonzero(positivity.flagged[rows]))
    flagged_share = basis.squares(flagged_grams, coefficients) / (basis.squares(grams, coefficients) + 1e-300)
    contrasts = Contrasts(
        slopes=results.pop("slopes"),
        variance=results.pop("variance"),
        covariance=np.stack(
            [design.rotation @ pseudo_inverse(g, 1e-5) @ design.rotation.T for g in design.class_grams]
        ),
        classes=sample.classes,
        usual=level_means(sample.treatment, sample.classes),
        typical=_typical_surroundings(problem.sample.treatment[placed], weights[placed]),
    )
    table, huber = complete_table(pd.DataFrame(results, outcome.features), flagged_share, tested.notes)
    settings = {"mode": mode, "n_archetypes": weights.shape[1], "positivity_filter": positivity_filter, "seed": seed}
    return Effects(
        table=table,
        cells=problem.cells,
        params=params | settings | {"learner": learner if learner is None else repr(learner)},
        huber=huber,
        archetypes=archetypes,
        _weights=weights,
        _positivity=positivity,
        _rows=rows,
        _basis=basis,
        _coefficients=coefficients,
        _scale=np.broadcast_to(outcome.scale, n_features).astype(np.float64),
        _contrasts=contrasts,
        _gaps=estimated.gaps,
    )


def _test(panel: Panel, problem: Problem, all_class_sizes: np.ndarray) -> dict[str, np.ndarray]:
    design, moments = panel.design, panel.moments
    inflation = problem.inflation_by_direction
    tests = score_tests(design, moments, inflation, problem.n_leading)
    pvalues, adjusted = tests.pvalues, moments
    if not problem.method.adjust_intrinsic:
        # An effect must show both with and without the intrinsic embedding, which is valid if either view is.
        adjusted = design.beyond_intrinsic(moments, panel.fit)
        pvalues = np.maximum(pvalues, score_tests(design, adjusted, inflation, problem.n_leading).pvalues)

    solved = np.stack([pseudo_inverse(products, 1e-5) for products in design.class_grams]) @ moments.by_class
    degrees = (design.class_sizes - design.live.sum() - 1.0)[:, None]
    noise = np.maximum(moments.squares - (solved * moments.by_class).sum(1), 0) / np.where(degrees > 0, degrees, np.nan)
    thinning = (all_class_sizes / np.maximum(design.class_sizes, 1))[:, None]
    return {
        "slopes": design.rotation @ solved,
        "variance": noise * thinning * tests.dependence * inflation.max(),
        "pval": pvalues,
        "spill_over": looks_like_spill_over(design, adjusted, panel.fit.across_strata),
    }


def _confirm(pvalues: np.ndarray, regression: Regression, problem: Problem) -> None:
    """Raise small p-values to those of another regression.

    Groups are found from the outcomes. Where they slice a continuum, a response shifts cells across the cut, and
    other features then seem to respond within each slice. They do not in the whole. And a learned direction leans on
    each cell's own noise, which is all that is left of it once a covariate explains its signal.
    """
    small = np.flatnonzero(pvalues < _CONFIRMED_BELOW)
    for panel in replace(regression, outcome=regression.outcome.narrowed(small)):
        tests = score_tests(panel.design, panel.moments, problem.inflation_by_direction, problem.n_leading)
        pvalues[small[panel.columns]] = np.maximum(pvalues[small[panel.columns]], tests.pvalues)


def _estimate(panel: Panel, problem: Problem, mode: Mode, method: Method) -> dict[str, np.ndarray]:
    design, fit, moments = panel.design, panel.fit, panel.moments
    if mode == "individual":
        coefficients, explained = slopes.individual(design, moments)
    elif mode == "joint":
        coefficients = slopes.joint(design, moments)
        explained = (np.vstack(list(coefficients)) * moments.on_basis).sum(0)
    else:
        coefficients = slopes.shrunk(design, moments, problem.n_leading)
        by_class = np.linalg.pinv(design.rotation).T @ moments.by_class
        products = np.vstack([*by_class, moments.on_basis[len(design.rotation) :]])
        explained = 2 * (coefficients.reshape(products.shape) * products).sum(0)
        explained -= design.basis.squares(design.basis_grams, coefficients)
    residual = moments.squares.sum(0, np.float64)
    unexplained = residual if method.adjust_intrinsic else residual - fit.by_intrinsic
    return {
        "coefficients": coefficients,
        "r2_intrinsic": (1 - unexplained / fit.total).clip(0, 1),
        "r2_spatial": (explained / residual).clip(0, 1),
    }


def _moderators(sample: Sample, seed: int) -> np.ndarray:
    """Give the main axes of the intrinsic embedding within classes."""
    within = demean(sample.intrinsic, sample.classes)
    some = within[subsample(np.arange(len(within)), 50_000, seed)]
    return (within @ whitener(gram(some, some) / len(some))[:, :_N_MODERATORS].astype(np.float32)).clip(-3, 3)


def _typical_surroundings(treatment: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.stack([treatment[own >= np.quantile(own, 1 - _TYPICAL_SHARE)].mean(0) for own in weights.T])
